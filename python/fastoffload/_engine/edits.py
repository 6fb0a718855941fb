"""What editing a 16-bit weight does to the low half of its master.

The low half of an element that changed must become zero. That waits until the low half is next
used, since the weight may first be put back, as after an EMA was swapped in, and then has its
master again. Meanwhile an edit is kept as a bit an element, with a checksum of what it replaced.
"""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastoffload._engine import masters
from fastoffload._engine.entry import Entry
from fastoffload._engine.pipeline import Pipeline
from fastoffload._planning.layout import Array

_MOST_EDITS = 4  # Kept apart, for one piece. A further one merges the two oldest.


class _Edit(NamedTuple):
    replaced: int  # The checksum of the piece before it.
    changed: bytes  # Compressed, since most edits change few elements or nearly all.


def _checksum(piece: Tensor) -> int:
    return zlib.crc32(piece.view(torch.uint8).numpy().data)


def _pack(mask: Tensor) -> bytes:
    return zlib.compress(np.packbits(mask.numpy()).data, 1)


def _changed_by(edits: Sequence[_Edit], count: int) -> Tensor:
    packed = (np.frombuffer(zlib.decompress(edit.changed), np.uint8) for edit in edits)
    return torch.from_numpy(np.unpackbits(reduce(np.bitwise_or, packed), count=count).view(bool))


class Edits:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._open: defaultdict[Entry, dict[int, list[_Edit]]] = defaultdict(dict)  # By piece.
        # Pieces and checksums that a weight can no longer return to with its master.
        self._lost: defaultdict[Entry, set[tuple[int, int]]] = defaultdict(set)
        self._has_warned = False

    @contextmanager
    def of_weight(self, entry: Entry) -> Iterator[None]:
        """Its home may be written in this block."""
        weight = self._pipeline.claim(entry, Array.WEIGHT)
        if entry.low is None:
            yield
            return
        before = weight.to("cpu", copy=True)
        try:
            yield
        finally:
            pieces = enumerate(masters.pieces(before, weight))
            came_late = [self._note(entry, i, old, new.cpu()) for i, (old, new) in pieces]
            if any(came_late) and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"fastoffload: {entry.name} was changed and put back, and the optimizer's "
                    "state was used in between. That rounded its fp32 master weight to "
                    f"{entry.dtype}. Put the weights back before reading or saving that state.",
                    stacklevel=2,
                )

    def _note(self, entry: Entry, index: int, old: Tensor, new: Tensor) -> bool:
        """Returns whether the piece came back too late."""
        changed = old != new
        if not changed.any():
            return False
        edits, result = self._open[entry].setdefault(index, []), _checksum(new)
        if result in (earlier := [edit.replaced for edit in edits]):
            del edits[earlier.index(result) :]
            return False
        edits.append(_Edit(_checksum(old), _pack(changed)))
        if len(edits) > _MOST_EDITS:
            edits[:2] = [_Edit(edits[0].replaced, _pack(_changed_by(edits[:2], len(new))))]
        return (index, result) in self._lost.get(entry, ())

    def _is_open(self, entry: Entry) -> bool:
        return entry in self._open and any(self._open[entry].values())

    def _clear_changed(self, entry: Entry, low: Tensor) -> Tensor:
        for index, (piece,) in enumerate(masters.pieces(low)):
            if edits := self._open[entry].get(index):
                piece.masked_fill_(_changed_by(edits, len(piece)).to(piece.device), 0)
        return low

    def low_half(self, entry: Entry) -> Tensor:
        """To read, as it would be once settled. The edits can still be undone."""
        low = self._pipeline.claim(entry, Array.LOW, only_to_read=True)
        return self._clear_changed(entry, low.to("cpu", copy=True)) if self._is_open(entry) else low

    def settle(self, entry: Entry) -> None:
        """Before the home of its low half is used."""
        if self._is_open(entry):
            with self._pipeline.edit(entry, Array.LOW) as low:
                self._clear_changed(entry, low)
        for index, edits in self._open.pop(entry, {}).items():
            self._lost[entry].update((index, edit.replaced) for edit in edits)

    def settle_all(self) -> None:
        for entry in list(self._open):
            self.settle(entry)

    def before_update(self, entries: Collection[Entry]) -> None:
        for entry in [each for each in (*self._open, *self._lost) if each in entries]:
            self.settle(entry)
            self._lost.pop(entry, None)
