"""Adapters for other libraries' training loops."""
