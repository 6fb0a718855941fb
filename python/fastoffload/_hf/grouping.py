"""Running a step's micro-batches in groups, under a loop that asks for them one at a time."""

import sys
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

_NAME = "training_step"


class GroupedSteps:
    """Stands in for `trainer.training_step` for one step, outside any override of it.

    The call for a group's first micro-batch runs them all. The others collect their losses.
    """

    def __init__(self, trainer: Any, batches: Sequence[Any], sizing: GroupSize) -> None:
        self._trainer = trainer
        self._whole_step = batches
        self._batches = deque(batches)
        self._sizing = sizing
        self._size = sizing.for_step(batches)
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
            if self._sizing.most is None:
                self._choose_size()
        return self._losses.popleft()

    def _choose_size(self) -> None:
        trainer = self._trainer
        self._sizing.choose(trainer, trainer.optimizer._engine, self._whole_step)
        if self._sizing.elements and trainer._offload.verbose and trainer.is_local_process_zero():
            print(
                f"fastoffload: from the next step, {self._sizing.most} micro-batches pass each "
                "layer together (micro_batch_group='auto').",
                file=sys.stderr,
                flush=True,
            )

    def _run_group(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        batches = list(self._batches)[: self._size]
        steps = [partial(self._step, model, batch, *args, **kwargs) for batch in batches]
        if self._size == 1:
            return [steps[0]()]
        before = dict(vars(self._trainer))
        try:
            losses: list[Any] = self._trainer.optimizer._engine.run_group(steps, model)
        except group.RefusedInTime as refusal:
            if not self._sizing.elements:
                raise
            cause = str(refusal).partition(". Set ")[0]
            warnings.warn(f"fastoffload: {cause}. They now run one at a time.", stacklevel=2)
            self._size = self._sizing.most = 1
            losses = []
        if not losses:  # Outside the handler, which holds the activations of the whole group.
            return [steps[0]()]
        # Counters are harmless. Tensors come of a batch, as GRPO's buffered generations do.
        for name, value in vars(self._trainer).items():
            if value is not before.get(name) and any(map(torch.is_tensor, tree_leaves(value))):
                raise group.refusal(name, type(self._trainer).__name__)
        return losses
