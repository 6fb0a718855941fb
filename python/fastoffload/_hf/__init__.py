"""Everything that knows transformers and accelerate, their private hooks included."""
