"""The Accelerator that Trainer talks to. Trainer counts micro-batches, so nothing is wrapped."""

import math
import warnings
import weakref
from collections.abc import Mapping, Sequence, Sized
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._engine.prepare import engines_of, prepare
from fastoffload._frontends.accelerate.accelerator import OffloadAccelerator
from fastoffload._frontends.refusal import Facts
from fastoffload._frontends.trainer.group_size import GroupSize
from fastoffload._optim import in_backward
from fastoffload.errors import UnsupportedError

_SAMPLED_ROWS = 64  # Of the data set, for the length of its sequences.


def _facts_of(reference: "weakref.ref[Any]") -> dict[str, Any]:
    if not (trainer := reference()):
        return {}
    args, data = trainer.args, trainer.train_dataset
    facts = {"loop": "trainer", "batch": args.per_device_train_batch_size}
    facts["accumulate"] = args.gradient_accumulation_steps
    if isinstance(data, Sized) and not isinstance(data, torch.utils.data.IterableDataset):
        rows = (cast("Any", data)[index] for index in range(min(len(data), _SAMPLED_ROWS)))
        lengths = [len(r["input_ids"]) for r in rows if isinstance(r, Mapping) and "input_ids" in r]
        facts |= {"seq_len": max(lengths)} if lengths else {}
    return facts


class TrainerAccelerator(OffloadAccelerator):
    _trainer: "weakref.ref[Any]"

    def _join(self, more: Sequence[nn.Module]) -> None:
        """`_take` has started the engine."""

    def _take(self, optimizer: Any, models: Sequence[nn.Module]) -> Any:
        if not isinstance(optimizer, OffloadOptimizer):  # It is in a second train().
            if not (models := models or self._models):
                raise UnsupportedError("The optimizer has no model. Prepare the two together.")
            optimizer = self._offload(models[0], optimizer, self._backward_count())
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def _facts(self) -> Facts:
        return partial(_facts_of, self._trainer)

    def _backward_count(self) -> int | None:
        if not (trainer := self._trainer()):
            return None
        steps: int = trainer.args.gradient_accumulation_steps
        if not self.offload_config.update_in_backward:
            group = GroupSize.of(self.offload_config).most or 1  # Its gradients leave as one.
            return -(-steps // group)
        if (limit := trainer.args.max_grad_norm) and limit != math.inf:
            raise in_backward.refusal(f"max_grad_norm={limit:g} needs the whole gradient")
        return steps

    def offload_for_inference(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        """By default the dtype stays, so that later training finds the checkpoint's precision."""
        engines = engines_of(model)
        differs = dtype is not None and all(param.dtype != dtype for param in model.parameters())
        if not any(engine and engine.is_training for engine in engines):
            if None in engines or differs:
                with self._companions.what_is_left(self.offload_config) as config:
                    prepare(model, None, config, dtype=dtype, device=self.device)
        elif differs:
            warnings.warn(
                f"fastoffload: evaluating in the dtype of training, since a cast to {dtype} would "
                "discard the optimizer's state. Call fastoffload.release(model) first to cast.",
                stacklevel=2,
            )

    def _place(self, model: nn.Module, evaluation_mode: bool) -> None:
        is_companion = evaluation_mode and model is not getattr(self._trainer(), "model", model)
        if is_companion and engines_of(model) == {None}:
            self._companions.add(model, self.offload_config, self.offload_dtype, self.device)
        self.offload_for_inference(model)
