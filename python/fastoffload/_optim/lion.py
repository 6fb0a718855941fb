"""Lion, which torch lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT


class Lion(torch.optim.Optimizer):
    """Steps by the sign of a blend of momentum and gradient (Chen et al., 2023).

    After `prepare`, the engine's fused kernel takes the steps. On its own it uses torch operations.
    Weight decay is decoupled, as in AdamW.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ) -> None:
        if not (lr >= 0 and all(0 <= beta <= 1 for beta in betas)):
            raise ValueError(f"{lr=}, {betas=}: give a rate of at least 0, and betas from 0 to 1.")
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for param in (each for each in group["params"] if each.grad is not None):
                    self._update(group, param, param.grad)
        return loss

    def _update(self, group: dict[str, Any], param: torch.Tensor, grad: torch.Tensor) -> None:
        state, lr, (beta1, beta2) = self.state[param], group["lr"], group["betas"]
        if "exp_avg" not in state:
            state["exp_avg"] = torch.zeros_like(param)
        direction = (state["exp_avg"] * beta1 + grad * (1 - beta1)).sign()
        param.mul_(1 - lr * group["weight_decay"]).sub_(direction * lr)
        state["exp_avg"].mul_(beta2).add_(grad * (1 - beta2))
