"""Giving a weight that was loaded in 16 bits its master back, when a copy of it is put back.

Such a copy lacks the low half. So from the copy to the next step, an edit first sets aside the low
halves that it overwrites, with a checksum of the weights that they belong to.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastoffload._planning.arrays import Array
from fastoffload._store.allocate import Allocator
from fastoffload._store.pipeline import Pipeline
from fastoffload._store.record import Record

_PIECE_COUNT = 1 << 18


class _Kept(NamedTuple):
    low: Tensor  # Of the whole weight, and filled only in the pieces that have a checksum.
    checksums: dict[int, int]  # By a piece's first element.


def _pieces(record: Record, span: slice) -> Iterator[slice]:
    start, stop, _ = span.indices(record.spec.count)
    for first in range(start - start % _PIECE_COUNT, stop, _PIECE_COUNT):
        yield slice(first, first + _PIECE_COUNT)


class Undo:
    def __init__(self, pipeline: Pipeline, allocator: Allocator) -> None:
        self._pipeline = pipeline
        self._allocator = allocator
        self._copied: set[Record] = set()  # Since their last edit.
        self._kept: dict[Record, list[_Kept]] = {}  # For the first copy, and for the latest.

    def note_copy(self, record: Record) -> None:
        if record.low is not None:
            self._copied.add(record)

    def _checksum(self, record: Record, piece: slice) -> int:
        weight = self._pipeline.claim(record, Array.WEIGHT, piece)
        return zlib.crc32(weight.cpu().view(torch.uint8).numpy().data)

    def before_edit(self, record: Record, span: slice) -> None:
        if record in self._copied:
            purpose = f"the low half of {record.name}, while it is edited"
            low = self._allocator.scratch(record.spec.count, torch.int16, purpose)
            self._kept[record] = [*self._kept.get(record, ())[:1], _Kept(low, {})]
            self._copied.remove(record)
        for kept in self._kept.get(record, ()):
            for piece in _pieces(record, span):
                if piece.start not in kept.checksums:
                    kept.low[piece] = self._pipeline.claim(record, Array.LOW, piece)
                    kept.checksums[piece.start] = self._checksum(record, piece)

    def after_assignment(self, record: Record, span: slice) -> None:
        for piece in _pieces(record, span) if record in self._kept else ():
            checksum = self._checksum(record, piece)
            for kept in self._kept[record]:
                if kept.checksums.get(piece.start) == checksum:
                    low = self._pipeline.claim(record, Array.LOW, piece, write=True)
                    low.copy_(kept.low[piece])

    def forget(self) -> None:
        """An update or a load has outdated every copy."""
        self._copied.clear()
        self._kept.clear()
