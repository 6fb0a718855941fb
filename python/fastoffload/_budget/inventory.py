"""A model's parameters, as the engine and the planner list them."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import nn

from fastoffload import _native
from fastoffload._compute import partition
from fastoffload._planning.layout import TensorSpec, padded_nbytes
from fastoffload._planning.owners import assign_owners
from fastoffload._planning.planner import EXCHANGE_BLOCKS, PREFETCH_BLOCKS
from fastoffload._sizes import GIB
from fastoffload._store.masters import DTYPE_CODES
from fastoffload._store.record import Record


def list_records(
    model: nn.Module,
    dtypes: Mapping[nn.Parameter, torch.dtype],
    optimized: Collection[torch.Tensor] | None,
    device_nbytes: int | None,
    rank_count: int,
) -> list[Record]:
    """In blocks small enough that the slots, the outbox and the exchange fit on the device."""
    shares = PREFETCH_BLOCKS + 1 + EXCHANGE_BLOCKS * (rank_count > 1)
    limit = GIB if device_nbytes is None else min(device_nbytes // shares, GIB)
    blocks = partition.find_blocks(
        model, lambda p: padded_nbytes(p.numel(), dtypes[p].itemsize), limit
    )
    unsplit = partition.find_blocks(model, lambda _: 0, 0)
    layers = {param: layer for layer, params in enumerate(unsplit) for param in params}
    names = {param: name for name, param in model.named_parameters()}
    records: list[Record] = []
    for block, params in enumerate(blocks):
        for param in params:
            form = dtypes[param], param.shape
            record = Record(len(records), names[param], param, *form, block, layers[param])
            record.has_grad = optimized is not None and param.requires_grad
            record.is_trained = record.has_grad and param in (optimized or ())
            records.append(record)
    return records


def list_specs(
    records: Sequence[Record], moments: str, rank_count: int, *, update_in_backward: bool = False
) -> list[TensorSpec]:
    in_8_bits = moments == "8bit"
    specs = []
    for e in records:
        keeps_grad = e.has_grad and not (update_in_backward and e.is_trained)
        form = e.shape.numel(), e.dtype.itemsize, e.block
        specs.append(TensorSpec(*form, keeps_grad, e.is_trained, in_8_bits))
    return assign_owners(specs, rank_count)


def staging_buffer_nbytes(records: Sequence[Record]) -> int:
    # The core counts a dtype that it does not know in bytes.
    counts = (
        e.shape.numel() * (1 if e.dtype in DTYPE_CODES else e.dtype.itemsize) for e in records
    )
    return _native.staging_nbytes(max(counts))


def describe(record: Record, moments: str) -> str:
    role = f"trained with {moments} moments" if record.is_trained else "not trained"
    tracked = " with a gradient" if record.has_grad and not record.is_trained else ""
    return f"{record.name} ({record.dtype} {list(record.shape)}, {role}{tracked})"
