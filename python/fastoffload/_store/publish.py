"""Changing weights that several ranks read.

The ranks meet, so that none still reads the old weight. Its owner writes it. On each other machine
one rank, the scribe, receives it and writes it there. Everyone else waits for the writer on their
own machine, inside the pipeline, when they next need that weight.
"""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from fastoffload._ranks.transport import Transport
from fastoffload._ranks.world import Ranks
from fastoffload._store.pipeline import Pipeline
from fastoffload._store.record import Record
from fastoffload._system.threads import starting_thread
from fastoffload.errors import EngineError, UnsupportedError

PATIENCE_SECONDS = 60

_ALONE_REMEDY = (
    "To change the weights on one rank alone, as to merge an adapter, call "
    "fastoffload.release(model) there first."
)


def _scribe(record: Record, machine: Sequence[int]) -> int:
    return record.owner if record.owner in machine else machine[record.owner % len(machine)]


@contextmanager
def _warning_if_alone(purpose: str, rank: int) -> Iterator[None]:
    """The others may be at a barrier of the application's, where nothing can reach them."""
    message = (
        f"fastoffload: rank {rank} is {purpose}, and has waited {PATIENCE_SECONDS} s for the other "
        f"ranks to do the same. They share the weights, so all must. {_ALONE_REMEDY}"
    )
    timer = threading.Timer(PATIENCE_SECONDS, warnings.warn, [message])
    timer.daemon = True
    with starting_thread(purpose):
        timer.start()
    try:
        yield
    except EngineError as error:
        if purpose.startswith("editing"):  # The others may have ended well.
            error.args = (f"{error} {_ALONE_REMEDY}",)
        raise
    finally:
        timer.cancel()


class Publisher:
    def __init__(
        self, pipeline: Pipeline, ranks: Ranks, transport: Transport, batch_nbytes: int
    ) -> None:
        self._pipeline = pipeline
        self._ranks = ranks
        self._transport = transport
        self._batch_nbytes = batch_nbytes

    @contextmanager
    def change(self, purpose: str, records: Sequence[Record]) -> Iterator[None]:
        """Owners write `entries` in this block, or submit work that will. No fetch may be open."""
        self._pipeline.leave_views()
        digest = hash(tuple(sorted(record.index for record in records)))
        with self._pipeline.stalls.on("sharing"), _warning_if_alone(purpose, self._ranks.rank):
            rows = self._ranks.meet(f"{purpose} in {self._transport.model}", digest)
        agreed = all(row == [digest] for row in rows)
        if not agreed:
            names = self._ranks.gather({record.name for record in records})
            odd = min(set.union(*names) - set.intersection(*names))
            raise UnsupportedError(
                f"While {purpose}, only some ranks include {odd}. Clear gradients and change "
                "parameter groups alike on every rank."
            )
        try:
            yield
        finally:
            if self._ranks.machine_count == 1:
                self._announce(records)
            else:  # Ranks that skipped different layers have learnt different orders.
                with self._pipeline.stalls.on("sharing"), self._ranks.connection.committed():
                    for batch in self._batches(sorted(records, key=lambda record: record.index)):
                        self._carry(batch)

    def _announce(self, records: Sequence[Record]) -> None:
        here = self._ranks.neighbours
        writers = {record: here.index(_scribe(record, here)) for record in records}
        others = [record for record in records if writers[record] != self._ranks.local_rank]
        self._pipeline.publish([e for e in records if writers[e] == self._ranks.local_rank])
        self._pipeline.follow(others, [writers[record] for record in others])

    def _batches(self, records: Sequence[Record]) -> Iterator[list[Record]]:
        batch: list[Record] = []
        nbytes = 0
        for record in records:
            if batch and nbytes + record.weight.nbytes > self._batch_nbytes:
                yield batch
                batch, nbytes = [], 0
            batch.append(record)
            nbytes += record.weight.nbytes
        yield batch

    def _carry(self, batch: Sequence[Record]) -> None:
        """Between machines. The CPU goes on updating later batches meanwhile."""
        ranks, pipeline = self._ranks, self._pipeline
        mine = [record for record in batch if _scribe(record, ranks.neighbours) == ranks.rank]
        owned = [record for record in mine if record.owner == ranks.rank]
        copied = [record for record in mine if record.owner != ranks.rank]
        buffers = {
            record: self._transport.buffer(record.weight.nbytes, torch.uint8) for record in mine
        }
        self._announce(owned)  # First, or the fetch could be served the old version.
        pipeline.fetch(owned, [buffers[record] for record in owned])
        pipeline.wait([record.index for record in owned])
        elsewhere = [machine for machine in ranks.machines if machine is not ranks.neighbours]
        sends = [(buffers[e], _scribe(e, machine)) for e in owned for machine in elsewhere]
        self._transport.finish(
            self._transport.start(sends, [(buffers[e], e.owner) for e in copied])
        )
        pipeline.put_weight(copied, [buffers[record] for record in copied])
        self._announce([record for record in batch if record.owner != ranks.rank])
        pipeline.wait([record.index for record in copied])
