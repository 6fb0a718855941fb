"""The job under transformers' stock Trainer, timed from a callback."""

import contextlib
import itertools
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
    def __init__(
        self, clock: StepClock, on_ready: Callable[[Any], None], *, updates_in_backward: bool
    ) -> None:
        self.losses: list[torch.Tensor] = []  # Each micro-batch's share of the step's.
        self._clock = clock
        self._on_ready = on_ready
        self._updates_in_backward = updates_in_backward
        self._has_updated = False
        self._eval_losses: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._on_ready(kwargs["optimizer"])

    def on_epoch_begin(self, args: Any, *others: Any, **kwargs: Any) -> None:
        args.gradient_accumulation_steps = self._clock.micro_batches

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self._updates_in_backward:
            self._end_update(kwargs["optimizer"])
        if len(self.losses) != (wanted := self._clock.micro_batches):
            raise RuntimeError(f"Trainer ran {len(self.losses)} micro-batches, not {wanted}")
        loss, self.losses = torch.stack(self.losses).sum(), []
        if not self._clock.end_backward(loss):
            raise _Finished

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if not self._updates_in_backward:
            self._end_update(kwargs["optimizer"])

    def _end_update(self, optimizer: Any) -> None:
        self._clock.end_update(applied=not optimizer.step_was_skipped)
        # Waiting for an update would lengthen its step, so only a step of the warm-up may.
        if not self._has_updated and (self._clock.warmup or self._updates_in_backward):
            if hasattr(optimizer, "synchronize"):
                optimizer.synchronize()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            self._clock.end_first_step()
        self._has_updated = True

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_evaluate:
            self._clock.phase("eval")

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._eval_losses.append(kwargs["metrics"]["eval_loss"])
        self._clock.note(eval_losses=self._eval_losses)
        self._clock.phase("step")


def train(
    model: torch.nn.Module,
    job: Job,
    clock: StepClock,
    on_ready: Callable[[Any], None],
    *,
    optimizer: torch.optim.Optimizer | None = None,
    deepspeed: dict[str, Any] | None = None,
) -> None:
    """Train until `clock` has its steps. `on_ready` gets the optimizer, and starts the clock."""
    clock.phase("prepare")
    timing = _Timing(clock, on_ready, updates_in_backward=deepspeed is not None)
    if deepspeed is not None:  # Its first pass already holds an update.
        clock.warmup = max(clock.warmup - 1, 0)

    # An epoch is one step, so every step sees the same rows however they are shuffled. If the
    # steps have two lengths, Trainer is built for the longer, and the shorter ends its epoch early.
    longest = max(job.accumulate, job.then_accumulate)
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in build_tokens(job)]
    epoch = list(itertools.islice(itertools.cycle(rows), longest * job.ranks * job.batch))
    # The supervisor removes TMPDIR, which the ranks share.
    folder = Path(tempfile.gettempdir(), "trained")
    trainer = transformers.Trainer(
        model,
        _arguments(job, folder, longest, deepspeed),
        train_dataset=epoch,
        eval_dataset=rows[: job.ranks * job.batch],
        callbacks=[timing],
        optimizers=(optimizer, None),
    )
    # Not in an override of training_step, beside which groups would not turn themselves on.
    backward = trainer.accelerator.backward

    def recording_backward(loss: torch.Tensor, **kwargs: Any) -> None:
        timing.losses.append(loss.detach())
        backward(loss, **kwargs)

    trainer.accelerator.backward = recording_backward
    with contextlib.suppress(_Finished):
        trainer.train()
    if job.save:
        clock.phase("save")
        trainer.save_model()
        trainer.accelerator.wait_for_everyone()
        clock.note(saved_bytes=sum(file.stat().st_size for file in folder.glob("*.safetensors")))


def _arguments(
    job: Job, folder: Path, accumulate: int, deepspeed: dict[str, Any] | None
) -> transformers.TrainingArguments:
    if DEVICE.type == "cpu" and deepspeed is not None:  # Or bf16 is refused without use_cpu.
        vars(transformers.training_args)["is_torch_bf16_gpu_available"] = lambda: True
    return transformers.TrainingArguments(
        output_dir=str(folder),
        use_cpu=DEVICE.type == "cpu" and deepspeed is None,  # It would turn DeepSpeed off.
        deepspeed=deepspeed,
        gradient_accumulation_steps=accumulate,
        bf16=job.dtype == "bf16",
        fp16=job.dtype == "fp16",
        per_device_train_batch_size=job.batch,
        per_device_eval_batch_size=job.batch,
        max_steps=job.warmup + job.steps + job.then_steps + MAX_SKIPPED_STEPS + 2,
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
