"""Running a step's micro-batches in groups, under a loop that asks for them one at a time."""

import warnings
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fastoffload._engine import group
from fastoffload._hf import hooks
from fastoffload._hf.group_size import GroupSize
from fastoffload.errors import UnsupportedError

_NAME = "training_step"


class GroupedSteps:
    """Stands in for `trainer.training_step` for one step, outside any override of it.

    The call for a group's first micro-batch runs them all. The others collect their losses.
    """

    def __init__(self, trainer: Any, batches: Sequence[Any], size: int, sizing: GroupSize) -> None:
        self._trainer = trainer
        self._batches = deque(batches)
        self._sizing = sizing
        self._size = size
        self._losses: deque[Any] = deque()
        self._step = trainer.training_step
        self._displaced = vars(trainer).get(_NAME)
        vars(trainer)[_NAME] = self

    @classmethod
    def remove_from(cls, trainer: Any) -> None:
        if isinstance(found := vars(trainer).get(_NAME), cls):
            del vars(trainer)[_NAME]
            if found._displaced:
                vars(trainer)[_NAME] = found._displaced

    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if inputs is not self._batches[0]:
                hooks.refuse("transformers", "did not train on get_batch_samples' batches in order")
            if not self._losses:
                self._losses += self._run_group(model, args, kwargs)
        except BaseException:
            self.remove_from(self._trainer)
            raise
        self._batches.popleft()
        if not self._batches:
            self.remove_from(self._trainer)
        return self._losses.popleft()

    def _run_group(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        batches = list(self._batches)[: self._size]
        steps = [partial(self._step, model, batch, *args, **kwargs) for batch in batches]
        engine, before = self._trainer.optimizer._engine, dict(vars(self._trainer))
        gradient_count = engine.gradient_count
        try:
            losses: list[Any] = engine.run_group(steps, model)
        except (UnsupportedError, torch.OutOfMemoryError) as error:
            # Nobody asked for a group that was chosen, and one that left no gradient can be redone.
            is_chosen = len(steps) > 1 and self._sizing.elements
            if not is_chosen or engine.gradient_count != gradient_count:
                raise
            cause = str(error).partition(". ")[0]
            warnings.warn(
                f"fastoffload: micro-batches run one at a time from here on. {cause}.", stacklevel=2
            )
            self._size = self._sizing.most = 1
            losses = []
        if not losses:  # Outside the handler, which holds the activations of the whole group.
            return [steps[0]()]
        # Counters are harmless. Tensors come of a batch, as GRPO's buffered generations do.
        for name, value in vars(self._trainer).items():
            if value is not before.get(name) and any(map(torch.is_tensor, tree_leaves(value))):
                raise group.refusal(name, type(self._trainer).__name__)
        return losses
