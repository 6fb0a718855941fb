"""What 8-bit moments do to the loss: ``python -m bench.moments --help``.

Runs come in pairs with the same weights, batches and dropout, so the moments are the only
difference.
"""
