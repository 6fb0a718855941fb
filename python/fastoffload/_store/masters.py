"""The fp32 master weight, which is stored as a 16-bit weight and a 16-bit low half."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._dtypes import DTYPE_CODES

# The low half's name in optimizer state. It means nothing beside a weight of another dtype.
LOW_KEYS = {torch.float16: "master_low_fp16", torch.bfloat16: "master_low_bf16"}

PIECE_COUNT = 1 << 21  # Bounds the temporaries, whatever the tensor's size and device.
_LEAST_EXACT_FP16 = 2.0**-16
_EXPONENT = 0x7F800000
_CPU = torch.device("cpu")

# The core's handle of the engine's device. With it, a weight that lives there is converted there.
Gpu: TypeAlias = "_native.Device | None"


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching flat slices of tensors of one size. They are views of those that are contiguous."""
    flat = [tensor.reshape(-1) for tensor in tensors]
    for start in range(0, flat[0].numel(), PIECE_COUNT):
        yield tuple(tensor[start : start + PIECE_COUNT] for tensor in flat)


def spans(count: int) -> Iterator[slice]:
    """Of the same pieces, of that many elements."""
    return (slice(start, min(start + PIECE_COUNT, count)) for start in range(0, count, PIECE_COUNT))


def _convert(
    convert: Callable[..., None], master: Tensor, weight: Tensor, low: Tensor, gpu: Gpu
) -> None:
    stream = None if master.is_cpu else torch.cuda.current_stream(master.device)
    convert(DTYPE_CODES[weight.dtype], master, weight, low, gpu, stream)


def _beside(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor itself if it is on `device`, or else room for it there."""
    return tensor if tensor.device == device else torch.empty_like(tensor, device=device)


def split(master: Tensor, weight: Tensor, low: Tensor, gpu: Gpu = None) -> None:
    """Write `master`, of any floating-point dtype, into the contiguous `weight` and `low`."""
    place = weight.device if gpu else _CPU
    for source, weight_piece, low_piece in pieces(master, weight, low):
        exact = source.to(place, torch.float32).contiguous()
        high, rest = _beside(weight_piece, place), _beside(low_piece, place)
        _convert(_native.split_master, exact, high, rest, gpu)
        weight_piece.copy_(high)
        low_piece.copy_(rest)


def join(
    weight: Tensor, low: Tensor | None, device: torch.device | str = "cpu", gpu: Gpu = None
) -> Tensor:
    """The master weight, as a new fp32 tensor."""
    if low is None:
        return weight.to(device, torch.float32, copy=True)
    master = torch.empty(weight.shape, dtype=torch.float32, device=device)
    place = weight.device if gpu else _CPU
    for target, weight_piece, low_piece in pieces(master, weight, low):
        exact = _beside(target, place)
        high, rest = weight_piece.to(place).contiguous(), low_piece.to(place).contiguous()
        _convert(_native.join_master, exact, high, rest, gpu)
        target.copy_(exact)
    return master


def assign(values: Tensor, weight: Tensor) -> None:
    """Into a contiguous weight that has no low half.

    Finer values are rounded at random, as a step is, so that a small edit counts on average. They
    seed that themselves: every placement, and a resumed run, then round alike.
    """
    if values.dtype == weight.dtype:
        weight.copy_(values)
        return
    form = torch.finfo(weight.dtype)
    for given, target in pieces(values, weight):
        exact = given.float().contiguous()
        bits = exact.view(torch.int32)
        binade = (bits & _EXPONENT).view(torch.float32).clamp_(form.tiny, form.max)
        place = binade.mul_(form.eps)
        target.copy_((exact / place).add_(_fractions(bits)).floor_().mul_(place).copysign_(exact))


def _fractions(bits: Tensor) -> Tensor:
    """Of 13 random bits each, from a hash of index and the sum of `bits`. Any device agrees."""
    index = torch.arange(len(bits), dtype=torch.int32, device=bits.device)
    mixed = index.mul_(0x413FA9A9).add_(bits.sum().int() * 0x1E3779B9)
    for factor in (0x2C1B3C6D, 0x297A2D39):
        mixed.bitwise_xor_(mixed >> 15).mul_(factor)
    return (mixed >> 19).add_(1 << 12).float().mul_(2.0**-13)


class TinyValues(NamedTuple):
    """The few elements of a loaded weight that fp16's two halves round, by at most 2^-40.

    With them a weight that is never trained reads back exactly as it was loaded.
    """

    positions: Tensor  # In order.
    exact: Tensor
    rounded: Tensor

    @classmethod
    def find(cls, first: int, master: Tensor, weight: Tensor, low: Tensor) -> "TinyValues":
        """In a flat piece that starts at element `first`, and has just been split."""
        master = master.to("cpu", torch.float32)
        tiny = ((master.abs() < _LEAST_EXACT_FP16) & (master != 0)).nonzero().view(-1)
        exact, rounded = master[tiny], join(weight[tiny], low[tiny])
        differs = exact != rounded
        return cls(tiny[differs] + first, exact[differs], rounded[differs])

    def restore(self, first: int, master: Tensor) -> None:
        """Into a flat piece that was just joined. An element that has changed is left."""
        bounds = torch.tensor([first, first + len(master)], device="cpu")
        start, stop = torch.searchsorted(self.positions, bounds).tolist()
        positions, exact, rounded = (each[start:stop].to(master.device) for each in self)
        found = master[positions - first]
        master[positions - first] = torch.where(found == rounded, exact, found)
