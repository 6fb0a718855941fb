"""The optimizer's state dict: torch.optim.AdamW's, plus the low halves and the loss scale.

docs/architecture.md describes the format. Every version must stay readable.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from fastoffload._engine import masters
from fastoffload._engine.engine import Engine
from fastoffload._engine.entry import Entry
from fastoffload._engine.guard import alias, link_of
from fastoffload._engine.hyperparameters import check_group, step_tensor
from fastoffload._engine.loss_scale import LossScale
from fastoffload._planning.layout import Array
from fastoffload.errors import ConfigError

_HEADER = "fastoffload"
_VERSION = 1
_REMEDY = "Load the state of an Adam or AdamW for this model, with the same parameter groups."


def _keys(entry: Entry) -> dict[str, Array]:
    low = {} if entry.low is None else {masters.LOW_KEYS[entry.dtype]: Array.LOW}
    return {"exp_avg": Array.EXP_AVG, "exp_avg_sq": Array.EXP_AVG_SQ, **low}


def describe(engine: Engine, entry: Entry) -> dict[str, torch.Tensor]:
    arrays = {key: alias(engine, entry, array) for key, array in _keys(entry).items()}
    return {"step": step_tensor(entry.step), **arrays}


def header(loss_scale: LossScale | None) -> dict[str, Any]:
    return {_HEADER: {"version": _VERSION, "loss_scale": loss_scale and asdict(loss_scale)}}


def _match(
    groups: Sequence[Mapping[str, Any]], state_dict: Mapping[str, Any]
) -> dict[Entry, Mapping[str, Any]]:
    """What was saved for each trained parameter. Raises rather than load a part."""
    version = state_dict.get(_HEADER, {}).get("version", _VERSION)
    if version > _VERSION:
        raise ConfigError(
            f"The optimizer state has format version {version}, and this fastoffload reads up to "
            f"{_VERSION}. Upgrade fastoffload."
        )
    saved_groups = state_dict["param_groups"]
    sizes, saved_sizes = ([len(g["params"]) for g in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ConfigError(f"The saved groups have {saved_sizes} parameters, not {sizes}. {_REMEDY}")
    matched = {}
    for group, saved_group in zip(groups, saved_groups, strict=True):
        check_group(saved_group)
        for param, saved_id in zip(group["params"], saved_group["params"], strict=True):
            link = link_of(param)
            if link and link.entry.has_state:
                matched[link.entry] = state_dict["state"].get(saved_id, {})
    for entry, saved in matched.items():
        if saved and not saved.keys() >= {"step", "exp_avg", "exp_avg_sq"}:
            raise ConfigError(f"The saved state of {entry.name} has {list(saved)}. {_REMEDY}")
        for key in _keys(entry).keys() & saved.keys():
            if saved[key].shape != entry.shape:
                raise ConfigError(
                    f"The saved {key} of {entry.name} has shape {list(saved[key].shape)}, not "
                    f"{list(entry.shape)}. {_REMEDY}"
                )
    return matched


def load(
    engine: Engine,
    groups: Sequence[dict[str, Any]],
    loss_scale: LossScale | None,
    state_dict: Mapping[str, Any],
) -> None:
    for entry, saved in _match(groups, state_dict).items():
        for key, array in _keys(entry).items():
            if key in saved:
                alias(engine, entry, array).copy_(saved[key])
            elif entry.step and array is not Array.LOW:  # The low half came with the weight.
                alias(engine, entry, array).zero_()
        entry.step = int(saved.get("step", 0))
    for group, saved_group in zip(groups, state_dict["param_groups"], strict=True):
        group.update({key: value for key, value in saved_group.items() if key != "params"})
    saved_scale = state_dict.get(_HEADER, {}).get("loss_scale")
    if loss_scale and saved_scale:
        loss_scale.value, loss_scale.clean_steps = saved_scale["value"], saved_scale["clean_steps"]
