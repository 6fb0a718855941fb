"""This folder goes on the PYTHONPATH of a rank's children."""
