"""Trainer's checkpoints: streamed, atomic and checked. Trainer still decides when, and what."""

import math
import os
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import trainer_utils

from fastoffload._checkpoint import checks, state, state_files, stored
from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._engine.prepare import engines_of
from fastoffload._files import manifest, paths, staging
from fastoffload._files.files import reading, writing
from fastoffload._frontends import model_files, schedule
from fastoffload._frontends.deepspeed import checkpoints as deepspeed
from fastoffload._ranks.world import Ranks
from fastoffload._sizes import format_size
from fastoffload.config import _swap_dirs
from fastoffload.errors import ConfigError

_Trainer: Any = transformers.Trainer
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_LEFTOVER = re.compile(r"_(incomplete|replaced)-(checkpoint-\d+)")
_TRAINER_STATE = "trainer_state.json"
_SCHEDULER = "scheduler.pt"


def _children(run_dir: Path) -> list[Path]:
    return list(run_dir.iterdir()) if paths.is_directory(run_dir) else []


def _checkpoints(run_dir: Path) -> list[Path]:
    """Oldest first."""
    steps = {p: int(m[1]) for p in _children(run_dir) if (m := _CHECKPOINT.fullmatch(p.name))}
    return sorted(filter(paths.is_directory, steps), key=steps.__getitem__)


def _leftovers(run_dir: Path) -> list[Path]:
    """The checkpoints whose saving was killed."""
    return [run_dir / m[2] for p in _children(run_dir) if (m := _LEFTOVER.fullmatch(p.name))]


def _last_whole(run_dir: Path) -> str:
    for final in _leftovers(run_dir):
        staging.recover(final)
    for path in reversed(_checkpoints(run_dir)):
        has_progress = paths.exists(path / _TRAINER_STATE)
        missing = checks.missing_file(path) if has_progress else _TRAINER_STATE
        if missing is None:
            return str(path)
        warnings.warn(f"fastoffload: not resuming from {path}: it has no {missing}.", stacklevel=2)
    raise ConfigError(
        f"No valid checkpoint found in output directory ({run_dir}). Leave out "
        "resume_from_checkpoint to start afresh."
    )


def _save_count(args: Any, progress: Any) -> int:
    """How many are still to come. Trainer also saves after the last step."""
    left, strategy = progress.max_steps - progress.global_step, args.save_strategy
    if left <= 0 or strategy == "no":
        return 0
    if strategy == "steps":
        every = max(int(progress.save_steps), 1)  # It is a float when it came from a flag.
        return math.ceil(int(progress.max_steps) / every) - int(progress.global_step) // every
    if strategy == "epoch":
        return max(int(progress.num_train_epochs) - int(progress.epoch or 0), 1)
    return min(int(left), (args.save_total_limit or 1) + 1)  # Nobody knows how often it improves.


def _model_nbytes(model: nn.Module) -> int:
    tensors = model.state_dict(keep_vars=True).values()
    distinct = {id(t): t for t in tensors if isinstance(t, torch.Tensor)}.values()
    only_trained = model_files.has_adapters(model)
    return sum(t.nbytes for t in distinct if t.requires_grad or not only_trained)


