"""Sizing the GPU's room for activations by what passes really use.

The first plan leaves them half, and postpones the moments. The first step replaces the guess by
the measured peak. Before a larger pass the engine gives memory back, and the step after it takes
what proved spare. What is still missing is made up by spilling activations. Between training
passes, weights that are streamed may stay in the room.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch

from fastoffload._budget.fit import Fitting
from fastoffload._budget.peak_history import PeakHistory, Size
from fastoffload._compute import microbatch_threads, scope
from fastoffload._compute.activations import ActivationOffload
from fastoffload._planning.layout import MOMENTS, Array, Plan, Tier
from fastoffload._planning.planner import block_sizes
from fastoffload._planning.scenario import group_surplus
from fastoffload._store.record import Record
from fastoffload._system.limits import DeviceBudget, Gauge
from fastoffload.errors import BudgetError

if TYPE_CHECKING:
    from fastoffload._engine.engine import Engine

_SEARCH_STEPS = 5
_UNMEASURED_GROWTH = 2  # Generation grows with every token, and is measured again at this.
_FRAGMENT_SHARE = 4  # Of the need. torch's allocator strands up to a fifth as much again.
_DOUBT_SHARE = 16  # Of a need that is only predicted.
_SLACK_SHARE = 64  # Of the GPU: added to every margin, and the least that is worth taking back.
_LOGIT_NBYTES = 12  # At a loss's peak: the log-probability and two gradients, in fp32.
GROUP_SHARE = 0.75  # Of the GPU: the most that a group which nobody asked for may take.


def first_plan(fitting: Fitting) -> tuple[Plan, DeviceBudget]:
    """The nearest to a full GPU that leaves the guessed room free while the moments are missing."""
    device = fitting.device
    if not device.is_measured:
        return fitting.plan(device), device
    plan, room = fitting.roomiest(device)
    too_little = 0
    for _ in range(_SEARCH_STEPS):
        middle = replace(device, activations=(too_little + room.activations) // 2)
        fuller = fitting.plan(middle)
        if fuller.without(*MOMENTS).total_nbytes(Tier.DEVICE) <= (device.nbytes or 0):
            plan, room = fuller, middle
        else:
            too_little = middle.activations
    return plan.without(*MOMENTS), room


def with_margin(need: int, total: int, largest_block: int = 0) -> int:
    """Even a small need has fragments the size of its largest tensors, the gradients."""
    return need + max(need // _FRAGMENT_SHARE, largest_block) + total // _SLACK_SHARE


def is_tight(need: int, free: int) -> bool:
    return need + need // _FRAGMENT_SHARE * 3 // 4 > free


class ActivationBudget:
    def __init__(
        self,
        engine: Engine,
        fitting: Fitting,
        room: DeviceBudget,
        gauge: Gauge,
        widest_output: int,
        verbose: bool,
    ) -> None:
        assert room.total is not None
        self.watching = False  # A pass that no earlier one vouches for is under way.
        self._engine = engine
        self._fitting = fitting
        self._gauge = gauge
        self._widest_output = widest_output
        self._total = room.total
        self._room = room
        self._asked = room.activations + room.taken
        self._postponed: tuple[Array, ...] = MOMENTS if room.is_measured else ()
        self._unannounced = verbose and room.is_measured
        self._peaks = PeakHistory(room.total)
        self._blocks = block_sizes(engine.plan.tensors, Array.WEIGHT)
        self._homed = engine.plan.stored_nbytes(Tier.DEVICE)
        self.spill = ActivationOffload(engine.allocator, engine.device, fitting.spare_ram)
        # The most that was in use beside homes and slots: with what was spilled, and without.
        self._highest: int | None = None
        self._highest_here = 0
        self._largest: Size | None = None  # The last pass that was watched.
        self._held = 0  # The most that such a pass held between two blocks.
        self._measured: tuple[Size, int] | None = None  # The open pass, and what it began with.
        self._visited: set[int] = set()

    @property
    def nbytes(self) -> int:
        return self._room.activations

    def begin_pass(self, inputs: tuple[Sequence[Any], Mapping[str, Any]]) -> None:
        self.spill.reclaim()
        size, before = Size.of(*inputs), self._in_use()
        if self._measured and (turn := microbatch_threads.current()) and turn.index:
            size, before = size.beside(self._measured[0]), self._measured[1]  # A group is one pass.
        else:
            self._end_pass()
            self.spill.begin_pass()
        predicted, excess = self._peaks.predict(size), self._peaks.excess(size)
        spare = 0
        if predicted is not None:
            need = before + predicted
            if self._is_tight(need):
                self._make_room(need)
            if not size.training and excess <= _UNMEASURED_GROWTH:
                plan = self._engine.plan
                free = self._total - self._homed - plan.prefetch_nbytes
                spare = max(free - self._with_margin(need), 0)
        had_extra = self._engine.weights.keep_extra(spare)
        if spare:
            return  # The peak would tell nothing: the weights fill whatever is free.
        self.watching = excess > 1
        if self.watching or had_extra:
            self._gauge.reset_peak()
        self._measured = size, before
        self._visited.clear()

    def visit(self, record: Record) -> None:
        """Partway through a forward pass, its growth so far tells where it will end, but for the
        logits, which come all at once."""
        self._note_held()
        if record.block in self._visited or scope.in_backward() or not self._measured:
            return
        done = sum(self._blocks[block] for block in self._visited) / sum(self._blocks.values())
        self._visited.add(record.block)
        size, before = self._measured
        grown = self._in_use() - before
        head = size.training * size.tokens * self._widest_output * _LOGIT_NBYTES
        if done and self._is_tight(2 * (before + grown) + head):
            need = before + int(grown / done) + head
            if self._is_tight(need):
                # Autograd holds the resident weights that it has used, wherever their homes go.
                weights = self._engine.weights
                need += sum(self._blocks[b] for b in self._visited if weights.is_resident(b))
                self._make_room(need + need // _DOUBT_SHARE + self._engine.plan.exchange_nbytes)

    def end_forward(self) -> None:
        self.spill.finish_leaving()
        if self.watching:
            self._note_held()

    def _note_held(self) -> None:
        if self._measured and self._measured[0].training:
            self._held = max(self._held, self._in_use() - self._measured[1])

    def _group_need(self, size: int, extra: int) -> int:
        self._end_pass()
        return (self._highest or 0) + group_surplus(size, self._held, extra)

    def plan_for_group(self, size: int, extra: int) -> Plan | None:
        """None if `size` passes like the largest so far, and `extra` bytes, would not fit."""
        need = self._group_need(size, extra)
        if not self._room.is_measured:
            return self._engine.plan if size == 1 or not self._is_tight(need) else None
        wanted = self._beside_exchange(self._with_margin(need))
        if wanted > self._total * GROUP_SHARE:
            return None
        try:
            return self._fitting.plan(replace(self._room, activations=wanted, taken=0))
        except BudgetError:
            return None

    def expect_group(self, size: int, extra: int) -> None:
        """So that the next step makes room once, and not for each micro-batch that joins."""
        self._highest = self._group_need(size, extra)
        if self._largest:
            group = reduce(Size.beside, [self._largest] * size)
            self._peaks.record(group, max(self._highest - self._in_use(), 0))

    def before_step(self) -> None:
        self._end_pass()
        self.spill.reclaim()
        self._engine.weights.keep_extra(0)
        if self._highest is None or not self._room.is_measured:
            self.require_state()
            return
        wanted = self._beside_exchange(self._with_margin(self._highest))
        if self._postponed or wanted < self._asked - self._total // _SLACK_SHARE:
            self._replan(wanted, least=self._beside_exchange(self._highest_here), postponed=())
        if self._unannounced:
            self._unannounced = False
            on_gpu = self._engine.device.type == "cuda"
            self._fitting.announce(self._room, self._engine.allocator, on_gpu, measured=True)

    def require_state(self) -> None:
        """A resume needs the moments before there is any evidence."""
        if self._postponed:
            guess = self._fitting.device
            self._replan(max(self._asked, guess.activations + guess.taken), least=0, postponed=())

    def swap_to_come(self) -> int:
        """The least that the postponed moments will yet take of the disk."""
        if not self._postponed:
            return 0
        fullest = self._fitting.plan(replace(self._room, activations=0))
        return max(fullest.total_nbytes(Tier.SWAP) - self._engine.plan.total_nbytes(Tier.SWAP), 0)

    def remedy(self) -> str:
        if self.spill.lacks_ram:
            return f"{self._remedy_on_gpu()}, or leave more of host_memory free for activations"
        return self._remedy_on_gpu()

    def _remedy_on_gpu(self) -> str:
        if self._room.is_measured and self._room.activations + self._room.taken >= self._asked:
            return "set activation_memory higher than it was measured"
        if self._room.is_measured and self._homed < max(self._blocks.values()):
            return "raise gpu_memory, or turn gradient checkpointing on"  # Nothing is left to move.
        return self._fitting.remedy()

    def _in_use(self) -> int:
        here = self._gauge.allocated() - self._homed - self._engine.weights.prefetch_nbytes()
        return here + self.spill.nbytes

    def _free(self) -> int:
        plan = self._engine.plan
        return self._total - self._homed - plan.prefetch_nbytes - plan.grad_queue_nbytes

    def _is_tight(self, need: int) -> bool:
        return is_tight(need, self._free())

    def _with_margin(self, need: int) -> int:
        return with_margin(need, self._total, max(self._blocks.values()))

    def _beside_exchange(self, need: int) -> int:
        """The plan sets room aside for the exchange of gradients, which a peak includes."""
        return max(need - self._engine.plan.exchange_nbytes, 0)

    def _end_pass(self) -> None:
        if self._measured:
            size, before = self._measured
            peak = self._gauge.peak() - self._homed - self._engine.plan.prefetch_nbytes
            self._highest_here = max(self._highest_here, peak, before)
            peak += self.spill.most_nbytes
            self._highest = max(self._highest or 0, peak, before)
            if self.watching:
                self._largest = size if size.training else self._largest
                self._peaks.record(size, max(peak - before, 0))
        self._measured, self.watching = None, False

    def _make_room(self, need: int) -> None:
        if self._room.is_measured:
            wanted = self._beside_exchange(self._with_margin(need))
            if wanted > self._asked:
                self._replan(wanted, least=0, postponed=self._postponed)
        # A peak includes the outbox. A room that is only tight is not worth the copies.
        if need + need // _DOUBT_SHARE > self._free() + self._engine.plan.grad_queue_nbytes:
            self.spill.wanted = max(self.spill.wanted, self._with_margin(need) - self._free())

    def _replan(self, activations: int, least: int, postponed: tuple[Array, ...]) -> None:
        # What others hold on the GPU is part of the evidence from here on.
        wanted = replace(self._room, activations=activations, taken=0)
        plan, room = self._fitting.roomiest(wanted, least)
        plan = plan.without(*postponed)
        if plan != self._engine.plan:
            with torch.inference_mode(False), torch.no_grad():
                self._engine.replan(plan)
            self._homed = plan.stored_nbytes(Tier.DEVICE)
            self._gauge.reset_peak()
        self._asked, self._room, self._postponed = activations, room, postponed
