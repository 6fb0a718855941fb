"""A `device_map` under enable(): it would put the whole model on a GPU before there is a plan."""

import functools
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fastoffload._engine.prepare import engines_of
from fastoffload._frontends import hooks

_QUANTIZING = ("quantization_config", "load_in_4bit", "load_in_8bit")


def _follow_inputs(model: nn.Module, *inputs: Any) -> None:
    """At the first call of a model that nobody prepared, such as a judge beside the trained one."""
    hooks = model._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if hook is _follow_inputs]:
        del hooks[key]
    if any(engines_of(model)):
        return
    if devices := [t.device for t in tree_leaves(inputs) if torch.is_tensor(t) and t.is_cuda]:
        model.to(devices[0])
    elif torch.cuda.is_available() and next(model.parameters()).is_cpu:
        warnings.warn(
            f"fastoffload: {type(model).__name__} runs on the CPU, since its device_map was left "
            "to the engine and nothing has prepared it. Call fastoffload.prepare(model, None).",
            stacklevel=2,
        )


def left_to_the_engine() -> AbstractContextManager[object]:
    def wrap(bound: Any) -> Any:
        @functools.wraps(bound.__func__)
        def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
            asked = kwargs.get("device_map")
            places = set(map(str, asked.values() if isinstance(asked, Mapping) else [asked]))
            is_one = len(places) == 1 and places.isdisjoint(("None", "meta", "disk"))
            if not is_one or any(map(kwargs.get, _QUANTIZING)):
                return bound.__func__(cls, *args, **kwargs)
            loaded = bound.__func__(cls, *args, **kwargs | {"device_map": None})
            if places != {"cpu"}:
                model = loaded[0] if isinstance(loaded, tuple) else loaded
                model.register_forward_pre_hook(_follow_inputs, with_kwargs=True)
            return loaded

        return classmethod(from_pretrained)

    return hooks.patch("transformers:PreTrainedModel.from_pretrained", wrap)