class _AroundFirstStep(transformers.TrainerCallback):
    def __init__(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._before = before
        self._after = after
        self._step_count = 0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._step_count = 0
        self._before()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._step_count += 1
        if self._step_count == 2:
            self._after()


class Checkpointing(_Trainer):  # type: ignore[misc]
    """Stands directly above Trainer, so that a subclass's overrides wrap it as they wrap that."""

    _staged: Path | None = None  # Where the checkpoint that is being saved is, until it is whole.
    _awaits_weights: Path | None = None
    _verified: Path | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            ranks, run_dir = Ranks.current(), Path(self.args.output_dir)
            with ranks.together(), reading(run_dir):
                last = _last_whole(run_dir) if ranks.rank == 0 else None
            resume_from_checkpoint = ranks.gather(last)[0]
        # Twice, since the first step may decide how much swap there is.
        callback = _AroundFirstStep(self._before_first_step, self._check_output_dir)
        self.callback_handler.callbacks.insert(0, callback)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.callback_handler.remove_callback(callback)
            self._awaits_weights = self._verified = None

    def _before_first_step(self) -> None:
        if self._awaits_weights:  # A subclass chose not to load the optimizer.
            self._load(self._awaits_weights, with_optimizer=False)
        self._check_output_dir()

    def _check_output_dir(self) -> None:
        save_count = _save_count(self.args, self.state)
        if not (save_count and isinstance(self.optimizer, OffloadOptimizer)):
            return
        args, ranks, run_dir = self.args, Ranks.current(), Path(self.args.output_dir)
        nbytes, held = _model_nbytes(self.model), stored.State(self.optimizer)
        swap_to_come = ranks.gather(held.swap_to_come())
        if not args.save_only_model:
            nbytes += sum(param.state_nbytes for param in held.all_trained())
            staging.check_shared(run_dir, ranks)
        kept = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        if kept == 1 and args.metric_for_best_model:
            kept = 2  # The best and the last.
        with ranks.together(), writing(run_dir):
            if args.should_save:
                for final in _leftovers(run_dir):
                    staging.clear(final)
                existing = {path: checks.disk_nbytes(path) for path in _checkpoints(run_dir)}
                needed = checks.peak_growth([*existing.values()], nbytes, save_count, kept)
                if kept is None and (replaced := self._to_be_replaced(existing)):
                    needed = max(needed - replaced, 0) + nbytes
                most = save_count if kept is None else min(save_count, kept + 1)
                why = f"{most} checkpoint{'s' * (most > 1)} of {format_size(nbytes)}"
                why += f" ({kept} kept and one being written)" if kept and most > kept else ""
                swap = sum(swap_to_come[rank] for rank in ranks.neighbours)
                checks.check_room(
                    run_dir, needed, why, _swap_dirs(self.accelerator.offload_config), swap
                )

    def _to_be_replaced(self, existing: dict[Path, int]) -> int:
        """The bytes of an earlier run's checkpoints that have the names of those to come."""
        progress, by_steps = self.state, self.args.save_strategy == "steps"
        steps = {path: int(path.name.partition("-")[2]) for path in existing}
        return sum(
            existing[path]
            for path, step in steps.items()
            if progress.global_step < step <= progress.max_steps
            and not (by_steps and step % progress.save_steps and step != progress.max_steps)
        )

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Outside a checkpoint, one rank may call it alone."""
        together = Ranks.current().together() if self._staged else nullcontext()
        directory = Path((args[0] if args else kwargs.get("output_dir")) or self.args.output_dir)
        with together, writing(directory), model_files.streaming_saves(), ExitStack() as plain:
            if not model_files.is_pretrained(self.model):
                plain.enter_context(model_files.streaming_through("safetensors.torch:save_file"))
            super().save_model(*args, **kwargs)

    def _get_output_dir(self, *args: Any, **kwargs: Any) -> Any:
        if self._staged:
            return str(self._staged.parent)
        return super()._get_output_dir(*args, **kwargs)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if not self._staged:
            super()._push_from_checkpoint(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any, *args: Any, **kwargs: Any) -> None:
        run_dir = self._get_output_dir(trial=trial)
        final = os.path.join(run_dir, f"checkpoint-{self.state.global_step}")
        # Trainer finds it again in a run that was moved, but would look in the staging folder.
        earlier = os.path.join(run_dir, f"checkpoint-{self.state.best_global_step}")
        if self.state.best_global_step and os.path.isdir(earlier):
            self.state.best_model_checkpoint = earlier
        best = self.state.best_model_checkpoint
        shared = not self.args.save_only_model
        try:
            with staging.staged(Path(final), Ranks.current(), must_be_shared=shared) as written:
                self._staged = written
                super()._save_checkpoint(model, trial, *args, **kwargs)
                if self.state.best_model_checkpoint == str(written):
                    self.state.best_model_checkpoint = final
                    if self.args.should_save:
                        self.state.save_to_json(str(written / _TRAINER_STATE))
        except BaseException:
            self.state.best_model_checkpoint = best
            raise
        finally:
            self._staged = None
        if self.args.push_to_hub:
            self._push_from_checkpoint(final)
        if self.args.should_save:
            self._rotate(run_dir)

    def _rotate(self, run_dir: str) -> None:
        if rotate := getattr(trainer_utils, "rotate_checkpoints", None):
            rotate(run_dir, self.args.save_total_limit, self.state.best_model_checkpoint, True)
        else:
            self._rotate_checkpoints(use_mtime=True, output_dir=run_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not isinstance(self.optimizer, OffloadOptimizer):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        directory, ranks = Path(output_dir), Ranks.current()
        with ranks.together(), writing(directory):
            if ranks.rank == 0 and not self._staged:
                state_files.remove(directory)
        with ranks.together(), writing(directory):
            state.save(directory, self.optimizer, ranks)
            if self.args.should_save:
                torch.save(self.lr_scheduler.state_dict(), directory / _SCHEDULER)
        if not self._staged:  # A subclass saves the rest in its own way.
            staging.seal(directory, ranks, is_leader=ranks.rank == 0, within=state_files.FOLDER)

    def _verify(self, directory: Path) -> None:
        if self._verified != directory:
            checks.verify(directory, Ranks.current(), only_weights=False)
            self._verified = directory if self.is_in_train else None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Trainer calls this before the engine has the weights. They are loaded once it does."""
        directory = Path(resume_from_checkpoint)
        if self.is_in_train:
            self._verify(directory)
        else:
            checks.verify(directory, Ranks.current(), only_weights=True)
        with reading(directory):
            has_manifest = manifest.exists(directory)
        is_loose = engines_of(self.model) == {None}
        if model not in (None, self.model) or (
            is_loose and model_files.has_adapters(self.model) and not has_manifest
        ):
            # Stock adapters are small and in fp32, which the master weights then start from.
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif self.is_in_train and (
            type(self)._load_from_checkpoint is Checkpointing._load_from_checkpoint
        ):
            with Ranks.current().together(), reading(directory):
                model_files.restore(self.model, directory, None)
            self._awaits_weights = directory
        else:  # The caller expects them now.
            if is_loose and not model_files.has_adapters(self.model):
                # 16-bit weights must keep the dtype that their saved low halves belong to.
                is_narrow = any(param.itemsize == 2 for param in self.model.parameters())
                is_ours = self.is_in_train and has_manifest
                dtype = self.accelerator.offload_dtype if is_ours and is_narrow else None
                self.accelerator.offload_for_inference(self.model, dtype)
            self._load_weights(directory)

    def _load_weights(self, directory: Path) -> None:
        with Ranks.current().together(), reading(directory):
            weights = model_files.restore(self.model, directory, None)
        with reading(directory):
            weights.run()

    def _load(self, directory: Path, *, with_optimizer: bool) -> None:
        with Ranks.current().together(), reading(directory):
            saved = state_files.read(directory) if with_optimizer else None
            restores: list[Any] = [state.Restore(self.optimizer, saved)] if saved else []
            if self._awaits_weights:
                restores.insert(0, model_files.restore(self.model, self._awaits_weights, saved))
        with stored.loading_state(self.optimizer if saved else None), reading(directory):
            for each in restores:
                each.run()
        self._awaits_weights = None

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not isinstance(self.optimizer, OffloadOptimizer):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        directory = Path(checkpoint)
        self._verify(directory)
        with Ranks.current().together(), reading(directory):
            has_state, has_schedule = (
                state_files.exist(directory),
                paths.exists(directory / _SCHEDULER),
            )
            saved = state_files.load_pickle(directory / _SCHEDULER) if has_schedule else None
        # Before the optimizer's state, since some schedulers go on from the groups' last rates.
        if saved is not None:
            schedule.load(self.lr_scheduler, self.optimizer, saved)
        elif paths.exists(path := directory / _TRAINER_STATE):
            progress = transformers.TrainerState.load_from_json(str(path))
            schedule.replay(self.lr_scheduler, progress, self.args)
        self._load(directory, with_optimizer=has_state)
        if not has_state:
            warnings.warn(
                f"fastoffload: {deepspeed.why_no_state(directory)}, so Adam's moments start "
                "afresh. The schedule goes on from the checkpoint's step.",
                stacklevel=2,
            )

    def _load_best_model(self) -> None:
        directory = Path(self.state.best_model_checkpoint)
        checks.verify(directory, Ranks.current(), only_weights=True)
        self._load_weights(directory)
