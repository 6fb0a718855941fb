"""A pass's way through the blocks, and which of them are on the device meanwhile."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._compute import saved_tensors, scope
from fastoffload._compute.block import Block
from fastoffload._planning.arrays import Array
from fastoffload._planning.planner import blocks_that_fit
from fastoffload._store.record import Record
from fastoffload._store.store import Store
from fastoffload._system.autograd import backward_id

_RESIDENT = -1  # As the C header's FO_RESIDENT.
_START = -1  # As a block: a step begins.
_INFERENCE, _FORWARD, _BACKWARD = range(3)  # As its fo_pass.

Inputs = tuple[Sequence[Any], Mapping[str, Any]]


class PassObserver:
    def begin_pass(self, inputs: Inputs) -> None:
        """The model, or a part of it, is called from outside."""

    def enter_block(self, block: Block) -> None:
        """Forward or backward has come to another block."""

    def end_pass(self) -> None:
        """That call has returned."""


class Blocks:
    def __init__(self, store: Store) -> None:
        self.generation = 0
        self.observers: list[PassObserver] = []
        self.check_use: Callable[[Record], None] | None = None  # Before each read of a weight.
        by_block = groupby(store.records, lambda record: record.spec.block)
        self.all = [Block(index, list(records), store) for index, records in by_block]
        # Weights that the block in use has ready, by the parameter's id. They serve only the
        # backward pass and the thread that they were made for.
        self.ready: dict[int, Tensor] = {}
        self.ready_for: tuple[int, int] | None = None
        self._here: tuple[int, int, int] | None = None
        self._store = store
        self._core = store.pipeline.handle
        self._held: dict[int, Block] = {}  # Those with a buffer, the least recently used first.
        self._kept: frozenset[int] = frozenset()  # These keep their buffers until they change.
        self._follow_plan()

    @contextmanager
    def moving(self) -> Iterator[None]:
        """While the weights move between tiers, nothing here keeps their old memory."""
        self.evict_all()
        try:
            for block in self.all:
                block.let_go()
            yield
        finally:
            self._follow_plan()

    def _follow_plan(self) -> None:
        """Once the weights are where the store's plan has them, and no buffer is held."""
        self.leave()
        for block in self.all:
            block.follow_store()
        self._keep(self._store.plan.kept)

    def _keep(self, kept: frozenset[int]) -> None:
        plan = self._store.plan
        for index in (self._kept - kept) & self._held.keys():
            self._evict(index)
        self._kept = kept
        self._capacity = plan.prefetch_nbytes - sum(self.all[i].nbytes for i in plan.kept)
        self._costs = [
            _RESIDENT if block.is_resident else block.nbytes * (block.index not in kept)
            for block in self.all
        ]
        _native.plan_prefetch(self._core, self._costs, max(self._capacity, 0))

    def keep_extra(self, nbytes: int) -> bool:
        """Let `nbytes` more of blocks stay once fetched. Returns whether any did before."""
        planned, before = self._store.plan.kept, self._kept
        if nbytes or before != planned:
            sizes = {
                b.index: b.nbytes for b in self.all if not (b.is_resident or b.index in planned)
            }
            self._keep(planned.union(blocks_that_fit(sizes, nbytes)))
        return before != planned

    def held_nbytes(self) -> int:
        return sum([block.nbytes for block in self._held.values()])

    def leave(self) -> None:
        self._here, self.ready, self.ready_for = None, {}, None

    def reach(self, block: Block) -> None:
        """A pass is about to work on `block`. Other micro-batches may run before this returns."""
        if self._here != (here := (block.index, backward_id(), get_ident())):
            self.leave()
            for observer in self.observers:
                observer.enter_block(block)
            self.leave()
            self._here = here

    def enter(self, block: Block) -> None:
        """Its weights are then current, and on the device."""
        self.reach(block)
        self._store.first_uses.setdefault(block.index)
        if not block.is_resident:
            self._hold(block)
        block.wait()

    def refetch(self, index: int, offset: int) -> Tensor:
        """A block's buffer, for a saved view that starts at byte `offset`."""
        block = self.all[index]
        if self.check_use:
            pairs = zip(block.records, block.offsets, strict=True)
            self.check_use([record for record, start in pairs if start <= offset][-1])
        self.reach(block)
        if block.is_resident:  # It has moved to the device since, and the view needs one buffer.
            spare = Block(index, block.records, self._store)
            buffer = spare.fetch()
            spare.wait()
            return buffer
        self._hold(block)
        block.wait()
        assert block.buffer is not None
        return block.buffer

    def _hold(self, block: Block) -> None:
        kind = _BACKWARD if backward_id() != -1 else torch.is_grad_enabled() * _FORWARD
        self._fetch(_native.visit_block(self._core, block.index, kind))
        self._held[block.index] = self._held.pop(block.index)

    def prefetch_first(self) -> None:
        self._fetch(_native.visit_block(self._core, _START, _INFERENCE))

    def _fetch(self, window: Sequence[int]) -> None:
        if not (missing := [index for index in window if index not in self._held]):
            return
        costs = self._costs
        excess = sum([costs[index] for index in (*self._held, *missing)]) - self._capacity
        for index in list(self._held):
            if excess > 0 and costs[index] and index not in window:
                excess -= costs[index]
                self._evict(index)
        for index in missing:
            saved_tensors.mark_buffer(self.all[index].fetch(), self, index)
            self._held[index] = self.all[index]  # Last, in case of an interrupt.

    def _evict(self, index: int) -> None:
        if self._here and self._here[0] == index:
            self.leave()
        self._held.pop(index).evict()

    def evict_all(self) -> None:
        self.leave()
        for index in list(self._held):
            self._evict(index)
        _native.visit_block(self._core, _START, _INFERENCE)

    def close(self) -> None:
        """An old autograd graph may keep this object, and must not keep the weights with it."""
        self.generation = saved_tensors.RELEASED
        self.observers, self.all, self.check_use = [], [], None

    def flush(self, record: Record) -> None:
        block = self._held.get(record.spec.block)
        if block and block.weights[record.index]._version:
            self._evict(block.index)

    @contextmanager
    def outdating(self, records: Sequence[Record]) -> Iterator[None]:
        """A running pass may hold one of them, and sees the change as it would in torch."""
        changing = {record.spec.block for record in records}
        held = [r for r in records if r.spec.block in self._held] if scope.computing() else []
        in_use = {record: self.all[record.spec.block].weights[record.index] for record in held}
        for index in changing & self._held.keys():
            self._evict(index)
        yield
        for index in changing:
            self.all[index].is_in_flight = True
        for record, weight in in_use.items():
            weight.data.view(-1).copy_(self._store.read(record, Array.WEIGHT))
