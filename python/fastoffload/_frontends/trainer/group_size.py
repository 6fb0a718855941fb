"""How many of Trainer's micro-batches form a group: as set, as saved, or chosen after one step."""

import json
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fastoffload._budget import group_size
from fastoffload._compute import microbatch_checks
from fastoffload._files import manifest, paths
from fastoffload._files.files import damaged, reading, writing
from fastoffload._ranks.world import Ranks
from fastoffload._system.autograd import hooks_are_set
from fastoffload.config import Config

_SETTING, _LIMIT = "micro_batch_group", "group_elements"
_FILE_NAME = "fastoffload_settings.json"
# transformers wraps its attention modules with `kernels`.
_KNOWN_PACKAGES = {"torch", "transformers", "kernels", "peft", "accelerate", "fastoffload"}


def _code_of_a_step(trainer: Any, training_step: object) -> Iterator[object]:
    yield from (training_step, trainer.compute_loss, trainer._prepare_inputs)
    yield trainer.get_batch_samples
    yield from filter(None, [trainer.compute_loss_func])
    yield from (callback.on_substep_end for callback in trainer.callback_handler.callbacks)
    tables = microbatch_checks.global_hooks()
    for module in trainer.model.modules():
        yield module.forward
        tables += microbatch_checks.module_hooks(module)
    for param in trainer.model.parameters():
        tables += microbatch_checks.parameter_hooks(param)
    yield from (hook for hooks in tables for hook in hooks.values())


def _is_known(code: Any) -> bool:
    """functools.wraps copies `__module__`, so each layer is judged by where it was written."""
    if isinstance(code, partial):
        return _is_known(code.func)
    origin = getattr(code, "__globals__", {}).get("__name__", type(code).__module__)
    package = origin.partition(".")[0]
    if (inner := getattr(code, "__wrapped__", None)) is None:
        return package in _KNOWN_PACKAGES
    return (package in _KNOWN_PACKAGES or package in sys.stdlib_module_names) and _is_known(inner)


def is_safe(trainer: Any, training_step: object) -> bool:
    """Other code may keep a micro-batch's values where the engine cannot see them shared."""
    modes = torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
    if modes or hooks_are_set():  # They would not reach the threads of a group.
        return False
    adapters = getattr(trainer.model, "peft_config", {}).values()
    if any(getattr(each, "alora_invocation_tokens", None) for each in adapters):
        return False  # Under checkpointing, a group would leave it unable to redo the step.
    return all(map(_is_known, _code_of_a_step(trainer, training_step)))


def _tensors(batch: Any) -> list[torch.Tensor]:
    plain = dict(batch) if isinstance(batch, Mapping) else batch  # Such as a BatchEncoding.
    return [leaf for leaf in tree_leaves(plain) if isinstance(leaf, torch.Tensor)]


def _elements(batches: Sequence[Any]) -> int:
    return max([1, *(sum(tensor.numel() for tensor in _tensors(batch)) for batch in batches)])


@dataclass(slots=True)
class GroupSize:
    most: int | None  # None: it is yet to be chosen.
    # Of a size that was chosen: the elements that a group's batches may have between them.
    elements: int | None = None
    _first_batches: Sequence[Any] = ()

    @classmethod
    def of(cls, config: Config) -> "GroupSize":
        setting = config.micro_batch_group
        return cls(setting if isinstance(setting, int) else None)

    def begin_step(self, batches: Sequence[Any]) -> int:
        """On every rank. Batches longer than those that were measured form smaller groups."""
        if self.most is None:
            self._first_batches = batches
        size = self.most or 1
        if self.elements:
            fitting = min(Ranks.current().gather(min(size, self.elements // _elements(batches))))
            size = group_size.even_size(max(len(batches), 1), max(fitting, 1))
        return min(size, len(batches))

    def end_step(self, trainer: Any, *, verbose: bool) -> None:
        """On every rank. Only the first step chooses, so that every checkpoint has the choice."""
        if self.most is not None:
            if self.elements:  # One rank may have given up alone, and another saves the size.
                self.most = min(Ranks.current().gather(self.most))
            return
        engine, batches, self._first_batches = trainer.optimizer._engine, self._first_batches, ()
        counts = [t.numel() for b in batches for t in _tensors(b) if not t.is_floating_point()]
        best = group_size.best_size(
            engine.store, engine.activation_budget, len(batches), max(counts, default=1)
        )
        is_wanted = best > 1 and is_safe(trainer, trainer.training_step)
        self.most = min(engine.store.ranks.gather(best if is_wanted else 1))
        if self.most == 1:
            return
        self.elements = self.most * max(engine.store.ranks.gather(_elements(batches)))
        group_size.make_room(engine.store, engine.activation_budget, self.most)
        if verbose and not engine.store.ranks.local_rank:
            print(
                f"fastoffload: from the next step, {self.most} micro-batches pass each layer "
                "together (micro_batch_group='auto').",
                file=sys.stderr,
                flush=True,
            )

    def save(self, checkpoint: Path) -> None:
        """It decides rounding and dropout. A checkpoint without the file had no groups."""
        path = checkpoint / _FILE_NAME
        limit = {_LIMIT: self.elements} if self.elements else {}
        with writing(path):
            if (self.most or 1) > 1:
                path.write_text(json.dumps({_SETTING: self.most, **limit}) + "\n")
            else:
                path.unlink(missing_ok=True)

    @classmethod
    def resumed(cls, checkpoint: Path, config: Config) -> "GroupSize":
        path, saved = checkpoint / _FILE_NAME, {}
        with Ranks.current().together(), reading(path):
            if paths.exists(path):
                saved = manifest.read_object(path)
            for key in (_SETTING, _LIMIT):
                if type(saved.get(key, 1)) is not int or saved.get(key, 1) < 1:
                    raise damaged(path, f"has no valid {key}")
        size, given = cls(saved.get(_SETTING, 1), saved.get(_LIMIT)), cls.of(config)
        if given.most in (None, size.most):
            return size
        warnings.warn(
            f"fastoffload: {checkpoint} was trained with {_SETTING}={size.most}. With "
            f"{given.most}, dropout and rounding differ from an unbroken run's.",
            stacklevel=2,
        )
        return given
