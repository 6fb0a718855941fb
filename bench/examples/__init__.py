"""Runs the scripts of examples/ at full shape, with random weights and synthetic data."""
