"""Forward and backward, block by block."""
