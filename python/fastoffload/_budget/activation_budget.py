"""Sizing the GPU's room for activations by what passes really use.

The first plan leaves them half, and postpones the state. The first step replaces the guess by
the measured peak. Before a larger pass the engine gives memory back, and the step after it takes
what proved spare. What is still missing is made up by offloading activations. Between training
passes, weights that are streamed may stay in the room.
"""

from contextlib import suppress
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
from fastoffload._planning.activation_policy import Need
from fastoffload._planning.arrays import RULE_STATE, Array
from fastoffload._planning.layout import Plan, Tier
from fastoffload._planning.planner import block_sizes
from fastoffload._planning.scenario import group_surplus
from fastoffload._system.autograd import in_backward
from fastoffload._system.limits import DeviceBudget, Gauge
from fastoffload._tiles.tiling import Tiling
from fastoffload.errors import BudgetError

_SEARCH_STEPS = 5
_UNMEASURED_GROWTH = 2  # Generation grows with every token, and is measured again at this.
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
        tiling: Tiling,
        verbose: bool,
    ) -> None:
        assert room.total is not None
        self.watching = False  # A pass that no earlier one vouches for is under way.
        self._replanner = replanner
        self._store, self._blocks = replanner.store, replanner.blocks
        self._gauge = gauge
        self._widest_output = widest_output
        self._tiling = tiling
        self._verbose = verbose
        self._total = room.total
        self._room = room
        self._asked = Need.of(room.activations + room.taken, 0)
        self._postponed: tuple[Array, ...] = RULE_STATE if room.is_measured else ()
        self._unannounced = verbose and room.is_measured
        self._peaks = PeakHistory(room.total)
        self._sizes = block_sizes(self._store.plan.tensors, Array.WEIGHT)
        self._stored = self._store.plan.fixed_nbytes
        self.offload = ActivationOffload(self._store.allocator, self._store.device)
        # The peak beside the arrays and buffers: with what was offloaded, and without.
        self._highest: Need | None = None
        self._highest_here = 0
        self._largest: Size | None = None  # The last pass that was watched.
        self._held = 0  # The most that such a pass held between two blocks.
        self._movable = 0  # The part of that which could be offloaded.
        self._movable_share = 0.0  # Of the last one's peak.
        self._head_nbytes = 0  # Expected at the end of the open pass.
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
        if self._measured and microbatch_threads.current_index():
            size, before = size.beside(self._measured[0]), self._measured[1]  # A group is one pass.
        else:
            self._close_pass()
            self.offload.begin_pass()
        predicted, excess = self._peaks.predict(size), self._peaks.excess(size)
        spare = 0
        if predicted is not None:
            need = Need.of(before + predicted, int(size.training * self._movable_share * predicted))
            if self._is_tight(need.whole):
                self._make_room(need)
                if excess == 1:  # Or each step would take the room back, and ask for it again.
                    self._highest = need.covering(self._highest)
            if not size.training and excess <= _UNMEASURED_GROWTH:
                plan = self._store.plan
                free = self._total - self._stored - plan.prefetch_nbytes
                spare = max(free - self._with_margin(need.whole), 0)
        had_extra = self._blocks.keep_extra(spare)
        if spare:
            return  # The peak would tell nothing: the weights fill whatever is free.
        self.watching = self.offload.is_counting = excess > 1
        # Until a pass has shown otherwise, code may want the logits whole.
        rows = size.tokens
        if predicted is not None and self._largest:
            rows = min(rows, self._tiling.most_whole_logits or rows)
        self._head_nbytes = size.training * rows * self._widest_output * _LOGIT_NBYTES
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
        before, head = self._measured[1], self._head_nbytes
        grown = self._in_use() - before
        if done and self._is_tight(2 * (before + grown) + head):
            need = before + int(grown / done) + head
            if self._is_tight(need):
                # Autograd holds the resident weights that it has used, wherever they move to.
                need += sum(
                    self._sizes[b] for b in self._visited if self._blocks.all[b].is_resident
                )
                movable = int(min(self.offload.movable, grown) / done)
                self._make_room(
                    Need.of(need + self._store.plan.exchange_nbytes, movable), is_guess=True
                )

    def expect_logits(self, nbytes: int) -> None:
        """Code wants logits whole, which no earlier pass may have had to hold."""
        need = self._in_use() + _WHOLE_LOGITS * nbytes
        self._blocks.keep_extra(0)
        if self._is_tight(need) and not in_backward():
            self._make_room(Need.of(need, self.offload.nbytes))

    def end_pass(self) -> None:
        self.offload.finish_leaving()
        if self.watching:
            self._note_held()

    def _note_held(self) -> None:
        if self._measured and self._measured[0].training:
            self._held = max(self._held, self._in_use() - self._measured[1])

    def _group_need(self, size: int, extra: int) -> Need:
        self._close_pass()
        one = self._highest or Need(0, 0)
        whole = one.whole + group_surplus(size, self._held, extra)
        least = one.least + group_surplus(size, self._held - self._movable, extra)
        return Need(whole, least, one.movable + (size - 1) * self._movable)

    def plan_for_group(self, size: int, extra: int) -> Plan | None:
        """None if `size` passes like the largest so far, and `extra` bytes, would not fit."""
        need = self._group_need(size, extra)
        if size == 1 and not self._room.is_measured:
            return self._store.plan
        with suppress(BudgetError):
            return self._replanner.fitting.plan_for_group(self._wanted(need))
        return None

    def expect_group(self, size: int, extra: int) -> None:
        """So that the next step makes room once, and not for each micro-batch that joins."""
        self._highest = self._group_need(size, extra)
        if self._largest:
            group = reduce(Size.beside, [self._largest] * size)
            self._record(group, self._highest.whole - self._in_use(), size * self._movable)

    def before_step(self) -> None:
        self._close_pass()
        self.offload.reclaim()
        self._blocks.keep_extra(0)
        if self._highest is None:
            self.require_state()
            return
        wanted = self._wanted(self._highest)
        if self._postponed or wanted.whole < self._asked.whole - self._total // policy.SLACK_SHARE:
            self._replan(wanted, least=self.least_nbytes, postponed=())
        if self._unannounced:
            self._unannounced = False
            on_gpu = self._store.device.type == "cuda"
            self._replanner.fitting.announce(
                self._room, self._store.allocator, on_gpu, measured=self._room.is_measured
            )

    def refit(self, *, passes_change: bool) -> None:
        """After the fitting has gained arrays. A thawed layer also saves more activations."""
        self._replan(self._asked, self.least_nbytes, self._postponed)
        if passes_change:
            self._close_pass()
            self._peaks = PeakHistory(self._total)

    def require_state(self) -> None:
        """A resume needs the state before any pass is measured."""
        if self._postponed:
            device = self._replanner.fitting.device
            guess = Need.of(device.activations + device.taken, 0)
            self._replan(guess.covering(self._asked), least=0, postponed=())

    def swap_to_come(self) -> int:
        """The least that the postponed state will yet take of the disk."""
        if not self._postponed:
            return 0
        fullest = self._replanner.fitting.plan(replace(self._room, activations=0, offloaded=0))
        return max(fullest.total_nbytes(Tier.SWAP) - self._store.plan.total_nbytes(Tier.SWAP), 0)

    def remedy(self) -> str:
        if self.offload.lacks_ram:
            return f"{self._remedy_on_gpu()}, or leave more of host_memory free for activations"
        return self._remedy_on_gpu()

    def _remedy_on_gpu(self) -> str:
        made = policy.room_to_make(self._asked, self._total)
        if self._room.is_measured and self._room.activations + self._room.taken >= made:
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

    def _wanted(self, need: Need) -> Need:
        return policy.room_for(need, self._total, max(self._sizes.values()), self._store.plan)

    def _record(self, size: Size, nbytes: int, movable: int) -> None:
        self._peaks.record(size, max(nbytes, 0))
        if size.training:
            self._movable_share = min(movable / max(nbytes, 1), 1)

    def _close_pass(self) -> None:
        if self._measured:
            size, before = self._measured
            peak = self._gauge.peak() - self._stored - self._store.plan.prefetch_nbytes
            self._highest_here = max(self._highest_here, peak, before)
            peak += self.offload.most_nbytes
            if self.watching:
                self._record(size, peak - before, self.offload.movable)
                if size.training:
                    self._largest = size
                    self._movable = max(self._movable, min(self.offload.movable, self._held))
            # torch's peak may be that of an earlier pass, which was of the kind that needs most.
            movable = self._movable_share * max(peak - before, 0)
            movable *= size.training or not self.watching
            self._highest = Need.of(max(peak, before), int(movable)).covering(self._highest)
        self._measured, self.watching, self.offload.is_counting = None, False, False

    def _make_room(self, need: Need, *, is_guess: bool = False) -> None:
        is_met = self._wanted(need).covering(self._asked) == self._asked
        need = Need(*(nbytes + is_guess * nbytes // policy.DOUBT_SHARE for nbytes in need))
        if not is_met:
            self._replan(self._wanted(need).covering(self._asked), 0, self._postponed)
        if self._room.offloaded:
            missing = policy.without_margin(self._with_margin(need.whole) - self._free())
            self.offload.wanted = max(self.offload.wanted, missing)

    def _replan(self, wanted: Need, least: int, postponed: tuple[Array, ...]) -> None:
        plan, room = self._replanner.fitting.offloading(wanted, least, self.offload.held_nbytes)
        plan = plan.without(*postponed)
        self._unannounced |= self._verbose and any(plan.offload) and not self._room.offloaded
        self.offload.allow(*plan.offload)
        if plan != self._store.plan:
            self._replanner.apply(plan)
            self._stored = plan.fixed_nbytes
            self._gauge.reset_peak()
        self._asked, self._room, self._postponed = wanted, room, postponed
