"""Running a step's micro-batches in groups, under a loop that asks for them one at a time."""

import warnings
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fastoffload._compute import microbatch_checks
from fastoffload._frontends import hooks
from fastoffload._frontends.trainer.group_size import GroupSize, is_safe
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

    def _give_up(self, cause: str) -> None:
        """On a size that was chosen, which nobody asked for."""
        warnings.warn(
            f"fastoffload: micro-batches run one at a time from here on. {cause}.", stacklevel=3
        )
        self._size = self._sizing.most = 1

    def _run_group(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        is_chosen = self._sizing.elements and min(self._size, len(self._batches)) > 1
        # A callback may add a hook for this step alone.
        if is_chosen and not is_safe(self._trainer, self._step):
            self._give_up("The step now runs code that may keep a value of one of them")
        batches = list(self._batches)[: self._size]
        steps = [partial(self._step, model, batch, *args, **kwargs) for batch in batches]
        engine, before = self._trainer.optimizer._engine, dict(vars(self._trainer))
        gradient_count = engine.gradients.arrival_count
        try:
            losses: list[Any] = engine.run_microbatches(steps, model)
        except (UnsupportedError, torch.OutOfMemoryError) as error:
            if not is_chosen or len(steps) == 1:
                raise
            if (
                engine.gradients.arrival_count != gradient_count
            ):  # Only without one can it be redone.
                error.args = (
                    f"{error}\nfastoffload: micro_batch_group='auto' ran {len(steps)} "
                    "micro-batches together. Set micro_batch_group=1.",
                )
                raise
            self._give_up(str(error).partition(". ")[0])
            losses = []
        if not losses:  # Outside the handler, which holds the activations of the whole group.
            return [steps[0]()]
        # Counters are harmless. Tensors come of a batch, as GRPO's buffered generations do.
        for name, value in vars(self._trainer).items():
            if value is not before.get(name) and any(map(torch.is_tensor, tree_leaves(value))):
                raise microbatch_checks.refusal(repr(name), type(self._trainer).__name__)
        return losses
