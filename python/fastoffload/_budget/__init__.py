"""Fitting the state and the activations into the GPU."""
