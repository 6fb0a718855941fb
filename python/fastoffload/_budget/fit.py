"""Fitting one model to one rank's budgets, again whenever the room for activations changes."""

import sys
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from fastoffload._planning import activation_policy as policy
from fastoffload._planning.layout import Plan, TensorSpec, Tier
from fastoffload._planning.planner import Budget, DoesNotFit, make_plan
from fastoffload._planning.summary import summarise
from fastoffload._ranks.world import Ranks
from fastoffload._sizes import format_size
from fastoffload._store.allocate import Allocator
from fastoffload._system.limits import DeviceBudget, HostBudget
from fastoffload.errors import BudgetError

_SEARCH_STEPS = 8


class Fitting:
    """Making it refuses a job that would not fit with the least room for activations."""

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        budget: Budget,
        host: HostBudget,
        device: DeviceBudget,
        ranks: Ranks,
    ) -> None:
        self.device = device
        self._specs = specs
        self._budget = budget
        self._host = host
        self._ranks = ranks
        least = replace(device, activations=0) if device.is_measured else device
        self.staging_nbytes = self.plan(least).staging_nbytes
        self._budget = replace(budget, staging_nbytes=self.staging_nbytes)

    def with_specs(self, specs: Sequence[TensorSpec], earlier: Plan, least: int) -> "Fitting":
        """For more arrays. All ranks of a machine refuse unless `least` stays for activations."""
        grown = copy(self)
        grown._specs = specs
        if earlier.seat.shares_weights:
            grown._budget = replace(self._budget, earlier=earlier)
        room = replace(self.device, activations=least) if self.device.is_measured else self.device
        for rank in self._ranks.neighbours:
            grown.plan(room, rank)
        return grown

    def _make(self, device: DeviceBudget, rank: int | None = None) -> Plan:
        # At the step, a script may still hold some of the activations, such as the logits.
        largest = max(spec.workspace_nbytes for spec in self._specs)
        own = max(device.activations + device.taken - self.device.taken, 0)  # Not another model's.
        workspace = max(largest - own // 2, 0)
        room = None if device.nbytes is None else max(device.nbytes - workspace, 0)
        budget = replace(self._budget, offloaded=device.offloaded, offload_held=device.offload_held)
        try:
            plan = make_plan(self._specs, replace(budget, device=room), self._ranks.seat(rank))
        except DoesNotFit as short:
            short.needed += workspace * (short.tier is Tier.DEVICE)
            raise
        return replace(plan, workspace_nbytes=workspace)

    def plan(self, device: DeviceBudget, rank: int | None = None) -> Plan:
        try:
            return self._make(device, rank)
        except DoesNotFit as short:
            if short.tier is Tier.DEVICE:
                raise BudgetError(device.refusal(short.needed)) from None
            can_swap = self._budget.can_swap
            what = "Even with swap, the engine" if can_swap else "This model"
            if device.is_measured and device.activations:
                what += f", with {format_size(device.activations)} of the GPU for activations,"
            refusal = self._host.refusal(short.needed, what, swap_would_help=not can_swap)
            raise BudgetError(refusal) from None

    def roomiest(self, wanted: DeviceBudget, least: int = 0) -> tuple[Plan, DeviceBudget]:
        """With as much of the `wanted` room for activations as the other tiers allow."""
        try:
            return self._make(wanted), wanted
        except DoesNotFit:
            fits = replace(wanted, activations=min(least, wanted.activations))
        plan, too_much = self.plan(fits), wanted.activations
        for _ in range(_SEARCH_STEPS):
            middle = replace(wanted, activations=(fits.activations + too_much) // 2)
            try:
                plan, fits = self._make(middle), middle
            except DoesNotFit:
                too_much = middle.activations
        return plan, fits

    def offloading(
        self, wanted: policy.Need, least: int = 0, held: int = 0
    ) -> tuple[Plan, DeviceBudget]:
        """The GPU makes what room it can, and activations wait elsewhere for the rest. `held` is
        the RAM that some are in now. What others hold on the GPU is a part of `wanted`."""
        device, total = self.device, self.device.total or 0
        nbytes = policy.room_to_make(wanted, total)
        if not device.is_measured:
            nbytes = least = device.activations + device.taken
        room = replace(device, activations=nbytes, taken=0, offload_held=held)
        plan, room = self.roomiest(room, least)
        if offloaded := policy.to_offload(wanted, room.activations, total, plan):
            room = replace(room, offloaded=offloaded)
            plan = self.plan(room)
        return plan, room

    def plan_for_group(self, wanted: policy.Need) -> Plan | None:
        """None unless all of it has a place, with much to spare on the GPU."""
        total = self.device.total or 0
        if self.device.is_measured and wanted.least > total * policy.GROUP_SHARE:
            return None
        plan, room = self.offloading(wanted)
        missing = policy.without_margin(wanted.whole - room.activations)
        return plan if missing <= sum(plan.offload) else None

    def remedy(self) -> str:
        """For a GPU that the engine could not vacate."""
        if not self.device.is_measured:
            return "raise activation_memory"
        if self._budget.peer_nbytes:
            return "set activation_memory, since weights that the GPUs share cannot move out"
        return "raise gpu_memory" if self._budget.can_swap else "raise host_memory or set swap_dir"

    def announce(
        self,
        device: DeviceBudget,
        allocator: Allocator,
        on_gpu: bool,
        *,
        measured: bool = False,
        more: str = "",
    ) -> None:
        """For the whole machine, on its first rank, which takes the others to be like itself."""
        if self._ranks.local_rank:
            return
        try:
            plans = [self._make(device, rank) for rank in self._ranks.neighbours]
        except DoesNotFit:
            return
        name, count = "GPU" if on_gpu else "device", len(plans)
        labels = {Tier.DEVICE: f"{count} {name}s" if count > 1 else name, Tier.HOST: "RAM"}
        note = device.describe() + (", as measured" if measured else "")
        if device.is_measured and not measured:
            note = f"of {format_size(device.total or 0)}, until the first step measures activations"
        notes = {
            Tier.DEVICE: ("each " if count > 1 and device.total else "") + note,
            Tier.HOST: f"of {format_size(self._host.nbytes)} ({self._host.source})",
        }
        if any(plan.total_nbytes(Tier.SWAP) for plan in plans):
            labels[Tier.SWAP] = "swap"
            backend = f" ({allocator.swap_backend})" if allocator.swap_backend else ""
            notes[Tier.SWAP] = f"in {', '.join(map(str, allocator.swap_dirs))}{backend}"
        print(
            summarise(plans, labels, notes) + (more and f"\n  {more}"), file=sys.stderr, flush=True
        )
