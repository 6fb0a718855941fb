"""The process, the machine, and torch's private calls."""
