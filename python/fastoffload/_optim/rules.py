"""The optimizers that the engine can run, and how each maps to an update rule."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fastoffload import _native
from fastoffload._optim.mixed import MixedOptimizer, member_of, members_of
from fastoffload._planning.layout import ALIGNMENT
from fastoffload.errors import ConfigError, UnsupportedError

Group = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Rule:
    """The core computes one that has `settings`, and the optimizer's own `step` any other."""

    family: str  # What all of its names begin with.
    # Its name in the core or in LIBRARY_RULES, from a group, the `moments` setting and a shape.
    name: Callable[[Group, str, torch.Size], str]
    settings: Callable[[Group], tuple[float, ...]] | None = None  # In the core's order.
    # The torch optimizer's "step", from a count. None if its state has none.
    counter: Callable[[int], int | torch.Tensor] | None = None

    def checked_settings(self, group: Group) -> tuple[float, ...]:
        """Checked here, since what the core refuses in the middle of an update ends the run."""
        assert self.settings
        check_group(group)
        try:
            settings = tuple(map(float, self.settings(group)))
            _native.check_settings(self.name(group, "fp32", torch.Size()), settings)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"A parameter group cannot be used: {error}.") from None
        return settings


def step_tensor(step: int) -> torch.Tensor:
    return torch.tensor(float(step), dtype=torch.float32, device="cpu")


def _adafactor(family: str, counter: Callable[[int], int | torch.Tensor]) -> Rule:
    def name(group: Group, _: str, shape: torch.Size) -> str:
        has_momentum = family.endswith("transformers") and group["beta1"] is not None
        return family + "_factored" * (len(shape) > 1) + "_momentum" * has_momentum

    return Rule(family, name, counter=counter)


ADAM = Rule(
    "adam",
    # Small tensors keep fp32 moments: there is next to nothing to save.
    lambda _, moments, shape: (
        f"adam_{moments}" if moments != "fp32" and shape.numel() > ALIGNMENT else "adam"
    ),
    lambda g: (
        g["lr"],
        *g["betas"],
        g["eps"],
        g["weight_decay"],
        bool(g["decoupled_weight_decay"]),
    ),
    step_tensor,
)

SGD = Rule(
    "sgd",
    lambda g, *_: "sgd_momentum" if g["momentum"] else "sgd",
    lambda g: (g["lr"], g["momentum"], g["dampening"], g["weight_decay"], bool(g["nesterov"])),
)

LION = Rule("lion", lambda *_: "lion", lambda g: (g["lr"], *g["betas"], g["weight_decay"]))
MUON = Rule("muon", lambda *_: "muon")
TRANSFORMERS_ADAFACTOR = _adafactor("adafactor_transformers", int)

# By library and class, since transformers may be absent, and so is Muon before torch 2.9.
RULES = {
    ("torch", "AdamW"): ADAM,
    ("torch", "Adam"): ADAM,
    ("torch", "SGD"): SGD,
    ("fastoffload", "Lion"): LION,
    ("torch", "Muon"): MUON,
    ("torch", "Adafactor"): _adafactor("adafactor_torch", step_tensor),
    ("transformers", "Adafactor"): TRANSFORMERS_ADAFACTOR,
}


def check_group(group: Group) -> None:
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise UnsupportedError(f"{option}=True is not implemented. Set {option}=False.")


def accepted_names() -> str:
    *others, last = sorted({name for _, name in RULES})
    return f"{', '.join(others)} and {last}"


def _library_of(thing: object) -> str:
    return getattr(thing, "__module__", "").partition(".")[0]


def _unsupported(kind: type) -> UnsupportedError:
    return UnsupportedError(
        f"The optimizer {kind.__module__}.{kind.__qualname__} is not supported: the "
        f"engine computes {accepted_names()}. Use torch.optim.AdamW, or with Trainer "
        "optim='adamw_torch'."
    )


def _rule_of_class(kind: type) -> Rule:
    """A subclass is welcome unless it has a step of its own, which would never run."""
    keys = ((_library_of(cls), cls.__name__) for cls in kind.__mro__)
    key = next(filter(RULES.__contains__, keys), None)
    if not key or _library_of(inspect.unwrap(kind.step)) != key[0]:  # type: ignore[attr-defined]
        raise _unsupported(kind)
    return RULES[key]


def check_kind(optimizer: torch.optim.Optimizer) -> None:
    kind = type(optimizer)
    is_mixed = isinstance(optimizer, MixedOptimizer)
    if is_mixed and inspect.unwrap(kind.step) is not inspect.unwrap(MixedOptimizer.step):
        raise _unsupported(kind)
    for member in members_of(optimizer):
        _rule_of_class(type(member))


def rule_of(optimizer: torch.optim.Optimizer, group: Group) -> Rule:
    return _rule_of_class(type(member_of(optimizer, group)))


def rules_of(optimizer: torch.optim.Optimizer, moments: str) -> dict[int, str]:
    """The name of each parameter's rule, by its id."""
    rules = ((group, rule_of(optimizer, group)) for group in optimizer.param_groups)
    return {id(p): rule.name(g, moments, p.shape) for g, rule in rules for p in g["params"]}


@cache
def rule_named(name: str | None) -> Rule:
    return next(rule for rule in RULES.values() if name and name.startswith(rule.family))
