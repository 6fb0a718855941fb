"""Streamed, checked and atomic files."""
