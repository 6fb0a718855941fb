"""What the engine cannot honour, refused by name before anything is allocated."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

import torch
from torch import nn

from fastoffload._dtypes import DTYPE_CODES
from fastoffload._optim import in_backward
from fastoffload._optim.rules import check_group, check_kind, rule_named
from fastoffload._params.bind import is_compiled
from fastoffload._params.offloaded_parameter import OffloadedParameter
from fastoffload.errors import ConfigError, UnsupportedError, _warn_fallbacks


def check_process(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"Device {device} is not supported. Use a CUDA GPU or the CPU.")
    if device.type == "cuda" and (torch.version.hip or not torch.cuda.is_available()):
        raise UnsupportedError(f"Device {device} is not a usable NVIDIA GPU. Use device='cpu'.")


def check_model(model: nn.Module, dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in DTYPE_CODES:
        raise ConfigError(
            f"dtype={dtype!r} cannot be trained. Use torch.float16, bfloat16 or float32."
        )
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise ConfigError(f"{type(model).__name__} has no parameters. Pass an nn.Module that has.")
    for name, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise UnsupportedError(
                f"{name or 'The model'} is under DistributedDataParallel. Pass the plain module: "
                "the engine averages the gradients itself."
            )
        if is_compiled(module) or isinstance(module, torch.jit.ScriptModule | nn.DataParallel):
            raise UnsupportedError(
                f"{name or 'The model'} is under torch.compile, TorchScript or DataParallel, which "
                "cannot follow weights that move. Pass the plain module."
            )
    for name, param in model.named_parameters():
        if type(param) not in (nn.Parameter, OffloadedParameter) or param.layout != torch.strided:
            raise UnsupportedError(
                f"{name} is a {type(param).__name__} ({param.layout}); quantised, sharded, sparse "
                "and lazy weights are not supported. Load the model with plain weights."
            )
        if param.is_meta:
            raise UnsupportedError(
                f"{name} is on the meta device and has no values. Build the model under "
                "fastoffload.loading() or enable(), with no device_map."
            )


def check_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    check_kind(optimizer)
    params = set(model.parameters())
    for group in optimizer.param_groups:
        check_group(group)
        for param in group["params"]:
            if param not in params:
                raise ConfigError(
                    f"The optimizer has a parameter of shape {list(param.shape)} that the model "
                    "has not. Build the optimizer after the last change to the model, and prepare "
                    "a module that holds everything it trains."
                )


def check_accumulation(steps: int | None) -> None:
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ConfigError(f"accumulation_steps={steps!r} is not a count. Give 1 or more, or None.")


def check_early_rules(rules: Iterable[str]) -> None:
    if not all(rule_named(rule).settings for rule in rules):
        raise in_backward.refusal("Adafactor and Muon work in the room of the activations")


def check_early_update(
    dtypes: Sequence[torch.dtype], rank_count: int, micro_batches: int | None
) -> None:
    obstacles = {
        "fp16 must skip a whole step when any gradient overflows": torch.float16 in dtypes,
        f"the gradients of {rank_count} ranks must be averaged first": rank_count > 1,
        f"a step sums {micro_batches} backward passes": (micro_batches or 1) > 1,
    }
    for cause, applies in obstacles.items():
        if applies:
            raise in_backward.refusal(cause)


def check_alike(descriptions: Sequence[Sequence[str]]) -> None:
    """`descriptions` has a line for each parameter of each rank."""
    for rank, theirs in enumerate(descriptions):
        for first, other in zip_longest(descriptions[0], theirs, fillvalue="nothing"):
            if first != other:
                raise ConfigError(
                    f"Rank 0 has {first} where rank {rank} has {other}. Build the same model and "
                    "optimizer, with the same moments and master_weights, on every rank."
                )


def check_dtypes(
    model: nn.Module, dtypes: Mapping[nn.Parameter, torch.dtype], device: torch.device, train: bool
) -> None:
    for name, param in model.named_parameters():
        if train and param.requires_grad and dtypes[param] not in DTYPE_CODES:
            raise UnsupportedError(
                f"{name} is {dtypes[param]}, which cannot be trained. Use fp32, fp16 or bf16."
            )
    on_gpu = device.type == "cuda"
    if (
        on_gpu
        and torch.bfloat16 in dtypes.values()
        and torch.cuda.get_device_capability(device)[0] < 8
    ):
        _warn_fallbacks(f"{torch.cuda.get_device_name(device)} only emulates bf16; fp16 is faster")
