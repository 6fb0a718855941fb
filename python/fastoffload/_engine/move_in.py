"""Moving a model into the homes of its first plan. On several ranks, rank 0's model is the one."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastoffload import _native
from fastoffload._engine import masters, swap_views
from fastoffload._engine.entry import Entry
from fastoffload._engine.homes import Homes, Wanted
from fastoffload._engine.paging import MappedFiles, Trimmer, drop_file_pages, return_freed_memory
from fastoffload._engine.ranks import Ranks
from fastoffload._engine.shared_homes import SharedHomes
from fastoffload._planning.layout import MOMENTS, Array, Plan, Tier
from fastoffload._sizes import MIB

_WORTH_RETURNING_NBYTES = MIB // 4


def _copy_in(source: Tensor, old_low: Tensor | None, weight: Tensor, low: Tensor | None) -> None:
    # A weight that stays as it is must not be rounded again: ties could go the other way.
    if old_low is not None and (low is not None or source.dtype != weight.dtype):
        source = masters.join(source, old_low)
    if low is not None and source.dtype != weight.dtype:
        for piece, high, rest in masters.pieces(source, weight, low):
            masters.split(piece, high, rest)
            drop_file_pages(piece)
    else:
        for piece, high in masters.pieces(source, weight):
            high.copy_(piece)
            drop_file_pages(piece)


class MoveIn:
    """Making it reserves what can fail early, and changes nothing of the model."""

    def __init__(self, entries: Sequence[Entry], plan: Plan, homes: Homes, ranks: Ranks) -> None:
        self._entries = entries
        self._plan = plan
        self._homes = homes
        self._ranks = ranks
        # Each weight frees its source, those that hold memory before those that map a file, so the
        # model is never held twice.
        files = MappedFiles()
        order = sorted(entries, key=lambda entry: (entry.param.is_cpu, files.back(entry.param)))
        self._order = [entries[i] for i in ranks.gather([entry.index for entry in order])[0]]
        self._shared = SharedHomes(homes, plan, self._order, ranks) if ranks.size > 1 else None
        private = [array for array in Array if array is not Array.WEIGHT or not self._shared]
        with ranks.together():
            self._reserved = homes.reserve_swap(self._wanted(entries, *private), plan)

    @property
    def commons(self) -> _native.Pool | None:
        return self._shared.commons if self._shared else None

    def _wanted(self, entries: Sequence[Entry], *arrays: Array) -> list[Wanted]:
        return [(e, a) for e in entries for a in arrays if a in self._plan.tiers[e.index]]

    def run(self, old_lows: dict[nn.Parameter, Tensor]) -> None:
        """`old_lows`, which is emptied, has this rank's low halves from an earlier engine."""
        ranks, plan = self._ranks, self._plan
        if ranks.rank:
            for entry in self._entries:
                entry.param.data = torch.zeros((), dtype=entry.dtype).expand(entry.shape)
            return_freed_memory()
        self._fill_weights(old_lows)
        old_lows.clear()
        for swap in {home.swap for entry in self._entries for home in entry.homes.values()}:
            if swap is not None:
                _native.sync_swap_view(swap)
        ranks.barrier()
        with ranks.together():
            if self._shared:
                self._shared.pin()
            wanted = self._wanted(self._entries, Array.GRAD, *MOMENTS)
            for (entry, array), home in zip(
                wanted, self._homes.supply(wanted, plan, self._reserved), strict=True
            ):
                entry.homes[array] = home

    def _fill_weights(self, old_lows: dict[nn.Parameter, Tensor]) -> None:
        plan, order = self._plan, self._order
        held = self._ranks.gather([e.index for e in order if e.param in old_lows])
        holders = {index: rank for rank, indices in enumerate(held) for index in indices}
        cast = self._ranks.gather({e.index for e in order if e.param.dtype != e.dtype})[0]
        lows = self._homes.supply(self._wanted(order, Array.LOW), plan, self._reserved)
        weights = (
            self._shared.supply()
            if self._shared
            else self._homes.supply(self._wanted(order, Array.WEIGHT), plan, self._reserved)
        )
        swaps = any(Tier.SWAP in tiers.values() for tiers in plan.tiers)
        trimmer = Trimmer(self._homes.swap_dirs) if swaps else None
        for entry, home in zip(order, weights, strict=True):
            entry.homes[Array.WEIGHT] = home
            if Array.LOW in plan.tiers[entry.index]:
                entry.homes[Array.LOW] = next(lows)
            old_low = self._to_first(entry, old_lows.pop(entry.param, None), holders)
            # Otherwise it is zeros, as a new home is.
            has_low = plan.tensors[entry.index].nbytes(Array.LOW) > 0 and (
                entry.index in cast or entry.index in holders
            )
            self._fill(entry, old_low, has_low=has_low)
            if self._ranks.local_rank == 0:
                swap_views.seal(entry, entry.homes[Array.WEIGHT])
            if has_low and Array.LOW in entry.homes:
                swap_views.seal(entry, entry.homes[Array.LOW])
            entry.param.data = entry.weight
            if entry.weight.nbytes >= _WORTH_RETURNING_NBYTES:
                return_freed_memory()
        del trimmer

    def _to_first(self, entry: Entry, low: Tensor | None, holders: dict[int, int]) -> Tensor | None:
        """Bring an old low half to rank 0."""
        holder = holders.get(entry.index, 0)
        if holder and low is not None:
            self._ranks.send(low, 0)
        elif holder and self._ranks.rank == 0:
            low = torch.empty(entry.shape, dtype=torch.int16, device="cpu")
            self._ranks.receive(low, holder)
        return low

    def _fill(self, entry: Entry, old_low: Tensor | None, *, has_low: bool) -> None:
        ranks = self._ranks
        low = entry.low if has_low else None
        if ranks.rank:
            if ranks.local_rank == 0:
                ranks.receive(entry.weight, 0)
            if low is not None:
                ranks.receive(low, 0)
            return
        if has_low and entry.owner:
            low = torch.zeros(entry.shape, dtype=torch.int16, device="cpu")
        _copy_in(entry.param.data, old_low, entry.weight, low)
        for machine in ranks.machines[1:]:
            ranks.send(entry.weight, machine[0])
        if low is not None and entry.owner:
            ranks.send(low, entry.owner)
