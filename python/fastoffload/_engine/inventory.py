"""A model's parameters, as the engine and the planner list them."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import nn

from fastoffload import _native
from fastoffload._engine import survey
from fastoffload._engine.entry import Entry
from fastoffload._engine.masters import DTYPE_CODES
from fastoffload._planning.layout import TensorSpec, home_nbytes
from fastoffload._planning.owners import assign_owners
from fastoffload._planning.planner import EXCHANGE_BLOCKS, SLOT_BLOCKS
from fastoffload._sizes import GIB


def list_entries(
    model: nn.Module,
    dtypes: Mapping[nn.Parameter, torch.dtype],
    optimized: Collection[torch.Tensor] | None,
    device_nbytes: int | None,
    rank_count: int,
) -> list[Entry]:
    """In blocks small enough that the slots, the outbox and the exchange fit on the device."""
    shares = SLOT_BLOCKS + 1 + EXCHANGE_BLOCKS * (rank_count > 1)
    limit = GIB if device_nbytes is None else min(device_nbytes // shares, GIB)
    blocks = survey.find_blocks(model, lambda p: home_nbytes(p.numel(), dtypes[p].itemsize), limit)
    unsplit = survey.find_blocks(model, lambda _: 0, 0)
    layers = {param: layer for layer, params in enumerate(unsplit) for param in params}
    names = {param: name for name, param in model.named_parameters()}
    entries: list[Entry] = []
    for block, params in enumerate(blocks):
        for param in params:
            form = dtypes[param], param.shape
            entry = Entry(len(entries), names[param], param, *form, block, layers[param])
            entry.has_grad = optimized is not None and param.requires_grad
            entry.is_trained = entry.has_grad and param in (optimized or ())
            entries.append(entry)
    return entries


def list_specs(
    entries: Sequence[Entry], moments: str, rank_count: int, *, update_in_backward: bool = False
) -> list[TensorSpec]:
    in_8_bits = moments == "8bit"
    specs = []
    for e in entries:
        keeps_grad = e.has_grad and not (update_in_backward and e.is_trained)
        form = e.shape.numel(), e.dtype.itemsize, e.block
        specs.append(TensorSpec(*form, keeps_grad, e.is_trained, in_8_bits))
    return assign_owners(specs, rank_count)


def staging_buffer_nbytes(entries: Sequence[Entry]) -> int:
    # The core counts a dtype that it does not know in bytes.
    counts = (
        e.shape.numel() * (1 if e.dtype in DTYPE_CODES else e.dtype.itemsize) for e in entries
    )
    return _native.staging_nbytes(max(counts))


def describe(entry: Entry, moments: str) -> str:
    role = f"trained with {moments} moments" if entry.is_trained else "not trained"
    tracked = " with a gradient" if entry.has_grad and not entry.is_trained else ""
    return f"{entry.name} ({entry.dtype} {list(entry.shape)}, {role}{tracked})"
