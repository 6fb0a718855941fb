"""The fused Adam kernel as a plain optimizer."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from fastoffload import _native
from fastoffload._dtypes import DTYPE_CODES
from fastoffload._optim.rules import ADAM, check_group, step_tensor
from fastoffload._store import masters
from fastoffload._system.cpus import isa_code, worker_count
from fastoffload.config import Config
from fastoffload.errors import UnsupportedError

_MOMENTS = ("exp_avg", "exp_avg_sq")


@cache
def _kernel_resources(pid: int) -> tuple[int, _native.Workers]:
    """Shared by all instances. By process, because threads do not survive a fork."""
    config, topology = Config(swap_dir=None), _native.detect_topology()
    return isa_code(config), _native.create_workers(topology, worker_count(config, topology))


def _state_dtypes(param: torch.Tensor) -> dict[str, torch.dtype]:
    dtypes = dict.fromkeys(_MOMENTS, torch.float32)
    if param.dtype in masters.LOW_KEYS:
        dtypes[masters.LOW_KEYS[param.dtype]] = torch.int16
    return dtypes


def _check(param: torch.Tensor) -> None:
    plain = type(param) in (torch.Tensor, torch.nn.Parameter) and param.layout is torch.strided
    if not plain or not param.is_cpu or param.dtype not in DTYPE_CODES:
        raise UnsupportedError(
            f"CPUAdam cannot update a {type(param).__name__} of {param.dtype} on {param.device}: "
            "it takes dense fp32, fp16 and bf16 tensors on the CPU. For a GPU, use prepare()."
        )
    if param.grad is not None and param.grad.is_sparse:
        raise UnsupportedError("CPUAdam cannot use a sparse gradient. Use torch.optim.SparseAdam.")


class CPUAdam(torch.optim.AdamW):
    """`torch.optim.AdamW` for CPU tensors, in one vectorised pass on all cores.

    It has AdamW's arguments and state. For an fp16 or bf16 parameter the moments are fp32, and the
    state also holds the low half of an fp32 master weight. `foreach`, `fused` and `capturable` pick
    among torch's implementations, and have no effect here.
    """

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        kwargs.update(foreach=None, fused=None, capturable=False)
        super().__init__(params, *args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        work = [(g, p) for g in self.param_groups for p in g["params"] if p.grad is not None]
        for group, param in work:  # First, so that a refusal leaves nothing half done.
            check_group(group)
            _check(param)
        with torch.no_grad():
            for group, param in work:
                self._update(group, param)
        return loss

    def _update(self, group: dict[str, Any], param: torch.Tensor) -> None:
        assert param.grad is not None
        state = self.state[param]
        state.setdefault("step", step_tensor(0))
        for key, dtype in _state_dtypes(param).items():
            if key not in state:
                state[key] = torch.zeros(param.shape, dtype=dtype, device="cpu")
            elif state[key].shape != param.shape:
                raise UnsupportedError(
                    f"{key} has shape {list(state[key].shape)} and its parameter "
                    f"{list(param.shape)}. Load the state of an optimizer for this model."
                )
            state[key] = state[key].to("cpu", dtype).contiguous()
        weight, grad = param.contiguous(), param.grad.to(param.dtype).contiguous()
        low = state.get(masters.LOW_KEYS.get(param.dtype))
        arrays = (weight, low, state["exp_avg"], state["exp_avg_sq"], grad)
        *numbers, decoupled = ADAM.checked_settings(group)
        grad_scale = -1.0 if group.get("maximize") else 1.0
        _native.adam_update(
            (*numbers, grad_scale, int(state["step"]) + 1, bool(decoupled)),  # type: ignore[arg-type]
            DTYPE_CODES[param.dtype],
            param.numel(),
            *arrays,
            *_kernel_resources(os.getpid()),
        )
        state["step"] += 1
        if weight is param:
            torch.autograd.graph.increment_version(param)
        else:
            param.copy_(weight)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has cast all state to the parameter's dtype, which ruins that of a 16-bit one.
        saved_ids = (i for group in state_dict["param_groups"] for i in group["params"])
        params = (param for group in self.param_groups for param in group["params"])
        for saved_id, param in zip(saved_ids, params, strict=True):
            saved = state_dict["state"].get(saved_id, {})
            for key, dtype in _state_dtypes(param).items():
                if key in saved:
                    self.state[param][key] = saved[key].to("cpu", dtype, copy=True)
