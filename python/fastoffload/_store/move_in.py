"""Moving a model into the homes of its first plan. On several ranks, rank 0's model is the one."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastoffload import _native
from fastoffload._planning.layout import MOMENTS, Array, Plan, Tier
from fastoffload._ranks.world import Ranks
from fastoffload._sizes import MIB
from fastoffload._store import masters, swap_mapping
from fastoffload._store.allocate import Allocator, Wanted
from fastoffload._store.record import Record
from fastoffload._store.shared_memory import SharedMemory
from fastoffload._system.pages import MappedFiles, Trimmer, drop_file_pages, return_freed_memory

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

    def __init__(
        self, records: Sequence[Record], plan: Plan, allocator: Allocator, ranks: Ranks
    ) -> None:
        self._records = records
        self._plan = plan
        self._allocator = allocator
        self._ranks = ranks
        # Each weight frees its source, those that hold memory before those that map a file, so the
        # model is never held twice.
        files = MappedFiles()
        order = sorted(records, key=lambda record: (record.param.is_cpu, files.back(record.param)))
        self._order = [records[i] for i in ranks.gather([record.index for record in order])[0]]
        self._shared = SharedMemory(allocator, plan, self._order, ranks) if ranks.size > 1 else None
        private = [array for array in Array if array is not Array.WEIGHT or not self._shared]
        with ranks.together():
            self._reserved = allocator.reserve_swap(self._wanted(records, *private), plan)

    @property
    def commons(self) -> _native.Pool | None:
        return self._shared.commons if self._shared else None

    def _wanted(self, records: Sequence[Record], *arrays: Array) -> list[Wanted]:
        return [(e, a) for e in records for a in arrays if a in self._plan.tiers[e.index]]

    def run(self, old_lows: dict[nn.Parameter, Tensor]) -> None:
        """`old_lows`, which is emptied, has this rank's low halves from an earlier engine."""
        ranks, plan = self._ranks, self._plan
        if ranks.rank:
            for record in self._records:
                record.param.data = torch.zeros((), dtype=record.dtype).expand(record.shape)
            return_freed_memory()
        self._fill_weights(old_lows)
        old_lows.clear()
        for swap in {place.swap for record in self._records for place in record.places.values()}:
            if swap is not None:
                _native.sync_swap_view(swap)
        ranks.barrier()
        with ranks.together():
            if self._shared:
                self._shared.pin()
            wanted = self._wanted(self._records, Array.GRAD, *MOMENTS)
            for (record, array), place in zip(
                wanted, self._allocator.supply(wanted, plan, self._reserved), strict=True
            ):
                record.places[array] = place

    def _fill_weights(self, old_lows: dict[nn.Parameter, Tensor]) -> None:
        plan, order = self._plan, self._order
        held = self._ranks.gather([e.index for e in order if e.param in old_lows])
        holders = {index: rank for rank, indices in enumerate(held) for index in indices}
        cast = self._ranks.gather({e.index for e in order if e.param.dtype != e.dtype})[0]
        lows = self._allocator.supply(self._wanted(order, Array.LOW), plan, self._reserved)
        weights = (
            self._shared.supply()
            if self._shared
            else self._allocator.supply(self._wanted(order, Array.WEIGHT), plan, self._reserved)
        )
        swaps = any(Tier.SWAP in tiers.values() for tiers in plan.tiers)
        trimmer = Trimmer(self._allocator.swap_dirs) if swaps else None
        for record, place in zip(order, weights, strict=True):
            record.places[Array.WEIGHT] = place
            if Array.LOW in plan.tiers[record.index]:
                record.places[Array.LOW] = next(lows)
            old_low = self._to_first(record, old_lows.pop(record.param, None), holders)
            # Otherwise it is zeros, as a new home is.
            has_low = plan.tensors[record.index].nbytes(Array.LOW) > 0 and (
                record.index in cast or record.index in holders
            )
            self._fill(record, old_low, has_low=has_low)
            if self._ranks.local_rank == 0:
                swap_mapping.seal(record, record.places[Array.WEIGHT])
            if has_low and Array.LOW in record.places:
                swap_mapping.seal(record, record.places[Array.LOW])
            record.param.data = record.weight
            if record.weight.nbytes >= _WORTH_RETURNING_NBYTES:
                return_freed_memory()
        del trimmer

    def _to_first(
        self, record: Record, low: Tensor | None, holders: dict[int, int]
    ) -> Tensor | None:
        """Bring an old low half to rank 0."""
        holder = holders.get(record.index, 0)
        if holder and low is not None:
            self._ranks.send(low, 0)
        elif holder and self._ranks.rank == 0:
            low = torch.empty(record.shape, dtype=torch.int16, device="cpu")
            self._ranks.receive(low, holder)
        return low

    def _fill(self, record: Record, old_low: Tensor | None, *, has_low: bool) -> None:
        ranks = self._ranks
        low = record.low if has_low else None
        if ranks.rank:
            if ranks.local_rank == 0:
                ranks.receive(record.weight, 0)
            if low is not None:
                ranks.receive(low, 0)
            return
        if has_low and record.owner:
            low = torch.zeros(record.shape, dtype=torch.int16, device="cpu")
        _copy_in(record.param.data, old_low, record.weight, low)
        for machine in ranks.machines[1:]:
            ranks.send(record.weight, machine[0])
        if low is not None and record.owner:
            ranks.send(low, record.owner)
