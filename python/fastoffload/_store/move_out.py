"""Giving each parameter memory of its own again, in the dtype that its user sees."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._planning.layout import Tier, padded_nbytes
from fastoffload._sizes import format_size
from fastoffload._store import masters
from fastoffload._store.record import Record
from fastoffload._store.store import Store
from fastoffload._system.pages import drop_file_pages
from fastoffload.errors import BudgetError


def _targets(records: Sequence[Record], store: Store) -> Iterator[Tensor]:
    """Flat, and in swap if there is any. Room is found now, and each is made on demand."""
    sizes = [padded_nbytes(record.spec.count, record.user_dtype.itemsize) for record in records]
    if store.allocator.swap_dirs and records:
        extents = zip(records, store.allocator.in_swap(sum(sizes), None).cut(sizes), strict=True)
        return (extent.as_tensor(r.user_dtype, r.spec.count) for r, extent in extents)
    plan = store.plan
    freed = plan.stored_nbytes(Tier.HOST)
    if plan.seat.shares_weights:
        shared = ((r, array) for r in records for array in r.spec.value_arrays)
        values = (r.spec.nbytes(a) for r, a in shared if r.places[a].tier is Tier.HOST)
        freed -= 0 if plan.seat.local_rank else sum(values)
    if sum(sizes) > (room := _native.read_limits()[1] // plan.seat.local_size + freed):
        raise BudgetError(
            f"Releasing the model gives this process its own {format_size(sum(sizes))} of "
            f"weights, and its share of the free RAM is {format_size(room)}. Set swap_dir, or "
            "save the model and load it in a new process."
        )
    return (torch.empty(r.spec.count, dtype=r.user_dtype, device="cpu") for r in records)


def own_copies(store: Store) -> Iterator[tuple[Record, Tensor]]:
    """Of weights that are split or shared. It refuses at once, and copies after `store.close()`."""
    is_shared = store.ranks.size > 1
    records = [r for r in store.records if is_shared or r.user_dtype != r.dtype]
    targets = _targets(records, store)
    halves = {
        r: [r.weight] if r.low is None or r.user_dtype == r.dtype else [r.weight, r.low]
        for r in records
    }

    def copies() -> Iterator[tuple[Record, Tensor]]:
        for record, target in zip(records, targets, strict=True):
            for new, weight, *low in masters.pieces(target, *halves.pop(record)):
                new.copy_(masters.join(weight, low[0]) if low else weight)
                for piece in (new, weight, *low):
                    drop_file_pages(piece)
            if record.tiny_values and record.user_dtype != record.dtype:
                record.tiny_values.restore(0, target)
            yield record, target.view(record.shape)

    return copies()
