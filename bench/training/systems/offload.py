"""fastoffload, through its public interface only."""

import dataclasses
from typing import Any

import torch

import fastoffload

from .. import ranks
from ..clock import StepClock
from ..job import BETAS, EPSILON, WEIGHT_DECAY, Budget, Job
from ..model import DTYPES, build_device_batch, build_empty_model, build_model, load_model

_HOMES = ("gpu_bytes", "host_bytes", "swap_bytes")
_TRAFFIC = ("h2d_bytes", "d2h_bytes", "swap_read_bytes", "swap_write_bytes", "reduced_bytes")


def run(job: Job, budget: Budget, clock: StepClock) -> None:
    settings = {k: v for k, v in dataclasses.asdict(budget).items() if v is not None}
    settings["moments"] = job.moments
    if job.dtype == "fp16":
        settings["initial_loss_scale"] = job.loss_scale
    clock.note(settings=settings)
    if budget.gpu_memory and ranks.shares_a_card(job.ranks):
        ranks.hold_gpu_to(budget.gpu_memory)
    # The weights come from rank 0, and loading would spill the others' unused ones to swap.
    unused = build_empty_model(job) if ranks.RANK and not job.checkpoint else None

    def get_model() -> torch.nn.Module:
        clock.phase("load")
        return load_model(job) if job.checkpoint else unused or build_model(job)

    if job.loop == "manual":
        config = fastoffload.Config(**settings)
        with fastoffload.loading(config):
            model = get_model()
        _train_manually(model, job, config, clock)
        return

    # Importing Trainer takes seconds and RAM that the manual loop should not be charged.
    from .trainer import train

    fastoffload.enable(**settings)
    train(get_model(), job, clock, on_ready=lambda optimizer: _start(clock, optimizer))


def _start(clock: StepClock, optimizer: Any) -> None:
    def pick(names: tuple[str, ...]) -> dict[str, float]:
        return {name: value for name, value in optimizer.stats().items() if name in names}

    def waits() -> dict[str, float]:
        return {f"{cause}_wait_seconds": seconds for cause, seconds in optimizer.stalls().items()}

    clock.counters = lambda: pick(_TRAFFIC) | waits()
    clock.state = lambda: {"homes": pick(_HOMES), "stats": optimizer.stats(), "waits": waits()}
    clock.start()


def _train_manually(
    model: torch.nn.Module, job: Job, config: fastoffload.Config, clock: StepClock
) -> None:
    clock.phase("prepare")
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
