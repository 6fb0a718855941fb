"""The optimizers that the engine can run, and how each maps to an update rule of the C core."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fastoffload import _native
from fastoffload._optim.lion import Lion
from fastoffload._planning.layout import ALIGNMENT
from fastoffload.errors import ConfigError, UnsupportedError

Group = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Rule:
    # The core's name for it, from a group, the `moments` setting and a tensor's count of elements.
    name: Callable[[Group, str, int], str]
    settings: Callable[[Group], tuple[float, ...]]  # In the order that the core lists them.
    counts_steps: bool = True  # Whether the torch optimizer's state has a "step".

    def checked_settings(self, group: Group) -> tuple[float, ...]:
        """Checked here, since what the core refuses in the middle of an update ends the run."""
        check_group(group)
        settings = tuple(map(float, self.settings(group)))
        try:
            _native.check_settings(self.name(group, "fp32", 0), settings)
        except ValueError as error:
            raise ConfigError(f"A parameter group cannot be used: {error}.") from None
        return settings


ADAM = Rule(
    # Small tensors keep fp32 moments: there is next to nothing to save.
    lambda _, moments, count: (
        f"adam_{moments}" if moments != "fp32" and count > ALIGNMENT else "adam"
    ),
    lambda g: (g["lr"], *g["betas"], g["eps"], g["weight_decay"], g["decoupled_weight_decay"]),
)

SGD = Rule(
    lambda g, *_: "sgd_momentum" if g["momentum"] else "sgd",
    lambda g: (g["lr"], g["momentum"], g["dampening"], g["weight_decay"], g["nesterov"]),
    counts_steps=False,
)

LION = Rule(
    lambda *_: "lion", lambda g: (g["lr"], *g["betas"], g["weight_decay"]), counts_steps=False
)

RULES: dict[type[torch.optim.Optimizer], Rule] = {
    torch.optim.AdamW: ADAM,
    torch.optim.Adam: ADAM,
    torch.optim.SGD: SGD,
    Lion: LION,
}


def check_group(group: Group) -> None:
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise UnsupportedError(f"{option}=True is not implemented. Set {option}=False.")


def accepted_names() -> str:
    *others, last = sorted(cls.__name__ for cls in RULES)
    return f"{', '.join(others)} and {last}"


def rule_of(optimizer: torch.optim.Optimizer) -> Rule:
    """A subclass is welcome unless it has a step of its own, which would never run."""
    kinds = type(optimizer).__mro__
    step = next((vars(cls)["step"] for cls in kinds if "step" in vars(cls)), None)
    while hasattr(step, "__wrapped__"):
        step = step.__wrapped__  # type: ignore[union-attr]
    is_known = getattr(step, "__module__", "").startswith(("torch.optim.", __package__))
    rule = next((RULES[cls] for cls in kinds if cls in RULES), None)
    if not (rule and is_known):
        raise UnsupportedError(
            f"The optimizer {kinds[0].__module__}.{kinds[0].__qualname__} is not supported: the "
            f"engine computes {accepted_names()}. Use torch.optim.AdamW, or with Trainer "
            "optim='adamw_torch'."
        )
    return rule


def step_tensor(step: int) -> torch.Tensor:
    return torch.tensor(float(step), dtype=torch.float32, device="cpu")
