"""Predicting a job without running it."""
