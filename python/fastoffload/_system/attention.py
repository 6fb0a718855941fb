"""Keeping grouped-query attention off torch's math kernel, which stores every score in fp32.

transformers passes `enable_gqa=True` for a batch without padding. Only flash and cuDNN attention
take that in every supported torch, and they need sm_80 and 16 bits. Elsewhere transformers is made
to repeat the key and value heads, as it does for a padded batch, so that a fused kernel runs.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch


def _has_grouped_kernel(key: torch.Tensor) -> bool:
    if not key.is_cuda:
        return True
    is_16_bit = key.dtype.itemsize == 2 or torch.is_autocast_enabled("cuda")
    return is_16_bit and torch.cuda.get_device_capability(key.device) >= (8, 0)


class _WhereFused:
    def __init__(self, stock: Callable[..., bool]) -> None:
        self._stock = stock

    def __call__(self, attention_mask: Any, key: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
        return self._stock(attention_mask, key, *args, **kwargs) and _has_grouped_kernel(key)


def keep_attention_fused() -> None:
    """For the rest of the process. A model of transformers has imported the module by now."""
    module: Any = sys.modules.get("transformers.integrations.sdpa_attention")
    stock = getattr(module, "use_gqa_in_sdpa", None)
    if stock and not isinstance(stock, _WhereFused):
        module.use_gqa_in_sdpa = _WhereFused(stock)
