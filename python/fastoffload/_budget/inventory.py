"""A model's parameters, as the engine and the planner list them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from fastoffload import _native
from fastoffload._compute import partition
from fastoffload._dtypes import DTYPE_CODES, PLAIN_SUM_LIMITS
from fastoffload._planning.arrays import holds_state_of
from fastoffload._planning.layout import TensorSpec, padded_nbytes
from fastoffload._planning.owners import assign_owners
from fastoffload._planning.planner import BUFFER_BLOCKS, EXCHANGE_BLOCKS
from fastoffload._sizes import GIB
from fastoffload._store.record import Record

Rules = Mapping[int, str]  # The rule for each of the optimizer's parameters, by its id.
_LEAST_BUFFER_SHARE = 8


@dataclass(slots=True)
class Training:
    """What decides which arrays a parameter needs beside its weight."""

    rules: Callable[[], Rules]
    update_in_backward: bool = False
    additions: int = 1  # The most gradients that a step is known to sum.
    master_weights: bool = True

    def spec_of(self, record: Record, rules: Rules) -> TensorSpec:
        """If it gets gradients. One that has been trained keeps its state."""
        rule = rules.get(id(record.param), record.spec.rule)
        rule = record.spec.rule if holds_state_of(record.spec.rule, rule) else rule
        has_grad = record.spec.has_grad or not (self.update_in_backward and rule)
        has_carry = self.additions > PLAIN_SUM_LIMITS[record.dtype]
        return replace(record.spec, has_grad=has_grad, rule=rule, has_carry=has_carry)


def list_records(
    model: nn.Module,
    dtypes: Mapping[nn.Parameter, torch.dtype],
    training: Training | None,
    device_nbytes: int | None,
    rank_count: int,
) -> list[Record]:
    """In blocks small enough that the buffers for weights and for gradients fit on the device."""
    shares = BUFFER_BLOCKS - EXCHANGE_BLOCKS * (rank_count == 1)
    rules = training.rules() if training else {}
    if device_nbytes is not None:  # A library's update takes its part, or that of the activations.
        specs = [TensorSpec(p.numel(), 4, 0, rule=rules.get(id(p)), shape=p.shape) for p in dtypes]
        workspace = max(spec.workspace_nbytes for spec in specs)
        device_nbytes = max(device_nbytes - workspace, device_nbytes // _LEAST_BUFFER_SHARE)
    limit = GIB if device_nbytes is None else min(device_nbytes // shares, GIB)
    blocks = partition.find_blocks(
        model, lambda p: padded_nbytes(p.numel(), dtypes[p].itemsize), limit
    )
    unsplit = partition.find_blocks(model, lambda _: 0, 0)
    layers = {param: layer for layer, params in enumerate(unsplit) for param in params}
    names = {param: name for name, param in model.named_parameters()}
    master_weights = training is None or training.master_weights
    records: list[Record] = []
    for block, params in enumerate(blocks):
        for param in params:
            dtype = dtypes[param]
            # For inference alone, the dtype is a cast that the user asked for.
            is_narrowed = training is not None and dtype.itemsize == 2 < param.dtype.itemsize
            is_trained = param.requires_grad and id(param) in rules
            spec = TensorSpec(
                param.numel(),
                dtype.itemsize,
                block,
                keeps_master=is_narrowed and (master_weights or not is_trained),
                master_weights=master_weights,
                shape=tuple(param.shape),
            )
            form = dtype, torch.float32 if is_narrowed else dtype, param.shape
            record = Record(len(records), names[param], param, *form, layers[param], spec)
            record.is_narrowed = is_narrowed
            if training and param.requires_grad:
                record.spec = training.spec_of(record, rules)
            records.append(record)
    specs = assign_owners([record.spec for record in records], rank_count)
    for record, spec in zip(records, specs, strict=True):
        record.spec = spec
    return records


def staging_buffer_nbytes(records: Sequence[Record]) -> int:
    # The core counts a dtype that it does not know in bytes.
    return _native.staging_nbytes(
        max(r.spec.count if r.dtype in DTYPE_CODES else r.nbytes for r in records)
    )


def describe(record: Record) -> str:
    """All that the ranks must agree on."""
    role = f"trained by {record.spec.rule}" if record.spec.rule else "not trained"
    tracked = " with a gradient" if record.spec.has_grad and not record.spec.rule else ""
    loaded = ", loaded in fp32" if record.is_narrowed else ""
    role += "" if record.spec.master_weights else " without a master weight"
    return f"{record.name} ({record.dtype} {list(record.shape)}{loaded}, {role}{tracked})"
