"""What the core makes of each of torch's dtypes."""

import math

import torch

from fastoffload import _native

# As the C header's fo_dtype. Any other dtype is stored as bytes, and cannot be trained.
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
BYTES_CODE = 3

# How many gradients a sum of each dtype takes before it needs more bits to stay within 0.5%.
PLAIN_SUM_LIMITS = {
    dtype: _native.plain_sum_limit(code) or math.inf for dtype, code in DTYPE_CODES.items()
}
