"""Moving arrays to the homes of a later plan, or out of shared memory."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from fastoffload import _native
from fastoffload._engine import masters
from fastoffload._engine.entry import Entry, Home
from fastoffload._engine.homes import Homes, Wanted, sizes_in
from fastoffload._engine.paging import Trimmer, drop_file_pages, punch_hole
from fastoffload._engine.pipeline import Pipeline
from fastoffload._engine.uninterrupted import uninterrupted
from fastoffload._planning.layout import Array, Plan, Tier
from fastoffload._sizes import format_size
from fastoffload.errors import BudgetError


def _rebind(entry: Entry, array: Array, home: Home) -> None:
    """The parameter, and the views that user code holds, follow the array."""
    storage = home.tensor.untyped_storage()
    views = [*entry.aliases[array].values(), *([entry.param] if array is Array.WEIGHT else [])]
    with DisableTorchFunctionSubclass():
        # A view's base would keep the old memory alive.
        for view in (*views, *(view._base for view in views if view._base is not None)):
            moved = torch.empty(0, dtype=view.dtype, device=storage.device)
            moved.set_(storage, view.storage_offset(), view.shape, view.stride())
            Tensor.data.__set__(view, moved)  # type: ignore[attr-defined]


def _switch(entry: Entry, array: Array, home: Home, pipeline: Pipeline, *, is_filled: bool) -> None:
    old = entry.homes[array]
    with uninterrupted():
        entry.homes[array] = home
        _rebind(entry, array, home)
        if is_filled:
            pipeline.note_filled(entry, array)
    pipeline.rehome([entry])  # It keeps the old home alive until then.
    if old.tier is Tier.SWAP:  # Memory goes with its last reference, but a file has other arrays.
        punch_hole(old.tensor)


def _in_order(moves: Sequence[Wanted], plan: Plan) -> list[list[Wanted]]:
    """Each tier is left before it is filled, so that none goes over its budget on the way."""
    into = {t: [(e, a) for e, a in moves if plan.tiers[e.index][a] is t] for t in Tier}
    leaving = sum(e.homes[a].tensor.nbytes for e, a in moves if e.homes[a].tier is Tier.DEVICE)
    if sum(sizes_in(Tier.DEVICE, moves, plan)) > leaving:
        return [into[Tier.SWAP], into[Tier.DEVICE], into[Tier.HOST]]
    return [into[Tier.SWAP], into[Tier.HOST], into[Tier.DEVICE]]


def relocate(
    entries: Sequence[Entry],
    plan: Plan,
    homes: Homes,
    pipeline: Pipeline,
    has_gradient: Callable[[Entry], bool],
) -> None:
    """The pipeline must be idle. If this raises, every array still has its values in some home."""
    planned = [(entry, array) for entry in entries for array in plan.tiers[entry.index]]
    new = [(entry, array) for entry, array in planned if array not in entry.homes]
    moves = [
        (entry, array)
        for entry, array in planned
        if array in entry.homes and entry.homes[array].tier is not plan.tiers[entry.index][array]
    ]
    pipeline.leave_views()
    reserved = homes.reserve_swap(moves, plan)
    trimmer = Trimmer(homes.swap_dirs) if homes.swap_dirs else None
    try:
        for wanted in _in_order(moves, plan):
            for (entry, array), home in zip(
                wanted, homes.supply(wanted, plan, reserved), strict=True
            ):
                matters = array is not Array.GRAD or has_gradient(entry) or entry.aliases[array]
                if matters:
                    _copy(pipeline.claim(entry, array, only_to_read=True), home.tensor)
                _switch(entry, array, home, pipeline, is_filled=bool(matters))
        # All or none, since a tensor cannot have half of its moments.
        fresh = list(homes.supply(new, plan, homes.reserve_swap(new, plan)))
        for (entry, array), home in zip(new, fresh, strict=True):
            entry.homes[array] = home
    finally:
        del trimmer
        pipeline.rehome(entries)


def _copy(source: Tensor, target: Tensor) -> None:
    for old, new in masters.pieces(source, target):
        new.copy_(old)


def private_copies(
    entries: Sequence[Entry], plan: Plan, homes: Homes
) -> Iterator[tuple[Entry, Tensor]]:
    """Of shared weights, in swap if there is any. Room is found now, and each is made on demand."""
    weights = [entry.weight for entry in entries]
    sizes = [plan.tensors[entry.index].nbytes(Array.WEIGHT) for entry in entries]
    if homes.swap_dirs:
        extents = zip(entries, homes.in_swap(sum(sizes), None).cut(sizes), strict=True)
        targets = (extent.as_home(entry, Array.WEIGHT, plan).tensor for entry, extent in extents)
    else:
        freed = plan.homed_nbytes(Tier.HOST, *(a for a in Array if a is not Array.WEIGHT))
        room = _native.read_limits()[1] // plan.seat.local_size + freed
        if sum(sizes) > room:
            raise BudgetError(
                f"Releasing the model gives this rank its own {format_size(sum(sizes))} of "
                f"weights, and its share of the free RAM is {format_size(room)}. Set swap_dir, or "
                "save the model and load it in a new process."
            )
        targets = (torch.empty_like(weight) for weight in weights)

    def copies() -> Iterator[tuple[Entry, Tensor]]:
        for entry, weight, target in zip(entries, weights, targets, strict=True):
            for old, new in masters.pieces(weight, target):
                new.copy_(old)
                drop_file_pages(old)
                drop_file_pages(new)
            yield entry, target

    return copies()
