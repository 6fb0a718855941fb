"""The optimizer's state: torch.optim.AdamW's, plus the low halves and the loss scale.

This is the layout of `state_dict()`, and of checkpoints of format 1, which must stay readable.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from fastoffload._engine.engine import Engine
from fastoffload._optim.loss_scale import LossScale
from fastoffload._optim.rules import check_group, step_tensor
from fastoffload._params.guard import link_of
from fastoffload._params.parameter import alias
from fastoffload._planning.layout import Array, scale_count
from fastoffload._store import masters, moments
from fastoffload._store.record import Record
from fastoffload.errors import ConfigError

_HEADER = "fastoffload"
_VERSION = 1
_REMEDY = "Load the state of an Adam or AdamW for this model, with the same parameter groups."


def _low_keys(record: Record) -> dict[str, Array]:
    return {} if record.low is None else {masters.LOW_KEYS[record.dtype]: Array.LOW}


class StateViews:
    """`optimizer.state` is an ordinary dict whose tensors are views of the homes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._views: dict[tuple[Record, str], torch.Tensor] = {}
        engine.on_release.append(self._views.clear)

    def as_is(self, record: Record, step: int) -> dict[str, Any]:
        """A state that says what the homes say."""
        own = moments.PACKED_KEYS if Array.SCALES in record.places else moments.FP32_KEYS
        state: dict[str, Any] = {key: self._views.get((record, key)) for key in own}
        state["step"] = step
        self.adopt(record, state)
        return state

    def adopt(self, record: Record, state: dict[str, Any]) -> None:
        """Make the homes say what `state` says, which a load or the user may have changed."""
        own, other, convert = moments.FP32_KEYS, moments.PACKED_KEYS, moments.unpack
        if Array.SCALES in record.places:
            own, other, convert = other, own, moments.pack
        for key, array in (own | _low_keys(record)).items():
            view = self._views.get((record, key))
            given = state.get(key)
            if view is None:  # A new home holds zeros, or the low half that came with the weight.
                view = self._views[record, key] = alias(self._engine, record, array)
            elif given is None and array is not Array.LOW:
                view.zero_()
            if given is not None and given is not view:
                view.copy_(given)
            state[key] = view
        if other.keys() <= state.keys():
            convert({key: state.pop(key) for key in other}, state)
        if not isinstance(state.get("step"), torch.Tensor):
            state["step"] = step_tensor(state.get("step", 0))


def header(loss_scale: LossScale | None) -> dict[str, Any]:
    saved = asdict(loss_scale) if loss_scale else None
    if saved and not saved["forgiven"]:
        del saved["forgiven"]
    return {_HEADER: {"version": _VERSION, "loss_scale": saved}}


def saved_loss_scale(state_dict: Mapping[str, Any]) -> LossScale | None:
    saved = state_dict.get(_HEADER, {}).get("loss_scale")
    return LossScale(**saved) if saved else None


def check_version(state_dict: Mapping[str, Any]) -> None:
    version = state_dict.get(_HEADER, {}).get("version", _VERSION)
    if version > _VERSION:
        raise ConfigError(
            f"The optimizer state has format version {version}, and this fastoffload reads up to "
            f"{_VERSION}. Upgrade fastoffload."
        )


def match(
    groups: Sequence[Mapping[str, Any]], state_dict: Mapping[str, Any]
) -> dict[Record, dict[str, Any]]:
    """The saved state of each trained parameter that has some. Raises rather than give a part."""
    check_version(state_dict)
    saved_groups = state_dict["param_groups"]
    sizes, saved_sizes = ([len(g["params"]) for g in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ConfigError(f"The saved groups have {saved_sizes} parameters, not {sizes}. {_REMEDY}")
    matched = {}
    for group, saved_group in zip(groups, saved_groups, strict=True):
        check_group(saved_group)
        for param, saved_id in zip(group["params"], saved_group["params"], strict=True):
            link, saved = link_of(param), state_dict["state"].get(saved_id)
            if link and link.record.has_state and saved:
                matched[link.record] = _checked(link.record, saved)
    return matched


def _checked(record: Record, saved: Mapping[str, Any]) -> dict[str, Any]:
    keys = moments.PACKED_KEYS if moments.PACKED_KEYS.keys() & saved.keys() else moments.FP32_KEYS
    if not saved.keys() >= {"step", *keys}:
        raise ConfigError(f"The saved state of {record.name} has {list(saved)}. {_REMEDY}")
    arrays = {key: array for key, array in (keys | _low_keys(record)).items() if key in saved}
    for key, array in arrays.items():
        shape = [scale_count(record.shape.numel())] if array is Array.SCALES else list(record.shape)
        if list(saved[key].shape) != shape:
            raise ConfigError(
                f"The saved {key} of {record.name} has shape {list(saved[key].shape)}, not "
                f"{shape}. {_REMEDY}"
            )
    return {"step": int(saved["step"])} | {key: saved[key] for key in arrays}
