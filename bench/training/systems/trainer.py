"""The job under transformers' stock Trainer, timed from a callback."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from ..clock import MAX_SKIPPED_STEPS, StepClock
from ..job import BETAS, EPSILON, WEIGHT_DECAY, Job
from ..model import build_tokens
from ..ranks import DEVICE


class _Finished(Exception):
    """Trainer's own way to stop would run one more update first."""


class _Timing(transformers.TrainerCallback):
    def __init__(self, clock: StepClock, on_ready: Callable[[Any], None]) -> None:
        self.loss = torch.tensor(torch.nan)
        self._clock = clock
        self._on_ready = on_ready
        self._eval_losses: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._on_ready(kwargs["optimizer"])

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if not self._clock.end_backward(self.loss):
            raise _Finished

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._clock.end_update(applied=not kwargs["optimizer"].step_was_skipped)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_evaluate:
            self._clock.phase("eval")

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._eval_losses.append(kwargs["metrics"]["eval_loss"])
        self._clock.note(eval_losses=self._eval_losses)
        self._clock.phase("step")


def train(
    model: torch.nn.Module, job: Job, clock: StepClock, on_ready: Callable[[Any], None]
) -> None:
    """Train until `clock` has its steps. `on_ready` gets the optimizer, and starts the clock."""
    clock.phase("prepare")
    timing = _Timing(clock, on_ready)

    class Trainer(transformers.Trainer):
        def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            timing.loss = super().training_step(*args, **kwargs)
            return timing.loss

    # An epoch is one batch, so every step sees the same rows however they are shuffled.
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in build_tokens(job)]
    # The supervisor removes TMPDIR, which the ranks share.
    folder = Path(tempfile.gettempdir(), "trained")
    trainer = Trainer(
        model, _arguments(job, folder), train_dataset=rows, eval_dataset=rows, callbacks=[timing]
    )
    with contextlib.suppress(_Finished):
        trainer.train()
    if job.save:
        clock.phase("save")
        trainer.save_model()
        trainer.accelerator.wait_for_everyone()
        clock.note(saved_bytes=sum(file.stat().st_size for file in folder.glob("*.safetensors")))


def _arguments(job: Job, folder: Path) -> transformers.TrainingArguments:
    return transformers.TrainingArguments(
        output_dir=str(folder),
        use_cpu=DEVICE.type == "cpu",
        bf16=job.dtype == "bf16",
        fp16=job.dtype == "fp16",
        per_device_train_batch_size=job.batch,
        per_device_eval_batch_size=job.batch,
        max_steps=job.warmup + job.steps + MAX_SKIPPED_STEPS + 2,
        learning_rate=job.learning_rate,
        lr_scheduler_type="constant",
        adam_beta1=BETAS[0],
        adam_beta2=BETAS[1],
        adam_epsilon=EPSILON,
        weight_decay=WEIGHT_DECAY,
        max_grad_norm=job.clip,
        seed=job.seed,
        eval_strategy="steps" if job.evaluate else "no",
        eval_steps=1,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
