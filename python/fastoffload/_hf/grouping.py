"""Running a step's micro-batches in groups, under a loop that asks for them one at a time."""

import json
import warnings
from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fastoffload._checkpoint import manifest, paths
from fastoffload._checkpoint.files import damaged, reading, writing
from fastoffload._engine import group
from fastoffload._engine.ranks import Ranks
from fastoffload._hf import hooks
from fastoffload.config import Config, _given

_NAME = "training_step"
_SETTING = "micro_batch_group"
_FILE_NAME = "fastoffload_settings.json"


def save_size(checkpoint: Path, size: int) -> None:
    """It decides rounding and dropout. A checkpoint without the file had no groups."""
    path = checkpoint / _FILE_NAME
    with writing(path):
        if size > 1:
            path.write_text(json.dumps({_SETTING: size}) + "\n")
        else:
            path.unlink(missing_ok=True)


def resumed_size(checkpoint: Path, config: Config) -> int:
    path, saved = checkpoint / _FILE_NAME, 1
    with Ranks.current().together(), reading(path):
        if paths.exists(path):
            saved = manifest.read_object(path).get(_SETTING, 1)
        if type(saved) is not int or saved < 1:
            raise damaged(path, f"has no valid {_SETTING}")
    if _SETTING not in _given(config):
        return saved
    if config.micro_batch_group != saved:
        warnings.warn(
            f"fastoffload: {checkpoint} was trained with {_SETTING}={saved}. With "
            f"{config.micro_batch_group}, dropout and rounding differ from an unbroken run's.",
            stacklevel=2,
        )
    return config.micro_batch_group


class GroupedSteps:
    """Stands in for `trainer.training_step` for one step, outside any override of it.

    The call for a group's first micro-batch runs them all. The others collect their losses.
    """

    def __init__(self, trainer: Any, batches: Sequence[Any], size: int) -> None:
        self._trainer = trainer
        self._batches = deque(batches)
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
        before = dict(vars(self._trainer))
        losses: list[Any] = self._trainer.optimizer._engine.run_group(steps, model)
        # Counters are harmless. Tensors come of a batch, as GRPO's buffered generations do.
        for name, value in vars(self._trainer).items():
            if value is not before.get(name) and any(map(torch.is_tensor, tree_leaves(value))):
                raise group.refusal(name, type(self._trainer).__name__)
        return losses
