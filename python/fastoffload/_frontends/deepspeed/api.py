"""DeepSpeed's functions and small classes, as far as scripts use them beside its engine."""

import argparse
import contextlib
import enum
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import HashStore  # type: ignore[attr-defined, unused-ignore]

from fastoffload._frontends.optimizers import optimizer_of
from fastoffload._ranks.world import Ranks
from fastoffload.errors import UnsupportedError

ZeroParamStatus = enum.Enum("ZeroParamStatus", ["AVAILABLE", "NOT_AVAILABLE", "INFLIGHT"])


def own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def init_distributed(*_: object, timeout: Any = None, **__: object) -> None:
    """The backend follows the device. A process that no launcher started is a group of one."""
    if (device := own_device()).type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        is_alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
        alone: Any = {"store": HashStore(), "rank": 0, "world_size": 1} if is_alone else {}
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=timeout, **alone
        )


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true", help="has no effect")
    parser.add_argument("--deepspeed_config", help="a DeepSpeed configuration file")
    return parser


class Accelerator:
    """What `get_accelerator()` returns: mostly `torch.cuda`, or `torch.cpu`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.get_device_module(own_device()), name, None) or getattr(
            torch.cuda, name
        )

    def device_name(self, device_index: int | None = None) -> str:
        kind = own_device().type
        return kind if device_index is None or kind == "cpu" else f"{kind}:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "nccl" if torch.cuda.is_available() else "gloo"


class OpBuilder:
    """The engine's kernels are built already."""

    def __init__(self, *_: object) -> None: ...

    def load(self, verbose: bool = False) -> None: ...

    def is_compatible(self, verbose: bool = False) -> bool:
        return True


def _adam_settings(bias_correction: bool, decoupled: bool, **settings: Any) -> dict[str, Any]:
    if not bias_correction:
        raise UnsupportedError("bias_correction=False is not implemented. Leave it out.")
    return settings | {"decoupled_weight_decay": decoupled}


class DeepSpeedCPUAdam(torch.optim.Adam):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        settings = _adam_settings(bias_correction, adamw_mode, amsgrad=amsgrad)
        super().__init__(model_params, lr, betas, eps, weight_decay, **settings)


class FusedAdam(torch.optim.Adam):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        settings = _adam_settings(bias_correction, adam_w_mode, amsgrad=amsgrad)
        super().__init__(params, lr, betas, eps, weight_decay, **settings)


@contextlib.contextmanager
def zero_init(*_: object, **__: object) -> Iterator[None]:
    """Under enable(), every model is built within the budgets."""
    yield


@contextlib.contextmanager
def gathered_parameters(
    params: Any, modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
) -> Iterator[None]:
    """Weights are always whole. Until the engine has them, one rank's edit must reach the rest."""
    params = [params] if isinstance(params, Tensor) else list(params or ())
    yield
    if enabled and modifier_rank is not None and (ranks := Ranks.current()).size > 1:
        for param in (param for param in params if type(param) is nn.Parameter):
            values = param.detach().to("cpu", copy=True).contiguous()
            ranks.broadcast(values, modifier_rank)
            if not torch.equal(values, param.cpu()):  # A write would unshare its pages.
                param.data.copy_(values)


def leaf_modules(model: nn.Module, classes: Any = (), *_: object, **__: object) -> list[nn.Module]:
    """Those that the call names. It is not needed: ranks may run different experts."""
    names = {getattr(each, "__name__", each) for each in classes}
    return [module for module in model.modules() if type(module).__name__ in names]


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    weight = optimizer.master_weight(param) if (optimizer := optimizer_of(param)) else param
    return weight.detach().to(own_device(), torch.float32, copy=True)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    gradient = optimizer.gradient(param) if (optimizer := optimizer_of(param)) else param.grad
    return None if gradient is None else gradient.to(own_device())


def _state(param: Tensor, key: str) -> Tensor | None:
    """None on a rank that does not own it."""
    state = optimizer.state.get(param) if (optimizer := optimizer_of(param)) else None
    if state and key not in state:
        raise UnsupportedError(f"The optimizer keeps {list(state)}, and no {key!r}.")
    return state[key] if state else None


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    with (ranks := Ranks.current()).together():
        own = _state(param, optim_state_key)
    found = ranks.gather(None if own is None else own.detach().cpu().clone())
    return next((each.to(own_device()) for each in found if each is not None), None)


@torch.no_grad()
def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    param.copy_(value)


@torch.no_grad()
def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    if param.grad is not None:
        param.grad.copy_(value)


@torch.no_grad()
def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    if (own := _state(param, optim_state_key)) is not None:
        own.copy_(value)


def _local(get: Callable[..., Any], put: Callable[..., None]) -> tuple[Any, Any]:
    """The same pair for this rank's part of the flat tensor, as ZeRO-3 divides it."""

    def get_part(param: Tensor, *key: str) -> Tensor | None:
        if (whole := get(param, *key)) is None:
            return None
        ranks = Ranks.current()
        padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % ranks.size))
        return padded.chunk(ranks.size)[ranks.rank]

    def put_part(param: Tensor, value: Tensor, *key: str) -> None:
        whole = torch.cat(Ranks.current().gather(value.detach().flatten().cpu()))
        put(param, whole[: param.numel()].view(param.shape), *key)

    return get_part, put_part


def accessors() -> dict[str, Any]:
    """Every `safe_get_*` and `safe_set_*`. On several ranks, all must call them."""
    found = {}
    for what in ("fp32_param", "grad", "optimizer_state"):
        full = [globals()[f"safe_{verb}_full_{what}"] for verb in ("get", "set")]
        names = itertools.product(("full", "local"), ("get", "set"))
        for (extent, verb), each in zip(names, (*full, *_local(*full)), strict=True):
            found[f"safe_{verb}_{extent}_{what}"] = each
    return found
