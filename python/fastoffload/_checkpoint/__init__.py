"""Checkpoints on disk, streamed from and to any tier. docs/checkpoints.md has the format."""
