"""Moving arrays to the homes of a later plan, or out of shared memory."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from fastoffload import _native
from fastoffload._planning.layout import Array, Plan, Tier
from fastoffload._sizes import format_size
from fastoffload._store import masters
from fastoffload._store.allocate import Allocator, Wanted, sizes_in
from fastoffload._store.pipeline import Pipeline
from fastoffload._store.record import Place, Record
from fastoffload._system.pages import Trimmer, drop_file_pages, punch_hole
from fastoffload._system.signals import uninterrupted
from fastoffload.errors import BudgetError


def _rebind(record: Record, array: Array, place: Place) -> None:
    """The parameter, and the views that user code holds, follow the array."""
    storage = place.tensor.untyped_storage()
    views = [*record.aliases[array].values(), *([record.param] if array is Array.WEIGHT else [])]
    with DisableTorchFunctionSubclass():
        # A view's base would keep the old memory alive.
        for view in (*views, *(view._base for view in views if view._base is not None)):
            moved = torch.empty(0, dtype=view.dtype, device=storage.device)
            moved.set_(storage, view.storage_offset(), view.shape, view.stride())
            Tensor.data.__set__(view, moved)  # type: ignore[attr-defined]


def _switch(
    record: Record, array: Array, place: Place, pipeline: Pipeline, *, is_filled: bool
) -> None:
    old = record.places[array]
    with uninterrupted():
        record.places[array] = place
        _rebind(record, array, place)
        if is_filled:
            pipeline.note_filled(record, array)
    pipeline.rehome([record])  # It keeps the old home alive until then.
    if old.tier is Tier.SWAP:  # Memory goes with its last reference, but a file has other arrays.
        punch_hole(old.tensor)


def _in_order(moves: Sequence[Wanted], plan: Plan) -> list[list[Wanted]]:
    """Each tier is left before it is filled, so that none goes over its budget on the way."""
    into = {t: [(e, a) for e, a in moves if plan.tiers[e.index][a] is t] for t in Tier}
    leaving = sum(e.places[a].tensor.nbytes for e, a in moves if e.places[a].tier is Tier.DEVICE)
    if sum(sizes_in(Tier.DEVICE, moves, plan)) > leaving:
        return [into[Tier.SWAP], into[Tier.DEVICE], into[Tier.HOST]]
    return [into[Tier.SWAP], into[Tier.HOST], into[Tier.DEVICE]]


def relocate(
    records: Sequence[Record],
    plan: Plan,
    allocator: Allocator,
    pipeline: Pipeline,
    has_gradient: Callable[[Record], bool],
) -> None:
    """The pipeline must be idle. If this raises, every array still has its values in some home."""
    planned = [(record, array) for record in records for array in plan.tiers[record.index]]
    new = [(record, array) for record, array in planned if array not in record.places]
    moves = [
        (record, array)
        for record, array in planned
        if array in record.places
        and record.places[array].tier is not plan.tiers[record.index][array]
    ]
    pipeline.leave_views()
    reserved = allocator.reserve_swap(moves, plan)
    trimmer = Trimmer(allocator.swap_dirs) if allocator.swap_dirs else None
    try:
        for wanted in _in_order(moves, plan):
            for (record, array), place in zip(
                wanted, allocator.supply(wanted, plan, reserved), strict=True
            ):
                matters = array is not Array.GRAD or has_gradient(record) or record.aliases[array]
                if matters:
                    _copy(pipeline.claim(record, array, only_to_read=True), place.tensor)
                _switch(record, array, place, pipeline, is_filled=bool(matters))
        # All or none, since a tensor cannot have half of its moments.
        fresh = list(allocator.supply(new, plan, allocator.reserve_swap(new, plan)))
        for (record, array), place in zip(new, fresh, strict=True):
            record.places[array] = place
    finally:
        del trimmer
        pipeline.rehome(records)


def _copy(source: Tensor, target: Tensor) -> None:
    for old, new in masters.pieces(source, target):
        new.copy_(old)


def private_copies(
    records: Sequence[Record], plan: Plan, allocator: Allocator
) -> Iterator[tuple[Record, Tensor]]:
    """Of shared weights, in swap if there is any. Room is found now, and each is made on demand."""
    weights = [record.weight for record in records]
    sizes = [plan.tensors[record.index].nbytes(Array.WEIGHT) for record in records]
    if allocator.swap_dirs:
        extents = zip(records, allocator.in_swap(sum(sizes), None).cut(sizes), strict=True)
        targets = (extent.as_place(record, Array.WEIGHT, plan).tensor for record, extent in extents)
    else:
        freed = plan.stored_nbytes(Tier.HOST, *(a for a in Array if a is not Array.WEIGHT))
        room = _native.read_limits()[1] // plan.seat.local_size + freed
        if sum(sizes) > room:
            raise BudgetError(
                f"Releasing the model gives this rank its own {format_size(sum(sizes))} of "
                f"weights, and its share of the free RAM is {format_size(room)}. Set swap_dir, or "
                "save the model and load it in a new process."
            )
        targets = (torch.empty_like(weight) for weight in weights)

    def copies() -> Iterator[tuple[Record, Tensor]]:
        for record, weight, target in zip(records, weights, targets, strict=True):
            for old, new in masters.pieces(weight, target):
                new.copy_(old)
                drop_file_pages(old)
                drop_file_pages(new)
            yield record, target

    return copies()
