"""Sizing the GPU's room for activations by what passes really use.

The first plan leaves them half, and postpones the state. The first step replaces the guess by
the measured peak. Before a larger pass the engine gives memory back, and the step after it takes
what proved spare. What is still missing is made up by offloading activations. Between training
passes, weights that are streamed may stay in the room.
"""

from dataclasses import replace
from functools import reduce

from fastoffload._budget.fit import Fitting
from fastoffload._budget.peak_history import PeakHistory, Size
from fastoffload._budget.replan import Replanner
from fastoffload._compute import microbatch_threads, saved_tensors
from fastoffload._compute.activations import ActivationOffload
from fastoffload._compute.block import Block
from fastoffload._compute.blocks import Inputs, PassObserver
from fastoffload._planning import activation_policy as policy
from fastoffload._planning.arrays import RULE_STATE, Array
from fastoffload._planning.layout import Plan, Tier
from fastoffload._planning.planner import block_sizes
from fastoffload._planning.scenario import group_surplus
from fastoffload._system.autograd import in_backward
from fastoffload._system.limits import DeviceBudget, Gauge
from fastoffload.errors import BudgetError

_SEARCH_STEPS = 5
_UNMEASURED_GROWTH = 2  # Generation grows with every token, and is measured again at this.
_DOUBT_SHARE = 16  # Of a need that is only predicted.
_WHOLE_LOGITS = 4  # Tensors of their size: they, and what a loss makes of them.
_LOGIT_NBYTES = 12  # At a loss's peak: the log-probability and two gradients, in fp32.


