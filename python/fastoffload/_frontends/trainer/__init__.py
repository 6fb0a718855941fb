"""transformers' Trainer, and the trainers derived from it."""
