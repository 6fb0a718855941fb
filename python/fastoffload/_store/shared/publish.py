"""Changing arrays that several ranks read.

The ranks meet, so that none still reads the old values, and the owner writes. A weight then goes to
one rank of each other machine, the writer there. Everyone else waits for the writer on their own
machine, inside the pipeline, when they next need that weight.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from fastoffload._planning.arrays import Array
from fastoffload._ranks.transport import Transport
from fastoffload._ranks.world import Ranks
from fastoffload._store.pipeline import Pipeline, indices
from fastoffload._store.record import Record
from fastoffload.errors import FastOffloadError, UnsupportedError

EDITING = "editing"
_ALONE_REMEDY = (
    "The ranks share their weights and gradients, so all must make an edit. To change the weights "
    "on one rank alone, as to merge an adapter, call fastoffload.release(model) there first."
)


def _writer(record: Record, machine: Sequence[int]) -> int:
    owner = record.spec.owner
    return owner if owner in machine else machine[owner % len(machine)]


class Publisher:
    def __init__(
        self, pipeline: Pipeline, ranks: Ranks, transport: Transport, batch_nbytes: int
    ) -> None:
        self._pipeline = pipeline
        self._ranks = ranks
        self._transport = transport
        self._batch_nbytes = batch_nbytes

    @contextmanager
    def change(self, purpose: str, weights: Sequence[Record]) -> Iterator[None]:
        """Owners write in this block, or submit work that will. No fetch may be open."""
        has_met = False
        try:
            with self._ranks.holding_requests():
                self._synchronize()  # It may have queued a read of another GPU.
                self._meet(purpose, weights)
                has_met = True
                try:
                    yield
                finally:
                    self._synchronize()  # Other ranks read through other streams.
        finally:
            if has_met:
                self._spread(weights)

    def _synchronize(self) -> None:
        if stream := self._pipeline.submitting():
            stream.synchronize()

    def _meet(self, purpose: str, weights: Sequence[Record]) -> None:
        digest = hash(tuple(sorted(indices(weights))))
        try:
            with self._pipeline.stalls.on("sharing"):
                rows = self._ranks.meet(f"{purpose} in {self._transport.model}", digest)
        except FastOffloadError as error:
            if purpose.startswith(EDITING):
                error.args = (f"{error} {_ALONE_REMEDY}",)
            raise
        if any(row != [digest] for row in rows):
            names = self._ranks.gather({record.name for record in weights})
            odd = min(set.union(*names) - set.intersection(*names))
            raise UnsupportedError(
                f"While {purpose}, only some ranks include {odd}. Clear gradients and change "
                "parameter groups alike on every rank."
            )

    def _spread(self, weights: Sequence[Record]) -> None:
        if self._ranks.machine_count == 1:
            self._announce(weights)
            return
        # Ranks that skipped different layers have learnt different orders.
        with self._pipeline.stalls.on("sharing"), self._ranks.connection.committed():
            for batch in self._batches(sorted(weights, key=lambda record: record.index)):
                self._send(batch)

    def _announce(self, records: Sequence[Record]) -> None:
        here = self._ranks.neighbours
        writers = {record: here.index(_writer(record, here)) for record in records}
        others = [record for record in records if writers[record] != self._ranks.local_rank]
        self._pipeline.publish([e for e in records if writers[e] == self._ranks.local_rank])
        self._pipeline.follow(others, [writers[record] for record in others])

    def _batches(self, records: Sequence[Record]) -> Iterator[list[Record]]:
        batch: list[Record] = []
        nbytes = 0
        for record in records:
            if batch and nbytes + record.nbytes > self._batch_nbytes:
                yield batch
                batch, nbytes = [], 0
            batch.append(record)
            nbytes += record.nbytes
        yield batch

    def _send(self, batch: Sequence[Record]) -> None:
        """Between machines. The CPU goes on updating later batches meanwhile."""
        ranks, pipeline = self._ranks, self._pipeline
        mine = [record for record in batch if _writer(record, ranks.neighbours) == ranks.rank]
        owned = [record for record in mine if record.spec.owner == ranks.rank]
        copied = [record for record in mine if record.spec.owner != ranks.rank]
        # A row for each array that makes up its value.
        rows = {
            record: self._transport.buffer(
                len(record.spec.value_arrays) * record.nbytes, torch.uint8
            ).view(len(record.spec.value_arrays), record.nbytes)
            for record in mine
        }
        self._announce(owned)  # First, or the fetch could be served the old version.
        pipeline.fetch(owned, [rows[record][0] for record in owned])
        pipeline.wait(owned)
        for record in (record for record in owned if record.spec.keeps_master):
            rows[record][1] = pipeline.claim(record, Array.LOW).view(torch.uint8)
        elsewhere = [machine for machine in ranks.machines if machine is not ranks.neighbours]
        sends = [(rows[r], _writer(r, machine)) for r in owned for machine in elsewhere]
        receives = [(rows[record], record.spec.owner) for record in copied]
        self._transport.finish(self._transport.start(sends, receives))
        for record in (record for record in copied if record.spec.keeps_master):
            pipeline.claim(record, Array.LOW, write=True).view(torch.uint8).copy_(rows[record][1])
        pipeline.put_weight(copied, [rows[record][0] for record in copied])
        self._announce([record for record in batch if record.spec.owner != ranks.rank])
        pipeline.wait(copied)
