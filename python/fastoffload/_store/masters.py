"""The split master weight, between torch tensors and the core's kernels."""

from collections.abc import Iterator

import torch

from fastoffload import _native

# As the C header's fo_dtype. Any other dtype is stored as bytes, and cannot be trained.
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
BYTES_CODE = 3

# The low half's name in optimizer state. It means nothing beside a weight of another dtype.
LOW_KEYS = {torch.float16: "master_low_fp16", torch.bfloat16: "master_low_bf16"}

_PIECE_COUNT = 1 << 21  # Bounds the temporaries, whatever the tensor's size and device.


def pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching flat slices of tensors of one size. They are views of those that are contiguous."""
    flat = [tensor.reshape(-1) for tensor in tensors]
    for start in range(0, flat[0].numel(), _PIECE_COUNT):
        yield tuple(tensor[start : start + _PIECE_COUNT] for tensor in flat)


def split(master: torch.Tensor, weight: torch.Tensor, low: torch.Tensor) -> None:
    """Write `master`, of any floating-point dtype, into the contiguous `weight` and `low`."""
    for source, weight_piece, low_piece in pieces(master, weight, low):
        exact = source.to("cpu", torch.float32).contiguous()
        high, rest = (
            piece if piece.is_cpu else torch.empty_like(piece, device="cpu")
            for piece in (weight_piece, low_piece)
        )
        _native.split_master(DTYPE_CODES[weight.dtype], exact, high, rest)
        weight_piece.copy_(high)
        low_piece.copy_(rest)


def join(weight: torch.Tensor, low: torch.Tensor | None) -> torch.Tensor:
    """The master weight, as a new fp32 tensor on the CPU."""
    if low is None:
        return weight.to("cpu", torch.float32, copy=True)
    master = torch.empty(weight.shape, dtype=torch.float32, device="cpu")
    for exact, weight_piece, low_piece in pieces(master, weight, low):
        high, rest = weight_piece.cpu().contiguous(), low_piece.cpu().contiguous()
        _native.join_master(DTYPE_CODES[weight.dtype], exact, high, rest)
    return master
