"""Several optimizers as one, each for its own parameter groups."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from fastoffload._params.view import View
from fastoffload.errors import ConfigError

MEMBER = "optimizer"  # A group's key for the position of the optimizer that steps it.


def check_disjoint(optimizers: Iterable[Optimizer]) -> None:
    params = [{p for group in each.param_groups for p in group["params"]} for each in optimizers]
    if sum(map(len, params)) != len(set().union(*params)):
        raise ConfigError("A parameter is in two optimizers. Give each parameter to one.")


class MixedOptimizer(Optimizer):
    """Has the parameter groups of all `optimizers`, such as Muon for matrices and AdamW for others.

    It is for code that takes one optimizer, as Trainer does. Each group gains the key "optimizer",
    with the position of its own, and a group that is added must have that key. A scheduler may be
    built on this or on each of them. It also works without the engine.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        kinds = [type(each) for each in self.optimizers]
        if not kinds or any(not issubclass(k, Optimizer) or k is MixedOptimizer for k in kinds):
            names = [kind.__name__ for kind in kinds]
            raise ConfigError(
                f"{names} cannot be mixed. Give torch optimizers, none of which is mixed already."
            )
        check_disjoint(self.optimizers)
        super().__init__([{}], {"lr": self.optimizers[0].defaults.get("lr")})
        for position, member in enumerate(self.optimizers):
            for group in member.param_groups:
                group[MEMBER] = position
            # What an engine holds ends with that engine, when the model is prepared again.
            if not any(
                isinstance(v, View) for each in member.state.values() for v in each.values()
            ):
                self.state.update(member.state)
        self.param_groups = [group for member in self.optimizers for group in member.param_groups]
        self._share()

    def _share(self) -> None:
        for member in self.optimizers:
            member.state = self.state
            member.param_groups[:] = [g for g in self.param_groups if self.member_of(g) is member]

    def member_of(self, group: Mapping[str, Any]) -> Optimizer:
        position, count = group.get(MEMBER), len(self.optimizers)
        if type(position) is not int or position not in range(count):
            raise ConfigError(
                f"A parameter group of {count} mixed optimizers has {MEMBER}={position!r}. Give "
                f"that key the position of the one that steps it, from 0 to {count - 1}."
            )
        return self.optimizers[position]

    def check_groups(self) -> None:
        groups = {id(group) for member in self.optimizers for group in member.param_groups}
        if len(groups) != len(self.param_groups):
            raise ConfigError(
                "A parameter group was added to one of several mixed optimizers. Add it to the "
                f"mixed one, with that optimizer's position under the key {MEMBER!r}."
            )
        if groups != set(map(id, self.param_groups)):  # A load replaces them.
            raise ConfigError(
                "A state dict was loaded into one of several mixed optimizers, where it would be "
                "lost. Load it before mixing them, or save and load through the mixed one."
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:  # torch's constructor wants a first one.
            super().add_param_group({**self.member_of(param_group).defaults, **param_group})
            self._share()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.check_groups()
        with torch.enable_grad():
            loss = closure() if closure else None
        for member in self.optimizers:
            member.step()
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch also calls it with the new groups and state of `load_state_dict`."""
        super().__setstate__(state)
        self._share()


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.optimizers if isinstance(optimizer, MixedOptimizer) else [optimizer]


def member_of(optimizer: Optimizer, group: Mapping[str, Any]) -> Optimizer:
    """The optimizer whose arithmetic `group` asks for."""
    return optimizer.member_of(group) if isinstance(optimizer, MixedOptimizer) else optimizer
