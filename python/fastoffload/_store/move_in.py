"""Moving a model into the places of its first plan. On several ranks, rank 0's model is the one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastoffload import _native
from fastoffload._planning.arrays import GRADIENT, RULE_STATE, Array
from fastoffload._planning.layout import Plan
from fastoffload._ranks.world import Ranks
from fastoffload._sizes import MIB
from fastoffload._store import masters, swap_mapping
from fastoffload._store.allocate import Allocator, Wanted
from fastoffload._store.masters import TinyValues
from fastoffload._store.pipeline import compute_stream
from fastoffload._store.record import Record
from fastoffload._store.shared.memory import SharedMemory
from fastoffload._system.pages import MappedFiles, Trimmer, drop_file_pages, return_freed_memory

_WORTH_RETURNING_NBYTES = MIB // 4


class Remainder(NamedTuple):
    """What an earlier engine held of a parameter beside its 16-bit weight."""

    low: Tensor
    tiny_values: TinyValues | None


def _copy_in(record: Record, remainder: Remainder | None, low: Tensor | None) -> None:
    source, weight = record.param.data, record.weight
    # A weight that stays as it is must not be rounded again: ties could go the other way.
    if remainder and (low is not None or source.dtype != weight.dtype):
        source = masters.join(source, remainder.low)
        if remainder.tiny_values:
            remainder.tiny_values.restore(0, source.view(-1))
    if low is None or source.dtype == weight.dtype:
        for piece, high in masters.pieces(source, weight):
            high.copy_(piece)
            drop_file_pages(piece)
        return
    tiny = []
    for index, (piece, high, rest) in enumerate(masters.pieces(source, weight, low)):
        masters.split(piece, high, rest)
        if record.spec.keeps_master and record.dtype == torch.float16:
            tiny.append(TinyValues.find(index * masters.PIECE_COUNT, piece, high, rest))
        drop_file_pages(piece)
    if any(len(each.positions) for each in tiny):
        record.tiny_values = TinyValues(*map(torch.cat, zip(*tiny, strict=True)))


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
        with torch._C.DisableTorchFunctionSubclass():  # An earlier engine may still have them.
            order = sorted(records, key=lambda each: (each.param.is_cpu, files.back(each.param)))
        self._order = [records[i] for i in ranks.gather([record.index for record in order])[0]]
        shared = [(r, array) for r in self._order for array in r.spec.value_arrays]
        self._shared = SharedMemory(allocator, plan, shared, ranks) if ranks.size > 1 else None
        with ranks.together():
            self._reserved = allocator.reserve_swap(self._private(records, *Array), plan)

    @property
    def commons(self) -> _native.Pool | None:
        return self._shared.commons if self._shared else None

    def _is_shared(self, record: Record, array: Array) -> bool:
        return self._shared is not None and array in record.spec.value_arrays

    def _private(self, records: Sequence[Record], *arrays: Array) -> list[Wanted]:
        planned = ((r, a) for r in records for a in arrays if a in self._plan.tiers[r.index])
        return [each for each in planned if not self._is_shared(*each)]

    def run(self, remainders: dict[nn.Parameter, Remainder]) -> None:
        """`remainders`, which is emptied, has those that this rank holds."""
        ranks, plan, records = self._ranks, self._plan, self._records
        if ranks.rank:
            for record in records:
                record.param.data = torch.zeros((), dtype=record.dtype).expand(record.shape)
            return_freed_memory()
        self._fill_weights(remainders)
        remainders.clear()
        if stream := compute_stream(self._allocator.torch_device):
            stream.synchronize()  # Rank 0 may have written on the others' GPUs.
        for swap in {place.swap for record in records for place in record.places.values()}:
            if swap is not None:
                _native.sync_swap_view(swap)
        tiny_values = ranks.gather([record.tiny_values for record in records])[0]
        for record, values in zip(records, tiny_values, strict=True):
            record.tiny_values = values
        with ranks.together():
            if self._shared:
                self._shared.pin()
            wanted = self._private(records, *GRADIENT, *RULE_STATE)
            for (record, array), place in zip(
                wanted, self._allocator.supply(wanted, plan, self._reserved), strict=True
            ):
                record.places[array] = place
            for index in plan.updated_on_gpu:
                records[index].updates_on_gpu = True
            self._allocator.pin_for(records, plan)

    def _fill_weights(self, remainders: dict[nn.Parameter, Remainder]) -> None:
        plan, order, ranks = self._plan, self._order, self._ranks
        held = ranks.gather([r.index for r in order if r.param in remainders])
        holders = {i: rank for rank in reversed(range(ranks.size)) for i in held[rank]}
        cast = ranks.gather({r.index for r in order if r.param.dtype != r.dtype})[0]
        shared = self._shared.supply() if self._shared else iter(())
        private = self._private(order, Array.WEIGHT, Array.LOW)
        own = self._allocator.supply(private, plan, self._reserved)
        trimmer = Trimmer(self._allocator.swap_dirs) if plan.uses_swap else None
        for record in order:
            arrays = [a for a in (Array.WEIGHT, Array.LOW) if a in plan.tiers[record.index]]
            for array in arrays:
                record.places[array] = next(shared if self._is_shared(record, array) else own)
            remainder = self._to_first(record, remainders.pop(record.param, None), holders)
            # Otherwise it is zeros, as a new place is.
            has_low = record.index in cast or record.index in holders
            self._fill(record, remainder, has_low=has_low and Array.LOW in record.spec.arrays)
            for array in arrays[: 1 + has_low]:
                if not (ranks.local_rank and self._is_shared(record, array)):
                    swap_mapping.seal(record.name, record.places[array])
            record.param.data = record.weight
            if record.nbytes >= _WORTH_RETURNING_NBYTES:
                return_freed_memory()
        del trimmer

    def _to_first(
        self, record: Record, remainder: Remainder | None, holders: dict[int, int]
    ) -> Remainder | None:
        """Bring an old low half to rank 0."""
        holder = holders.get(record.index, 0)
        if holder and holder == self._ranks.rank and remainder:
            self._ranks.send(remainder.low, 0)
        elif holder and self._ranks.rank == 0:
            remainder = Remainder(torch.empty(record.shape, dtype=torch.int16, device="cpu"), None)
            self._ranks.receive(remainder.low, holder)
        return remainder

    def _fill(self, record: Record, remainder: Remainder | None, *, has_low: bool) -> None:
        ranks, low = self._ranks, record.low if has_low else None
        firsts = [machine[0] for machine in ranks.machines]
        holders = firsts if record.spec.keeps_master else [record.spec.owner]
        if ranks.rank == 0:
            if has_low and low is None:
                low = torch.zeros(record.shape, dtype=torch.int16, device="cpu")
            _copy_in(record, remainder, low)
        for tensor, targets in ((record.weight, firsts), (low, holders)):
            for target in targets:
                if tensor is not None and target and ranks.rank == 0:
                    ranks.send(tensor, target)
                elif tensor is not None and target and ranks.rank == target:
                    ranks.receive(tensor, 0)
