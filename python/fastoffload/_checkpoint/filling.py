"""The jobs that fill a parameter's arrays from saved ones, of the same form or another."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from fastoffload._checkpoint.stored import Param
from fastoffload._files import sources
from fastoffload._files.jobs import PIECE_NBYTES, Job, typed_scratch
from fastoffload._files.sources import Source, Write
from fastoffload._planning.layout import ALIGNMENT, SCALE_COUNT, Array, scale_count
from fastoffload._store import masters, moments

# Few, since converting takes many temporaries, but enough that their scales fill aligned blocks.
_CONVERTED_COUNT = 2 * SCALE_COUNT * ALIGNMENT // 4


def _in_pieces(
    work: Callable[[int, int], None], count: int, step: int, nbytes: int
) -> Iterator[Job]:
    """`nbytes` is how much progress they make between them."""
    for start in range(0, count, step):
        stop = min(start + step, count)
        yield Job(
            partial(work, start, stop - start), nbytes * stop // count - nbytes * start // count
        )


def _piece(read: sources.Read, purpose: str, dtype: torch.dtype, start: int, count: int) -> Tensor:
    piece = typed_scratch(purpose, count, dtype)
    read(start, piece)
    return piece


def copy(source: Source, dtype: torch.dtype, write: Write) -> Iterator[Job]:
    read = sources.cast(source, dtype).open()

    def work(start: int, count: int) -> None:
        write(start, _piece(read, "block", dtype, start, count))

    step = PIECE_NBYTES // max(dtype.itemsize, source.dtype.itemsize)
    return _in_pieces(work, source.count, step, source.nbytes)


def array(param: Param, which: Array, source: Source) -> Iterator[Job]:
    return copy(source, param.source(which).dtype, param.writer(which))


def zero_low(param: Param) -> Iterator[Job]:
    write = param.writer(Array.LOW)

    def work(start: int, count: int) -> None:
        piece = typed_scratch("block", count, torch.int16)
        piece.numpy().fill(0)
        write(start, piece)

    return _in_pieces(work, param.shape.numel(), PIECE_NBYTES // 2, 0)


def halves(param: Param, master: Source) -> Iterator[Job]:
    """A master weight of any precision, into its two halves."""
    read = sources.cast(master, torch.float32).open()
    write_weight, write_low = param.writer(Array.WEIGHT), param.writer(Array.LOW)

    def work(start: int, count: int) -> None:
        exact = _piece(read, "block", torch.float32, start, count)
        high = typed_scratch("high half", count, param.dtype)
        low = typed_scratch("low half", count, torch.int16)
        masters.split(exact, high, low)
        write_weight(start, high)
        write_low(start, low)

    return _in_pieces(work, master.count, PIECE_NBYTES // 4, master.nbytes)


def moment_keys(param: Param) -> Mapping[str, Array]:
    return moments.PACKED_KEYS if param.has(Array.SCALES) else moments.FP32_KEYS


def both_moments(param: Param, saved: Mapping[str, Source]) -> Iterator[Job]:
    """`saved` has the keys of either precision, and no others."""
    own = moment_keys(param)
    if own.keys() == saved.keys():
        for key, which in own.items():
            yield from array(param, which, saved[key])
        return
    convert = moments.pack if param.has(Array.SCALES) else moments.unpack
    reads = {key: source.open() for key, source in saved.items()}
    writes = {key: param.writer(which) for key, which in own.items()}
    dtypes = {key: param.source(which).dtype for key, which in own.items()}

    def work(start: int, count: int) -> None:
        def span(key: str) -> tuple[int, int]:
            is_scales = moments.PACKED_KEYS.get(key) is Array.SCALES
            return (start // SCALE_COUNT, scale_count(count)) if is_scales else (start, count)

        given = {key: _piece(reads[key], key, saved[key].dtype, *span(key)) for key in saved}
        made = {key: typed_scratch(key, span(key)[1], dtypes[key]) for key in own}
        convert(given, made)
        for key, piece in made.items():
            writes[key](span(key)[0], piece)

    nbytes = sum(source.nbytes for source in saved.values())
    yield from _in_pieces(work, param.shape.numel(), _CONVERTED_COUNT, nbytes)
