"""What the smaller state formats do to the loss: ``python -m bench.moments --help``.

Each run has a twin with fp32 state and the same weights and batches, so the format is the only
difference.
"""
