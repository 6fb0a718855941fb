"""The arrays of one model, and the rules for reading and changing them from Python.

Reading involves no other rank. A change is made by all ranks together: they meet, so that none
still reads the old values, and then the owner writes.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Protocol

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from fastoffload._planning.arrays import STATE, Array
from fastoffload._planning.layout import Plan
from fastoffload._planning.planner import block_sizes
from fastoffload._ranks.transport import Transport
from fastoffload._ranks.world import Ranks
from fastoffload._sizes import MIB
from fastoffload._store import masters
from fastoffload._store.allocate import Allocator
from fastoffload._store.integrity import Integrity
from fastoffload._store.move import relocate
from fastoffload._store.pipeline import Pipeline
from fastoffload._store.record import Record
from fastoffload._store.shared.publish import Publisher
from fastoffload._store.shared.remote import Remote
from fastoffload._store.swap_mapping import WHOLE
from fastoffload._store.undo import Undo

_MOST_MAPPED_NBYTES = 256 * MIB


class WeightCopies(Protocol):
    """Holds copies of weights, which may be edited there: on the device, or in a numpy array."""

    def flush(self, record: Record) -> None:
        """Store any edit of this weight's copy."""

    def outdating(self, records: Sequence[Record]) -> AbstractContextManager[None]:
        """The stored weights change within this block."""


class Store:
    def __init__(
        self,
        records: Sequence[Record],
        plan: Plan,
        allocator: Allocator,
        pipeline: Pipeline,
        ranks: Ranks,
    ) -> None:
        self.records = records
        self.plan = plan
        self.allocator = allocator
        self.pipeline = pipeline
        self.device = pipeline.device
        self.ranks = ranks
        self.integrity = Integrity()
        self.undo = Undo(pipeline, allocator)
        self.copies: list[WeightCopies] = []
        self.first_uses: dict[int, None] = {}  # Blocks, in the order that passes came to them.
        self.transport: Transport | None = None
        self._publisher: Publisher | None = None
        self._moving = threading.Lock()
        self._is_changing = False
        if ranks.size > 1:
            serial = next(ranks.serials)
            self.transport = Transport(self.device, serial)
            self.remote = Remote(serial, records, pipeline, ranks, self._moving)
            largest_block = max(block_sizes(plan.tensors, Array.WEIGHT).values())
            self._publisher = Publisher(pipeline, ranks, self.transport, largest_block)

    def owns(self, record: Record) -> bool:
        return record.spec.owner == self.ranks.rank

    def shown_device(self, record: Record) -> torch.device:
        """Outside a pass. Copies of weights that several GPUs share would not fit on one."""
        return record.weight.device if self.ranks.size == 1 else torch.device("cpu")

    def forward_order(self) -> list[Record]:
        turn = {block: position for position, block in enumerate(self.first_uses)}
        keys = [(turn.get(record.spec.block, len(turn)), record.index) for record in self.records]
        return [self.records[index] for _, index in sorted(keys)]

    def flush(self, record: Record) -> None:
        for copies in self.copies:
            copies.flush(record)

    def read(self, record: Record, array: Array, span: slice = WHOLE) -> Tensor:
        """These items, flat and up to date. It may be the array's own memory, so do not write."""
        self.integrity.check(record, array)
        if array is Array.WEIGHT:
            self.flush(record)
        if array in record.places:
            return self.pipeline.claim(record, array, span)
        return self.remote.read(record, array, span)

    def write(self, record: Record, array: Array, span: slice, values: Tensor) -> None:
        """On the owner, while `changing`."""
        self.pipeline.claim(record, array, span, write=True).copy_(values)

    def read_master(self, record: Record, span: slice, device: torch.device | str) -> Tensor:
        """A flat fp32 copy."""
        weight = self.read(record, Array.WEIGHT, span)
        low = self.read(record, Array.LOW, span) if Array.LOW in record.spec.arrays else None
        master = masters.join(weight, low, device, self.allocator.device)
        if record.tiny_values:
            record.tiny_values.restore(span.start or 0, master)
        return master

    def write_weight(self, record: Record, span: slice, values: Tensor) -> None:
        """On the owner, while `changing`. The values are fp32, or of the weight's own dtype."""
        weight = self.pipeline.claim(record, Array.WEIGHT, span, write=True)
        if record.low is None:
            masters.assign(values, weight)
            return
        low = self.pipeline.claim(record, Array.LOW, span, write=True)
        self.undo.before_edit(record, span)
        if values.dtype != record.dtype:
            masters.split(values, weight, low, self.allocator.device)
            return
        # An element that is given the 16-bit value that it had keeps its master.
        for new, old, rest in masters.pieces(values, weight, low):
            rest.masked_fill_((new.to(old.device) != old).to(rest.device), 0)
            old.copy_(new)
        self.undo.after_assignment(record, span)

    def trim(self) -> None:
        """While no claim is in use. Walking over a swapped model must not bring it all into RAM."""
        if self.pipeline.mappings.nbytes > _MOST_MAPPED_NBYTES:
            self.pipeline.leave_mappings()

    @contextmanager
    def changing(self, purpose: str, weights: Sequence[Record] = ()) -> Iterator[None]:
        """On every rank. In this block the owners write arrays, or submit work that will.

        `weights` are those among them whose values change.
        """
        if self._is_changing:
            yield
            return
        with ExitStack() as stack:
            for copies in self.copies:
                stack.enter_context(copies.outdating(weights))
            with self._publisher.change(purpose, weights) if self._publisher else nullcontext():
                try:
                    self._is_changing = True
                    yield
                finally:
                    self._is_changing = False

    def loading_state(self) -> AbstractContextManager[None]:
        return self.integrity.loading([r for r in self.records if r.spec.rule], *STATE)

    def outdate_graphs(self, records: Sequence[Record]) -> None:
        """So that autograd refuses a backward pass through weights that have changed since."""
        tensors: list[Tensor] = [record.param for record in records]
        tensors += [record.places[Array.WEIGHT].tensor for record in records]
        with DisableTorchFunctionSubclass():
            torch.autograd.graph.increment_version(tensors)

    def move(self, plan: Plan, has_gradient: Callable[[Record], bool]) -> None:
        """Store everything where `plan` has it. Other ranks are not concerned."""
        self.pipeline.wait()
        with self._moving:
            relocate(self.records, plan, self.allocator, self.pipeline, has_gradient)
        self.plan = plan

    def close(self) -> None:
        self.pipeline.close()
        for record in self.records:
            record.places.clear()
        self.records = ()
        self.copies.clear()
        self._publisher = None
        for name in ("allocator", "pipeline", "undo", "remote"):
            vars(self).pop(name, None)
