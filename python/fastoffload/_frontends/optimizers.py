"""From a script's optimizer to the engine's, for every front end."""

import warnings
import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._engine.prepare import prepare
from fastoffload._frontends.refusal import Facts, Refusal
from fastoffload._optim.cpu_adam import CPUAdam
from fastoffload._optim.loss_scale import Hysteresis
from fastoffload._optim.mixed import MixedOptimizer
from fastoffload.config import Config, _from_keywords, _or_default
from fastoffload.errors import UnsupportedError

# Other libraries' names for Adam, and the `moments` setting that each implies, if any.
_ADAMS = {
    "bitsandbytes": {
        **dict.fromkeys(["AdamW", "AdamW32bit", "PagedAdamW", "PagedAdamW32bit"], ""),
        **dict.fromkeys(["AdamW8bit", "PagedAdamW8bit"], "8bit"),
    },
    "torchao": {"_AdamW": "", "AdamW8bit": "8bit", "AdamW4bit": "4bit", "AdamWFp8": "8bit"},
    "deepspeed": {"DeepSpeedCPUAdam": "", "FusedAdam": ""},
}
_by_parameter = WeakIdKeyDictionary()


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def optimizer_of(param: torch.Tensor) -> OffloadOptimizer | None:
    found = _by_parameter.get(param)
    return found() if found else None


def _as_torchs(optimizer: Any, config: Config) -> tuple[Optimizer, Config]:
    """It has the same groups, so a scheduler of the original still sets its rates."""
    if isinstance(optimizer, list | tuple):
        members = []
        for each in optimizer:
            member, config = _as_torchs(each, config)
            members.append(member)
        return MixedOptimizer(members), config
    library, name = type(optimizer).__module__.partition(".")[0], type(optimizer).__name__
    if (moments := _ADAMS.get(library, {}).get(name)) is None:
        return optimizer, config
    if optimizer.state or not optimizer.defaults.get("bias_correction", True):
        raise UnsupportedError(
            f"{library}'s {name} has state of its own already, or no bias correction. Prepare a "
            "new one, with bias correction."
        )
    if moments or getattr(getattr(optimizer, "args", None), "optim_bits", 32) == 8:
        config = _from_keywords(config, {"moments": moments or "8bit"})
    defaults = {key: optimizer.defaults[key] for key in ("lr", "betas", "eps", "weight_decay")}
    kind = torch.optim.AdamW if getattr(optimizer, "adam_w_mode", True) else torch.optim.Adam
    plain = kind(optimizer.param_groups, **defaults)
    plain.param_groups, optimizer._opt_called = optimizer.param_groups, True
    return plain, config


def offload(
    model: nn.Module,
    optimizer: Optimizer | list[Optimizer],
    config: Config | None,
    scale_rule: Hysteresis | None = None,
    facts: Facts = dict,
    **options: Any,
) -> OffloadOptimizer:
    """`prepare`, with its `options`."""
    offloaded: OffloadOptimizer
    plain, config = _as_torchs(optimizer, _or_default(config))
    refusal = Refusal(model, plain, config, options, facts)
    with refusal.explaining():
        _, offloaded = prepare(model, plain, config, **options)
    offloaded._scale_rule, offloaded._explaining = scale_rule, refusal.explaining
    for param in parameters_of(offloaded):
        _by_parameter[param] = weakref.ref(offloaded)
    return offloaded


def watching_steps() -> AbstractContextManager[object]:
    """Within the block, the first step of a model that is not on the engine says so."""
    has_warned = False

    def check(optimizer: Optimizer, *_: object) -> None:
        nonlocal has_warned
        if has_warned or isinstance(optimizer, OffloadOptimizer | CPUAdam):
            return
        if not any(map(optimizer_of, params := parameters_of(optimizer))):
            has_warned = True
            warnings.warn(
                f"fastoffload: {sum(param.numel() for param in params):,} parameters train without "
                f"the engine, because their {type(optimizer).__name__} went through none of "
                "Trainer, Accelerator.prepare(), deepspeed.initialize() and LightningStrategy. "
                "Add: model, optimizer = fastoffload.prepare(model, optimizer)",
                stacklevel=3,
            )

    return register_optimizer_step_pre_hook(check)
