"""Moving arrays to where a later plan has them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import filterfalse

from fastoffload._planning.arrays import GRADIENT, RULE_STATE, Array
from fastoffload._planning.layout import Plan, Tier
from fastoffload._store import masters
from fastoffload._store.allocate import Allocator, Wanted
from fastoffload._store.pipeline import Pipeline
from fastoffload._store.record import Place, Record
from fastoffload._system.pages import Trimmer, punch_hole
from fastoffload._system.signals import uninterrupted


def _switch(
    record: Record, array: Array, place: Place, pipeline: Pipeline, *, is_filled: bool
) -> None:
    old = record.places[array]
    with uninterrupted():
        record.places[array] = place
        if array is Array.WEIGHT:
            record.param.data = place.tensor
        if is_filled:
            pipeline.note_filled(record, array)
    pipeline.relocate([record])  # It keeps the old memory alive until then.
    if old.tier is Tier.SWAP:  # Memory goes with its last reference, but a file has other arrays.
        punch_hole(old.tensor)


def _in_order(moves: Sequence[Wanted], plan: Plan) -> Iterator[Wanted]:
    """Arrays enter the GPU as others leave it, so that no tier goes over its budget on the way."""

    def gain(move: Wanted) -> int:
        record, array = move
        tiers = record.places[array].tier, plan.tiers[record.index][array]
        return record.spec.nbytes(array) * ((tiers[1] is Tier.DEVICE) - (tiers[0] is Tier.DEVICE))

    into = {t: deque((r, a) for r, a in moves if plan.tiers[r.index][a] is t) for t in Tier}
    entering, room = into[Tier.DEVICE], max(sum(map(gain, moves)), 0)
    room -= sum(map(gain, into[Tier.SWAP]))
    yield from into[Tier.SWAP]
    for leaving in filter(gain, into[Tier.HOST]):
        while entering and gain(entering[0]) <= room:
            room -= gain(entering[0])
            yield entering.popleft()
        room -= gain(leaving)
        yield leaving
    yield from entering
    yield from filterfalse(gain, into[Tier.HOST])


def relocate(
    records: Sequence[Record],
    plan: Plan,
    allocator: Allocator,
    pipeline: Pipeline,
    has_gradient: Callable[[Record], bool],
) -> None:
    """The pipeline must be idle. If this raises, every array still has its values somewhere."""
    planned = [(record, array) for record in records for array in plan.tiers[record.index]]
    kept = {
        (record, array)
        for record, array in planned
        if array in record.places
        and record.spec.arrays[array] == plan.tensors[record.index].arrays[array]
    }
    new = [each for each in planned if each not in kept]
    moves = [(r, a) for r, a in planned if (r, a) in kept]
    moves = [(r, a) for r, a in moves if r.places[a].tier is not plan.tiers[r.index][a]]
    moves = list(_in_order(moves, plan))
    pipeline.leave_mappings()
    reserved = allocator.reserve_swap(moves, plan)
    trimmer = Trimmer(allocator.swap_dirs) if allocator.swap_dirs else None
    try:
        places = allocator.supply(moves, plan, reserved)
        for (record, array), place in zip(moves, places, strict=True):
            matters = array not in GRADIENT or has_gradient(record)
            if matters:
                for old, moved in masters.pieces(pipeline.claim(record, array), place.tensor):
                    moved.copy_(old)
            _switch(record, array, place, pipeline, is_filled=matters)
        # All or none, since a tensor cannot have half of its state.
        fresh = list(allocator.supply(new, plan, allocator.reserve_swap(new, plan)))
        with uninterrupted():
            for record, spec in zip(records, plan.tensors, strict=True):
                record.spec, record.updates_on_gpu = spec, record.index in plan.updated_on_gpu
                for array in record.places.keys() & (set(RULE_STATE) - spec.arrays.keys()):
                    del record.places[array]
            for (record, array), place in zip(new, fresh, strict=True):
                record.places[array] = place
        allocator.pin_for(records, plan)
    finally:
        del trimmer
        pipeline.relocate(records)
