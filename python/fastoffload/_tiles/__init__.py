"""Computing what is too large for the GPU a few tokens at a time."""
