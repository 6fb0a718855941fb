"""The jobs that fill a parameter's arrays from saved ones, of the same form or another."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from fastoffload._checkpoint.stored import Param
from fastoffload._files import sources
from fastoffload._files.jobs import PIECE_NBYTES, Job, typed_scratch
from fastoffload._files.sources import Source, Write
from fastoffload._planning.arrays import Array, state_arrays
from fastoffload._store import masters, moments

# Few, since converting takes many temporaries, but enough that their scales fill aligned blocks.
_CONVERTED_COUNT = 1 << 17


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


def rule_state(param: Param, rule: str | None, saved: Mapping[str, Source]) -> Iterator[Job]:
    """`saved` has the arrays of `rule`, which is the parameter's own or converts to it."""
    own = state_arrays(param.rule)
    if rule == param.rule:
        for which, spec in own.items():
            yield from array(param, which, saved[spec.name])
        return
    reads = {spec: saved[spec.name].open() for spec in state_arrays(rule).values()}
    writes = {spec: param.writer(which) for which, spec in own.items()}

    def work(start: int, count: int) -> None:
        given = [
            _piece(read, s.name, saved[s.name].dtype, s.item_count(start), s.item_count(count))
            for s, read in reads.items()
        ]
        made = [typed_scratch(s.name, s.item_count(count), param.record.form(s)[0]) for s in writes]
        moments.convert(rule, given, param.rule, made)
        for (spec, write), piece in zip(writes.items(), made, strict=True):
            write(spec.item_count(start), piece)

    nbytes = sum(source.nbytes for source in saved.values())
    yield from _in_pieces(work, param.shape.numel(), _CONVERTED_COUNT, nbytes)
