"""Weights on the device: resident ones as they are, the others in slots that are fetched ahead.

A slot is an ordinary tensor from torch's allocator, and evicting it only drops our reference. So
whoever still holds a view keeps it valid, and its memory is reused only by a later fetch.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache

import torch

from fastoffload._compute import scope
from fastoffload._compute.itinerary import Itinerary
from fastoffload._compute.microbatch_schedule import Group
from fastoffload._engine.timeline import Timeline
from fastoffload._planning.layout import BUFFER_ALIGNMENT, Array, Plan, Tier, round_up
from fastoffload._planning.planner import blocks_that_fit
from fastoffload._store.pipeline import Pipeline
from fastoffload._store.record import Record
from fastoffload.errors import UnsupportedError


@dataclass(slots=True)
class _Block:
    resident: bool = False
    records: list[Record] = field(default_factory=list)
    nbytes: int = 0


@dataclass(slots=True)
class _Slot:
    memory: torch.Tensor
    views: dict[Record, torch.Tensor]
    version: int  # Of `memory` as fetched. A forward pass may edit its weights in place.


@cache
def _slot_stream(device: torch.device) -> torch.cuda.Stream | None:
    """torch's allocator keeps memory apart by stream, so slots and activations do not cut up each
    other's. Nothing runs on it: a fetch waits for the compute stream before it writes.

    The other allocators need no such help, and would release a slot in that idle stream's order.
    """
    settings = "".join(os.environ.get(f"PYTORCH_{kind}ALLOC_CONF", "") for kind in ("", "CUDA_"))
    if device.type != "cuda" or "expandable_segments" in settings:
        return None
    return torch.cuda.Stream(device) if torch.cuda.get_allocator_backend() == "native" else None


def allocate_slot(nbytes: int, device: torch.device) -> torch.Tensor:
    stream = _slot_stream(device)
    apart = nullcontext() if stream is None else torch.cuda.stream(stream)
    with apart, torch.inference_mode(False):  # It may outlast an evaluation and be trained on.
        # torch.empty would fill it in deterministic mode, on a stream that nothing waits for.
        storage = torch.UntypedStorage(nbytes, device=device)
        return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


class Weights:
    def __init__(self, records: Sequence[Record], pipeline: Pipeline, plan: Plan) -> None:
        self.generation = 0
        self.group: Group | None = None  # While one runs.
        self.timeline: Timeline | None = None
        self.before_refetch: Callable[[Record], None] | None = None
        self._pipeline = pipeline
        self._blocks: dict[int, _Block] = {}
        self._offsets: dict[Record, int] = {}
        for record in records:
            block = self._blocks.setdefault(record.block, _Block())
            block.records.append(record)
            self._offsets[record] = block.nbytes
            block.nbytes += round_up(max(record.weight.nbytes, 1), BUFFER_ALIGNMENT)
        self._slots: dict[int, _Slot] = {}  # Least recently used first.
        self._in_flight: set[int] = set()  # Blocks being fetched, or updated in place.
        self._first_use: dict[int, None] = {}
        # The block in use, with the pass that uses it, and its weights. Reading those is cheap.
        self.here: tuple[int, int] | None = None
        self.at_hand: dict[Record, torch.Tensor] = {}
        self.grafted: dict[
            Record, torch.Tensor | None
        ] = {}  # Ahead of a first read. None after it.
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        """Once the weights are in its homes, and no slot is held."""
        self._leave()
        for block in self._blocks.values():
            block.resident = all(e.places[Array.WEIGHT].tier is Tier.DEVICE for e in block.records)
        streamed = {i: block.nbytes for i, block in self._blocks.items() if not block.resident}
        self._itinerary = Itinerary(list(streamed))
        self._planned = self._kept = plan.kept  # These stay in their slots until they change.
        self._keepable = {i: nbytes for i, nbytes in streamed.items() if i not in plan.kept}
        self._capacity = plan.prefetch_nbytes - sum(self._blocks[i].nbytes for i in plan.kept)

    def keep_extra(self, nbytes: int) -> bool:
        """Let `nbytes` more of blocks stay once fetched. Returns whether any did before."""
        before = self._kept
        self._kept = self._planned.union(blocks_that_fit(self._keepable, nbytes) if nbytes else ())
        for block in (before - self._kept) & self._slots.keys():
            self._evict(block)
        return before != self._planned

    def is_resident(self, block: int) -> bool:
        return self._blocks[block].resident

    def prefetch_nbytes(self) -> int:
        return sum(self._blocks[block].nbytes for block in self._slots)

    def reach(self, block: int) -> None:
        """A pass is about to work on `block`. Others of its group may run before this returns."""
        if self.here == (block, scope.backward_id()):
            return
        self._leave()
        if self.group:
            self.group.reach(block)
        if self.timeline:
            self.timeline.visit(block)

    def take_up(self, index: int) -> dict[Record, torch.Tensor]:
        """Have the current weights of a block that was reached `at_hand`, outside autograd."""
        self._first_use.setdefault(index)
        block = self._blocks[index]
        if block.resident:
            self._await(index)
            weights = {record: record.weight for record in block.records}
        else:
            self._slot(index)
            weights = self._slots[index].views
        self.at_hand, self.here = weights, (index, scope.backward_id())
        return weights

    def _leave(self) -> None:
        self.here, self.at_hand, self.grafted = None, {}, {}

    def refetch(self, block: int, offset: int) -> torch.Tensor:
        """The slot of `block`, for a saved view that starts at byte `offset`."""
        if self.before_refetch:
            records = self._blocks[block].records
            self.before_refetch([e for e in records if self._offsets[e] <= offset][-1])
        self.reach(block)
        return self._slot(block)

    def _slot(self, block: int) -> torch.Tensor:
        if self._itinerary.visit(block) or block not in self._slots:
            self._fetch_window(block)
        self._await(block)
        return self._slots[block].memory

    def forward_order(self) -> list[Record]:
        blocks = {**self._first_use, **self._blocks}
        return [record for block in blocks for record in self._blocks[block].records]

    def assume_edited(self, record: Record) -> None:
        if slot := self._slots.get(record.block):
            slot.version = -1

    def flush(self, record: Record) -> None:
        """Before the home is read: bring home any edit that a forward pass made."""
        slot = self._slots.get(record.block)
        if slot and slot.memory._version != slot.version:
            self._evict(record.block)

    def forget(self, record: Record) -> None:
        """Before the home is written."""
        if record.block in self._slots:
            self._evict(record.block)

    def forget_all(self) -> None:
        self._leave()
        for block in list(self._slots):
            self._evict(block)
        self._itinerary.restart()

    def follow_update(self) -> None:
        """After an update was submitted: the next pass waits for it block by block."""
        self.generation += 1
        self._in_flight.update(i for i, block in self._blocks.items() if block.resident)

    def fetch_ahead(self) -> None:
        self._fetch_window()

    def _views(self, memory: torch.Tensor, block: _Block) -> dict[Record, torch.Tensor]:
        with torch.inference_mode(False):
            typed = {dtype: memory.view(dtype) for dtype in {e.dtype for e in block.records}}
            return {
                e: typed[e.dtype].as_strided(
                    e.shape, e.weight.stride(), self._offsets[e] // e.dtype.itemsize
                )
                for e in block.records
            }

    def _await(self, block: int) -> None:
        if block in self._in_flight:
            with self._pipeline.stalls.on("weights"):
                self._pipeline.wait([record.index for record in self._blocks[block].records])
            self._in_flight.remove(block)

    def _cost(self, block: int) -> int:
        return 0 if block in self._kept else self._blocks[block].nbytes

    def _fetch_window(self, *needed: int) -> None:
        """Have slots for `needed`, and for as many of the blocks after it as there is room for."""
        window: dict[int, None] = {}
        room = self._capacity
        for block in (*needed, *self._itinerary.ahead()):
            if block not in window:
                room -= self._cost(block)
                if room < 0 and block not in needed:
                    break
                window[block] = None
        spare = [block for block in self._slots if block not in window and self._cost(block)]
        excess = sum(map(self._cost, (*window, *spare))) - self._capacity
        while excess > 0 and spare:
            excess -= self._blocks[spare[0]].nbytes
            self._evict(spare.pop(0))
        for block in window:
            if block not in self._slots:
                self._fetch(block)
        for block in needed:
            self._slots[block] = self._slots.pop(block)

    def _fetch(self, index: int) -> None:
        block = self._blocks[index]
        memory = allocate_slot(block.nbytes, self._pipeline.device)
        scope.mark_slot(memory, self, index)
        self._in_flight.add(index)
        self._pipeline.fetch(block.records, [(memory, self._offsets[e]) for e in block.records])
        # Last, in case of an interrupt.
        self._slots[index] = _Slot(memory, self._views(memory, block), memory._version)

    def _evict(self, block: int) -> None:
        self._leave()
        self._await(block)
        slot = self._slots.pop(block)
        if slot.memory._version == slot.version:
            return
        for record, edited in slot.views.items():
            place = self._pipeline.claim(record, Array.WEIGHT)
            if not self._pipeline.shares_weights:
                # The low halves stay, as they do when a resident weight is edited in the same way.
                place.copy_(edited)
            elif not torch.equal(*(t.cpu().view(-1).view(torch.uint8) for t in (place, edited))):
                raise UnsupportedError(
                    f"The forward pass changed {record.name} in place, but the ranks share a copy "
                    "of it. Make the change between passes on every rank, or train on one GPU."
                )
