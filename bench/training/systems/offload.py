"""fastoffload, through its public interface only."""

import dataclasses
from typing import Any

import torch

import fastoffload

from ..clock import StepClock
from ..job import BETAS, EPSILON, WEIGHT_DECAY, Budget, Job
from ..model import DTYPES, build_device_batch, build_model

_HOMES = ("gpu_bytes", "host_bytes", "swap_bytes")
_TRAFFIC = ("h2d_bytes", "d2h_bytes", "swap_read_bytes", "swap_write_bytes")


def run(job: Job, budget: Budget, clock: StepClock) -> None:
    settings = {k: v for k, v in dataclasses.asdict(budget).items() if v is not None}
    if job.dtype == "fp16":
        settings["initial_loss_scale"] = job.loss_scale
    clock.note(settings=settings)
    if job.loop == "manual":
        _train_manually(job, fastoffload.Config(**settings), clock)
        return

    # Importing Trainer takes seconds and RAM that the manual loop should not be charged.
    from .trainer import train

    fastoffload.enable(**settings)
    train(job, clock, on_ready=lambda optimizer: _start(clock, optimizer))


def _start(clock: StepClock, optimizer: Any) -> None:
    def pick(names: tuple[str, ...]) -> dict[str, int]:
        stats = optimizer.stats()
        return {name: stats[name] for name in names}

    clock.note(homes=pick(_HOMES))
    clock.counters = lambda: pick(_TRAFFIC)
    clock.start()


def _train_manually(job: Job, config: fastoffload.Config, clock: StepClock) -> None:
    with fastoffload.loading(config):
        model: torch.nn.Module = build_model(job)
    adam = torch.optim.AdamW(model.parameters(), job.learning_rate, BETAS, EPSILON, WEIGHT_DECAY)
    model, optimizer = fastoffload.prepare(model, adam, config, dtype=DTYPES[job.dtype])
    batch = build_device_batch(job)

    _start(clock, optimizer)
    while True:
        loss = model(**batch).loss
        optimizer.scale(loss).backward()
        if not clock.end_backward(loss):
            return
        optimizer.clip_grad_norm_(job.clip)
        optimizer.step()
        clock.end_update(applied=not optimizer.step_was_skipped)
        optimizer.zero_grad()
