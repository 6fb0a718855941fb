"""GPU memory for blocks of weights and of gradients on their way, apart from the activations."""

import os
from functools import cache

import torch
from torch import Tensor


@cache
def _buffer_stream(device: torch.device) -> torch.cuda.Stream | None:
    """torch's allocator keeps memory apart by stream, so buffers and activations do not cut up each
    other's. Nothing runs on it: whatever writes a buffer follows the compute stream.

    The other allocators need no such help, and would release a buffer in that idle stream's order.
    """
    settings = "".join(os.environ.get(f"PYTORCH_{kind}ALLOC_CONF", "") for kind in ("", "CUDA_"))
    if device.type != "cuda" or "expandable_segments" in settings:
        return None
    return torch.cuda.Stream(device) if torch.cuda.get_allocator_backend() == "native" else None


def allocate_buffer(nbytes: int, device: torch.device) -> Tensor:
    # torch.empty would fill it in deterministic mode, on a stream that nothing waits for.
    if stream := _buffer_stream(device):
        with torch.cuda.stream(stream):
            storage = torch.UntypedStorage(nbytes, device=device)
    else:
        storage = torch.UntypedStorage(nbytes, device=device)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
