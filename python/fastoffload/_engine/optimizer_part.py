"""For a script that steps each of several optimizers itself."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from fastoffload._engine.optimizer import OffloadOptimizer, parameters_of, take_hooks
from fastoffload._optim.mixed import MEMBER, members_of


class OptimizerPart(Optimizer):
    """Stands for one of the optimizers that `whole` mixes. They share the loss scale."""

    def __init__(self, whole: OffloadOptimizer, position: int) -> None:
        member = members_of(whole._original)[position]
        super().__init__(member.param_groups, member.defaults)
        self.param_groups, self.state = member.param_groups, whole.state
        self.step_was_skipped = False
        self.whole, self.position = whole, position
        take_hooks(self, member)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "whole" in vars(self):
            self.whole.add_param_group({**param_group, MEMBER: self.position})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self.whole._step(self.param_groups, closure)
        self.step_was_skipped = self.whole.step_was_skipped
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.whole._zero_grad(self.param_groups, set_to_none)

    def state_dict(self) -> dict[str, Any]:
        params = parameters_of(self.param_groups)
        alone = object.__new__(Optimizer)
        vars(alone).update(vars(self), state={p: self.state[p] for p in params if p in self.state})
        return alone.state_dict() | self.whole._header()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = [{**group, MEMBER: self.position} for group in state_dict["param_groups"]]
        self.whole._load(self.param_groups, {**state_dict, "param_groups": groups})
