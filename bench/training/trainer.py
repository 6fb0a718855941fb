"""The job under transformers' Trainer, timed from a callback."""

import contextlib
from typing import Any

import torch
import transformers

from .clock import MOST_SKIPPED_STEPS, StepClock
from .jobs import Job
from .model import GPUS, SCRATCH, for_training, tokens_of


class _Finished(Exception):
    """Trainer's own way to stop would run one more update first."""


class Timing(transformers.TrainerCallback):
    """Joins `trainer`. If it `interrupts`, it raises once the clock has its steps."""

    def __init__(self, trainer: Any, clock: StepClock, *, interrupts: bool) -> None:
        self._clock, self._interrupts = clock, interrupts
        self._losses: list[torch.Tensor] = []  # Each micro-batch's share of the step's.
        # Not in an override of training_step, beside which micro-batches would form no groups.
        self._backward, trainer.accelerator.backward = trainer.accelerator.backward, self._record
        trainer.add_callback(self)

    def _record(self, loss: torch.Tensor, **kwargs: Any) -> None:
        self._losses.append(loss.detach())
        self._backward(loss, **kwargs)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._clock.start(kwargs["model"], kwargs["optimizer"])

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        loss, self._losses = torch.stack(self._losses).sum(), []
        wants_more = self._clock.end_backward(loss, skipped=kwargs["optimizer"].step_was_skipped)
        if self._interrupts and not wants_more:
            raise _Finished


def arguments_of(job: Job) -> dict[str, Any]:
    return {
        "output_dir": str(SCRATCH / "trained"),
        "use_cpu": not GPUS,
        "bf16": job.dtype == "bf16",
        "fp16": job.dtype == "fp16",
        "per_device_train_batch_size": job.batch,
        "gradient_accumulation_steps": job.accumulate,
        "learning_rate": job.learning_rate,
        "lr_scheduler_type": "constant",
        "max_grad_norm": job.clip,
        "report_to": "none",
        "disable_tqdm": True,
    }


def train(model: Any, job: Job, clock: StepClock, **overrides: Any) -> Any:
    """Until `clock` has its steps. Returns the trainer."""
    clock.phase("prepare")
    arguments = transformers.TrainingArguments(
        **arguments_of(job) | overrides,
        max_steps=job.warmup + job.steps + MOST_SKIPPED_STEPS + 2,
        per_device_eval_batch_size=job.batch,
        eval_strategy="steps" if job.evaluate else "no",
        eval_steps=1,
        save_strategy="no",
        logging_strategy="no",
    )
    # An epoch is one step, so every step sees the same rows however they are shuffled.
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in tokens_of(job)]
    model, one_batch = for_training(model, job), rows[: job.ranks * job.batch]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=one_batch)
    Timing(trainer, clock, interrupts=True)
    with contextlib.suppress(_Finished):
        trainer.train()
    if job.save:
        clock.phase("save")
        trainer.save_model()
    return trainer
