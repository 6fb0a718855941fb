"""Where every byte goes: pure functions on plain data."""
