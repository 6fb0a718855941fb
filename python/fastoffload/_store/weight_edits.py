"""What editing a 16-bit weight does to the low half of its master.

The low half of an element that changed must become zero. That waits until the low half is next
used, since the weight may first be put back, as after an EMA was swapped in, and then has its
master again. Meanwhile an edit is kept as a bit an element, with a checksum of what it replaced.
"""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastoffload._planning.layout import Array
from fastoffload._store import masters
from fastoffload._store.pipeline import Pipeline
from fastoffload._store.record import Record


def _checksum(piece: Tensor) -> int:
    return zlib.crc32(piece.view(torch.uint8).numpy().data)


def _deflate(bits: NDArray[np.uint8]) -> bytes:
    return zlib.compress(bits.data, 1)


def _inflate(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(zlib.decompress(data), np.uint8)


class _Piece:
    """The edits of a part of a weight. Most change few elements or nearly all, so bits deflate."""

    def __init__(self) -> None:
        self.replaced: list[int] = []  # The checksum before each edit.
        self._first_changed: list[bytes] = []  # By each, and by none before it.
        self._changed = b""  # By any.

    def add(self, replaced: int, changed: Tensor) -> None:
        bits = np.packbits(changed.numpy())
        if self.replaced:
            earlier = _inflate(self._changed)
            first, self._changed = _deflate(bits & ~earlier), _deflate(bits | earlier)
        else:
            first = self._changed = _deflate(bits)
        self._first_changed.append(first)
        self.replaced.append(replaced)

    def return_to(self, checksum: int) -> None:
        count, bits = self.replaced.index(checksum), _inflate(self._changed)
        for undone in self._first_changed[count:]:
            bits = bits ^ _inflate(undone)
        self._changed = _deflate(bits)
        del self.replaced[count:], self._first_changed[count:]

    def clear_changed(self, low: Tensor) -> None:
        if self.replaced:
            changed = np.unpackbits(_inflate(self._changed), count=len(low)).view(bool)
            low.masked_fill_(torch.from_numpy(changed).to(low.device), 0)


class Edits:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._open: defaultdict[Record, dict[int, _Piece]] = defaultdict(dict)
        # Pieces and checksums that a weight can no longer return to with its master.
        self._lost: defaultdict[Record, set[tuple[int, int]]] = defaultdict(set)
        self._has_warned = False

    @contextmanager
    def of_weight(self, record: Record) -> Iterator[None]:
        """Its home may be written in this block."""
        weight = self._pipeline.claim(record, Array.WEIGHT)
        if record.low is None:
            yield
            return
        before = weight.to("cpu", copy=True)
        try:
            yield
        finally:
            pieces = enumerate(masters.pieces(before, weight))
            came_late = [self._note(record, i, old, new.cpu()) for i, (old, new) in pieces]
            if any(came_late) and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"fastoffload: {record.name} was changed and put back, and its "
                    f"{masters.LOW_KEYS[record.dtype]!r} in the optimizer's state was used in "
                    f"between. That rounded its fp32 master weight to {record.dtype}. Put the "
                    "weight back first.",
                    stacklevel=2,
                )

    def _note(self, record: Record, index: int, old: Tensor, new: Tensor) -> bool:
        """Returns whether the piece came back too late."""
        changed = old != new
        if not changed.any():
            return False
        piece, result = self._open[record].setdefault(index, _Piece()), _checksum(new)
        if result in piece.replaced:
            piece.return_to(result)
            return False
        piece.add(_checksum(old), changed)
        return (index, result) in self._lost.get(record, ())

    def are_open(self, record: Record) -> bool:
        return record in self._open and any(each.replaced for each in self._open[record].values())

    def _clear_changed(self, record: Record, low: Tensor) -> Tensor:
        for index, (part,) in enumerate(masters.pieces(low)):
            if piece := self._open[record].get(index):
                piece.clear_changed(part)
        return low

    def low_half(self, record: Record) -> Tensor:
        """To read, as it would be once settled. The edits can still be undone."""
        low = self._pipeline.claim(record, Array.LOW, only_to_read=True)
        return (
            self._clear_changed(record, low.to("cpu", copy=True)) if self.are_open(record) else low
        )

    def settle(self, record: Record) -> None:
        """Before the home of its low half is used."""
        if self.are_open(record):
            with self._pipeline.edit(record, Array.LOW) as low:
                self._clear_changed(record, low)
        for index, piece in self._open.pop(record, {}).items():
            self._lost[record].update((index, checksum) for checksum in piece.replaced)

    def settle_all(self) -> None:
        for record in list(self._open):
            self.settle(record)

    def before_update(self) -> None:
        """Also of weights that it leaves out, or their edits could pile up for ever."""
        self.settle_all()
        self._lost.clear()
