"""The job under transformers' stock Trainer, timed from a callback."""

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers

from ..clock import MAX_SKIPPED_STEPS, StepClock
from ..job import BETAS, EPSILON, WEIGHT_DECAY, Job
from ..model import DEVICE, build_batch, build_model


class _Finished(Exception):
    """Trainer's own way to stop would run one more update first."""


class _Timing(transformers.TrainerCallback):
    def __init__(self, clock: StepClock, on_ready: Callable[[Any], None]) -> None:
        self._clock = clock
        self._on_ready = on_ready
        self._loss = torch.tensor(torch.nan)

    def keep_loss(self, module: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        self._loss = outputs.loss.detach()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._on_ready(kwargs["optimizer"])

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if not self._clock.end_backward(self._loss):
            raise _Finished

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._clock.end_update(applied=not kwargs["optimizer"].step_was_skipped)


def train(job: Job, clock: StepClock, on_ready: Callable[[Any], None]) -> None:
    """Train until `clock` has its steps. `on_ready` gets the optimizer, and starts the clock."""
    model = build_model(job)
    timing = _Timing(clock, on_ready)
    model.register_forward_hook(timing.keep_loss)
    arguments = transformers.TrainingArguments(
        output_dir=tempfile.mkdtemp(),
        use_cpu=DEVICE.type == "cpu",
        bf16=job.dtype == "bf16",
        fp16=job.dtype == "fp16",
        per_device_train_batch_size=job.batch,
        max_steps=job.warmup + job.steps + MAX_SKIPPED_STEPS + 2,
        learning_rate=job.learning_rate,
        lr_scheduler_type="constant",
        adam_beta1=BETAS[0],
        adam_beta2=BETAS[1],
        adam_epsilon=EPSILON,
        weight_decay=WEIGHT_DECAY,
        max_grad_norm=job.clip,
        seed=job.seed,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    # An epoch is one batch, so every step sees the same rows however they are shuffled.
    batch = build_batch(job)
    rows = [{name: tensor[row] for name, tensor in batch.items()} for row in range(job.batch)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[timing])
    with contextlib.suppress(_Finished):
        trainer.train()