def first_plan(fitting: Fitting) -> tuple[Plan, DeviceBudget]:
    """The nearest to a full GPU that leaves the guessed room free while the state is missing."""
    device = fitting.device
    if not device.is_measured:
        return fitting.plan(device), device
    plan, room = fitting.roomiest(device)
    too_little = 0
    for _ in range(_SEARCH_STEPS):
        middle = replace(device, activations=(too_little + room.activations) // 2)
        fuller = fitting.plan(middle)
        if fuller.without(*RULE_STATE).total_nbytes(Tier.DEVICE) <= (device.nbytes or 0):
            plan, room = fuller, middle
        else:
            too_little = middle.activations
    return plan.without(*RULE_STATE), room


class ActivationBudget(PassObserver):
    def __init__(
        self,
        replanner: Replanner,
        room: DeviceBudget,
        gauge: Gauge,
        widest_output: int,
        verbose: bool,
    ) -> None:
        assert room.total is not None
        self.watching = False  # A pass that no earlier one vouches for is under way.
        self._replanner = replanner
        self._store, self._blocks = replanner.store, replanner.blocks
        self._gauge = gauge
        self._widest_output = widest_output
        self._total = room.total
        self._room = room
        self._asked = room.activations + room.taken
        self._postponed: tuple[Array, ...] = RULE_STATE if room.is_measured else ()
        self._unannounced = verbose and room.is_measured
        self._peaks = PeakHistory(room.total)
        self._sizes = block_sizes(self._store.plan.tensors, Array.WEIGHT)
        self._stored = self._store.plan.fixed_nbytes
        self.offload = ActivationOffload(
            self._store.allocator, self._store.device, replanner.spare_ram
        )
        # The peak beside the arrays and buffers: with what was offloaded, and without.
        self._highest: int | None = None
        self._highest_here = 0
        self._largest: Size | None = None  # The last pass that was watched.
        self._held = 0  # The most that such a pass held between two blocks.
        self._measured: tuple[Size, int] | None = None  # The open pass, and what it began with.
        self._visited: set[int] = set()

    @property
    def nbytes(self) -> int:
        return self._room.activations

    @property
    def least_nbytes(self) -> int:
        """What passes have been seen to need."""
        return policy.beside_exchange(self._highest_here, self._store.plan)

    def begin_pass(self, inputs: Inputs) -> None:
        saved_tensors.thread.offload = self.offload
        self.offload.reclaim()
        size, before = Size.of(*inputs), self._in_use()
        if self._measured and (member := microbatch_threads.current()) and member.index:
            size, before = size.beside(self._measured[0]), self._measured[1]  # A group is one pass.
        else:
            self._close_pass()
            self.offload.begin_pass()
        predicted, excess = self._peaks.predict(size), self._peaks.excess(size)
        spare = 0
        if predicted is not None:
            need = before + predicted
            if self._is_tight(need):
                self._make_room(need)
                if excess == 1:  # Or each step would take the room back, and ask for it again.
                    self._highest = max(self._highest or 0, need)
            if not size.training and excess <= _UNMEASURED_GROWTH:
                plan = self._store.plan
                free = self._total - self._stored - plan.prefetch_nbytes
                spare = max(free - self._with_margin(need), 0)
        had_extra = self._blocks.keep_extra(spare)
        if spare:
            return  # The peak would tell nothing: the weights fill whatever is free.
        self.watching = excess > 1
        if self.watching or had_extra:
            self._gauge.reset_peak()
        self._measured = size, before
        self._visited.clear()

    def enter_block(self, block: Block) -> None:
        """Partway through a forward pass, its growth so far tells where it will end, but for the
        logits, which come all at once."""
        if not self.watching:
            return
        self._note_held()
        if block.index in self._visited or in_backward() or not self._measured:
            return
        done = sum(map(self._sizes.__getitem__, self._visited)) / sum(self._sizes.values())
        self._visited.add(block.index)
        size, before = self._measured
        grown = self._in_use() - before
        head = size.training * size.tokens * self._widest_output * _LOGIT_NBYTES
        if done and self._is_tight(2 * (before + grown) + head):
            need = before + int(grown / done) + head
            if self._is_tight(need):
                # Autograd holds the resident weights that it has used, wherever they move to.
                need += sum(
                    self._sizes[b] for b in self._visited if self._blocks.all[b].is_resident
                )
                self._make_room(need + need // _DOUBT_SHARE + self._store.plan.exchange_nbytes)

    def expect_logits(self, nbytes: int) -> None:
        """Code wants logits whole, which no earlier pass may have had to hold."""
        need = self._in_use() + _WHOLE_LOGITS * nbytes
        self._blocks.keep_extra(0)
        if self._is_tight(need) and not in_backward():
            self._make_room(need)

    def end_pass(self) -> None:
        self.offload.finish_leaving()
        if self.watching:
            self._note_held()

    def _note_held(self) -> None:
        if self._measured and self._measured[0].training:
            self._held = max(self._held, self._in_use() - self._measured[1])

    def _group_need(self, size: int, extra: int) -> int:
        self._close_pass()
        return (self._highest or 0) + group_surplus(size, self._held, extra)

    def plan_for_group(self, size: int, extra: int) -> Plan | None:
        """None if `size` passes like the largest so far, and `extra` bytes, would not fit."""
        need = self._group_need(size, extra)
        if not self._room.is_measured:
            return self._store.plan if size == 1 or not self._is_tight(need) else None
        wanted = self._wanted(need)
        if wanted > self._total * policy.GROUP_SHARE:
            return None
        try:
            return self._replanner.fitting.plan(replace(self._room, activations=wanted, taken=0))
        except BudgetError:
            return None

    def expect_group(self, size: int, extra: int) -> None:
        """So that the next step makes room once, and not for each micro-batch that joins."""
        self._highest = self._group_need(size, extra)
        if self._largest:
            group = reduce(Size.beside, [self._largest] * size)
            self._peaks.record(group, max(self._highest - self._in_use(), 0))

    def before_step(self) -> None:
        self._close_pass()
        self.offload.reclaim()
        self._blocks.keep_extra(0)
        if self._highest is None or not self._room.is_measured:
            self.require_state()
            return
        wanted = self._wanted(self._highest)
        if self._postponed or wanted < self._asked - self._total // policy.SLACK_SHARE:
            self._replan(wanted, least=self.least_nbytes, postponed=())
        if self._unannounced:
            self._unannounced = False
            on_gpu = self._store.device.type == "cuda"
            self._replanner.fitting.announce(
                self._room, self._store.allocator, on_gpu, measured=True
            )

    def refit(self, *, passes_change: bool) -> None:
        """After the fitting has gained arrays. A thawed layer also saves more activations."""
        least = self.least_nbytes if self._room.is_measured else self._room.activations
        self._replan(self._asked, least, self._postponed)
        if passes_change:
            self._close_pass()
            self._peaks = PeakHistory(self._total)

    def require_state(self) -> None:
        """A resume needs the state before any pass is measured."""
        if self._postponed:
            guess = self._replanner.fitting.device
            self._replan(max(self._asked, guess.activations + guess.taken), least=0, postponed=())

    def swap_to_come(self) -> int:
        """The least that the postponed state will yet take of the disk."""
        if not self._postponed:
            return 0
        fullest = self._replanner.fitting.plan(replace(self._room, activations=0))
        return max(fullest.total_nbytes(Tier.SWAP) - self._store.plan.total_nbytes(Tier.SWAP), 0)

    def remedy(self) -> str:
        if self.offload.lacks_ram:
            return f"{self._remedy_on_gpu()}, or leave more of host_memory free for activations"
        return self._remedy_on_gpu()

    def _remedy_on_gpu(self) -> str:
        if self._room.is_measured and self._room.activations + self._room.taken >= self._asked:
            return "set activation_memory higher than it was measured"
        if self._room.is_measured and self._stored < max(self._sizes.values()):
            return "raise gpu_memory, or turn gradient checkpointing on"  # Nothing is left to move.
        return self._replanner.fitting.remedy()

    def _in_use(self) -> int:
        here = self._gauge.allocated() - self._stored - self._blocks.held_nbytes()
        return here + self.offload.nbytes

    def _free(self) -> int:
        plan = self._store.plan
        return self._total - self._stored - plan.prefetch_nbytes - plan.grad_queue_nbytes

    def _is_tight(self, need: int) -> bool:
        return policy.is_tight(need, self._free())

    def _with_margin(self, need: int) -> int:
        return policy.with_margin(need, self._total, max(self._sizes.values()))

    def _wanted(self, need: int) -> int:
        return policy.beside_exchange(self._with_margin(need), self._store.plan)

    def _close_pass(self) -> None:
        if self._measured:
            size, before = self._measured
            peak = self._gauge.peak() - self._stored - self._store.plan.prefetch_nbytes
            self._highest_here = max(self._highest_here, peak, before)
            peak += self.offload.most_nbytes
            self._highest = max(self._highest or 0, peak, before)
            if self.watching:
                self._largest = size if size.training else self._largest
                self._peaks.record(size, max(peak - before, 0))
        self._measured, self.watching = None, False

    def _make_room(self, need: int) -> None:
        if self._room.is_measured:
            wanted = self._wanted(need)
            if wanted > self._asked:
                self._replan(wanted, least=0, postponed=self._postponed)
        # A peak includes the gradient queue. A room that is only tight is not worth the copies.
        if need + need // _DOUBT_SHARE > self._free() + self._store.plan.grad_queue_nbytes:
            self.offload.wanted = max(self.offload.wanted, self._with_margin(need) - self._free())

    def _replan(self, activations: int, least: int, postponed: tuple[Array, ...]) -> None:
        # What others hold on the GPU is part of the measured peak from here on.
        wanted = replace(self._room, activations=activations, taken=0)
        plan, room = self._replanner.fitting.roomiest(wanted, least)
        plan = plan.without(*postponed)
        if plan != self._store.plan:
            self._replanner.apply(plan)
            self._stored = plan.fixed_nbytes
            self._gauge.reset_peak()
        self._asked, self._room, self._postponed = activations, room, postponed
