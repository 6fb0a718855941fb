"""One block's weights on the device: as they are stored there, or in a prefetch buffer.

A buffer is an ordinary tensor from torch's allocator, and evicting it only drops our reference. So
whoever still holds a view keeps it valid, and its memory is reused only by a later fetch.
"""

from collections.abc import Hashable, Sequence
from typing import Final

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._planning.arrays import Array
from fastoffload._planning.layout import Tier
from fastoffload._store.record import Record
from fastoffload._store.store import Store
from fastoffload._system.gpu_buffers import allocate_buffer
from fastoffload.errors import UnsupportedError


class Block:
    def __init__(self, index: int, records: Sequence[Record], store: Store) -> None:
        self.index = index
        self.records = records
        self.nbytes, self.offsets = _native.block_layout(store.pipeline.handle, index)
        self.is_resident = False
        self.buffer: Tensor | None = None
        # By the record's index, and empty unless they are on the device. Autograd keeps this table.
        self.weights: Final[dict[int, Tensor]] = {}
        # What modules have been handed for them, by the parameter's id, for each kind of use.
        self.handed: dict[Hashable, dict[int, Tensor]] = {}
        self.is_in_flight = False  # They are being fetched, or updated in place.
        self._store = store
        self._pipeline = store.pipeline
        self._dtypes = {record.dtype for record in records}
        self._geometry = [
            (record, record.weight.stride(), offset // record.dtype.itemsize)
            for record, offset in zip(records, self.offsets, strict=True)
        ]

    def let_go(self) -> None:
        self.weights.clear()
        self.handed, self.buffer = {}, None

    def follow_store(self) -> None:
        """After the weights have moved, while it has no buffer."""
        tiers = {record.places[Array.WEIGHT].tier for record in self.records}
        self.is_resident = tiers == {Tier.DEVICE} and self._store.ranks.size == 1
        self.let_go()
        self.weights.update({r.index: r.weight for r in self.records if self.is_resident})

    def fetch(self) -> Tensor:
        pipeline = self._pipeline
        self.let_go()  # An eviction may have been interrupted.
        with torch.inference_mode(False):  # It may outlast an evaluation and be trained on.
            buffer = allocate_buffer(self.nbytes, pipeline.device)
            self.is_in_flight = True
            _native.fetch_block(pipeline.handle, self.index, buffer, pipeline.submitting())
            typed = {dtype: buffer.view(dtype) for dtype in self._dtypes}
            # Through `.data`, each has a version counter of its own, which tells if it was edited.
            for record, stride, offset in self._geometry:
                view = typed[record.dtype].as_strided(record.shape, stride, offset)
                self.weights[record.index] = view.data
        self.buffer = buffer
        return buffer

    def wait(self) -> None:
        if self.is_in_flight:
            with self._pipeline.stalls.on("gpu_update" if self.is_resident else "weights"):
                _native.wait_block(self._pipeline.handle, self.index)
            self.is_in_flight = False

    def evict(self) -> None:
        """A weight that a forward pass edited in place is stored, and no other."""
        self.wait()
        edited = [(r, weight) for r in self.records if (weight := self.weights[r.index])._version]
        self.let_go()
        for record, weight in edited:
            self._store_edit(record, weight.view(-1))

    def _store_edit(self, record: Record, edited: Tensor) -> None:
        if self._store.ranks.size == 1:
            # The low half stays, as it does when a resident weight is edited in the same way.
            self._pipeline.claim(record, Array.WEIGHT, write=True).copy_(edited)
            return
        stored = self._pipeline.claim(record, Array.WEIGHT)
        if not torch.equal(stored.cpu().view(torch.uint8), edited.cpu().view(torch.uint8)):
            raise UnsupportedError(
                f"The forward pass changed {record.name} in place, but the ranks share one copy of "
                "it. Make the change through `.data` on every rank, or train on one GPU."
            )
