"""What a torch optimizer's parameter groups ask for."""

from collections.abc import Mapping
from typing import Any

import torch

from fastoffload._store.pipeline import AdamStep
from fastoffload.errors import ConfigError, UnsupportedError


def check_group(group: Mapping[str, Any]) -> None:
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise UnsupportedError(f"{option}=True is not implemented. Set {option}=False.")


def _checked(step: AdamStep) -> AdamStep:
    """Here too, since what the core refuses in the middle of an update ends the run."""
    if not (0 <= step.beta1 < 1 and 0 <= step.beta2 < 1):
        raise ConfigError(
            f"betas=({step.beta1:g}, {step.beta2:g}) cannot be used. Give two numbers that are at "
            "least 0 and below 1."
        )
    return step


def adam_step(group: Mapping[str, Any], step: int, grad_scale: float, decoupled: bool) -> AdamStep:
    """`decoupled` applies where the group does not say, as before torch 2.7."""
    beta1, beta2 = group["betas"]
    made = AdamStep(
        lr=float(group["lr"]),
        beta1=float(beta1),
        beta2=float(beta2),
        eps=float(group["eps"]),
        weight_decay=float(group["weight_decay"]),
        grad_scale=-grad_scale if group.get("maximize") else grad_scale,
        step=step,
        decoupled=bool(group.get("decoupled_weight_decay", decoupled)),
    )
    return _checked(made)


def step_tensor(step: int) -> torch.Tensor:
    return torch.tensor(float(step), dtype=torch.float32, device="cpu")
