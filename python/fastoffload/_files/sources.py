"""Arrays that are read a piece at a time, wherever they are, and those derived from others."""

import ctypes
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._dtypes import DTYPE_CODES
from fastoffload._files.jobs import PIECE_NBYTES, typed_scratch
from fastoffload._store.masters import TinyValues
from fastoffload._system.pages import drop_file_pages

# Each takes the index of a first element, and a flat tensor on the CPU. Any thread may call them.
Read = Callable[[int, Tensor], None]
Write = Callable[[int, Tensor], None]


@dataclass(frozen=True, slots=True)
class Source:
    """`open` is called on the main thread, and what it returns may hold memory until dropped."""

    dtype: torch.dtype
    shape: torch.Size
    open: Callable[[], Read]

    @property
    def count(self) -> int:
        return self.shape.numel()

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def whole(self) -> Tensor:
        tensor = torch.empty(self.count, dtype=self.dtype, device="cpu")
        read, step = self.open(), PIECE_NBYTES // tensor.itemsize
        for start in range(0, self.count, step):
            read(start, tensor[start : start + step])
        return tensor.view(self.shape)


def copy(target: Tensor, source: Tensor) -> None:
    """Between flat tensors of one dtype. torch's own copy would start a thread pool per caller."""
    assert target.nbytes == source.nbytes
    if target.is_cpu and source.is_cpu:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        target.copy_(source)


def reader(tensor: Tensor) -> Read:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if flat.is_cuda:  # The threads have streams of their own.
        torch.cuda.synchronize(flat.device)
    return lambda start, out: copy(out, flat[start : start + len(out)])


def writer(tensor: Tensor) -> Write:
    """`tensor` is contiguous."""
    flat = tensor.detach().view(-1)
    if flat.is_cuda:
        torch.cuda.synchronize(flat.device)
    return lambda start, piece: copy(flat[start : start + len(piece)], piece)


def from_tensor(tensor: Tensor) -> Source:
    """If it maps a file, its pages leave as they are read."""

    def open_() -> Read:
        dense = tensor.detach().contiguous()
        drop_file_pages(tensor)
        read = reader(dense)

        def read_and_drop(start: int, out: Tensor) -> None:
            read(start, out)
            drop_file_pages(dense.view(-1)[start : start + len(out)])

        return read_and_drop

    return Source(tensor.dtype, tensor.shape, open_)


def computed(dtype: torch.dtype, shape: torch.Size, make: Callable[[], Tensor]) -> Source:
    """For what cannot be had in pieces: all of it is in RAM while it is open."""
    return Source(dtype, shape, lambda: reader(make()))


def window(source: Source, first: int, shape: torch.Size) -> Source:
    def open_() -> Read:
        read = source.open()
        return lambda start, out: read(first + start, out)

    return Source(source.dtype, shape, open_)


def joined(parts: Sequence[Source], shape: torch.Size) -> Source:
    """One after another."""
    starts = [0, *accumulate(part.count for part in parts)]

    def open_() -> Read:
        reads = [part.open() for part in parts]

        def read(start: int, out: Tensor) -> None:
            while len(out):
                index = bisect_right(starts, start) - 1
                count = min(len(out), starts[index + 1] - start)
                reads[index](start - starts[index], out[:count])
                start, out = start + count, out[count:]

        return read

    return Source(parts[0].dtype, shape, open_)


def cast(source: Source, dtype: torch.dtype) -> Source:
    def open_() -> Read:
        read_source = source.open()

        def read(start: int, out: Tensor) -> None:
            piece = typed_scratch(f"cast from {source.dtype}", len(out), source.dtype)
            read_source(start, piece)
            out.copy_(piece)

        return read

    return source if source.dtype == dtype else Source(dtype, source.shape, open_)


def master(weight: Source, low: Source, tiny_values: TinyValues | None = None) -> Source:
    """The fp32 weight of which these are the halves."""

    def open_() -> Read:
        read_weight, read_low = weight.open(), low.open()

        def read(start: int, out: Tensor) -> None:
            high = typed_scratch("high half", len(out), weight.dtype)
            rest = typed_scratch("low half", len(out), torch.int16)
            read_weight(start, high)
            read_low(start, rest)
            _native.join_master(DTYPE_CODES[weight.dtype], out, high, rest)
            if tiny_values:
                tiny_values.restore(start, out)

        return read

    return Source(torch.float32, weight.shape, open_)
