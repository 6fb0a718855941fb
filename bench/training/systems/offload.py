"""fastoffload, through its public interface, except to end a timeline early."""

import json
from pathlib import Path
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
    settings: dict[str, Any] = budget.settings | {"moments": job.moments}
    if job.dtype == "fp16":
        settings.setdefault("initial_loss_scale", job.loss_scale)
    clock.note(settings=settings)
    if budget.gpu_memory and ranks.shares_a_card(job.ranks):
        ranks.hold_gpu_to(budget.gpu_memory)
    # The weights come from rank 0, and loading would spill the others' unused ones to swap.
    unused = build_empty_model(job) if ranks.RANK and not job.checkpoint else None

    def get_model() -> torch.nn.Module:
        clock.phase("load")
        return load_model(job) if job.checkpoint else unused or build_model(job)

    config = fastoffload.Config(**settings)
    if job.loop == "manual":
        with fastoffload.loading(config):
            model = get_model()
        _train_manually(model, job, config, clock)
        return

    # Importing Trainer takes seconds and RAM that the manual loop should not be charged.
    from .trainer import train

    fastoffload.enable(config)
    model = get_model()
    # Trainer says when a step has one micro-batch, and RAM then takes state before gradients.
    prepared = _prepare(model, job, config, clock) if job.state_on_disk else None
    train(model, job, clock, lambda ready: _start(clock, ready, config), optimizer=prepared)


def _prepare(
    model: torch.nn.Module, job: Job, config: fastoffload.Config, clock: StepClock
) -> fastoffload.OffloadOptimizer:
    clock.phase("prepare")
    adam = torch.optim.AdamW(model.parameters(), job.learning_rate, BETAS, EPSILON, WEIGHT_DECAY)
    return fastoffload.prepare(model, adam, config, dtype=DTYPES[job.dtype])[1]


def _start(clock: StepClock, optimizer: Any, config: fastoffload.Config) -> None:
    def pick(names: tuple[str, ...]) -> dict[str, float]:
        return {name: value for name, value in optimizer.stats().items() if name in names}

    def waits() -> dict[str, float]:
        return {f"{cause}_wait_seconds": seconds for cause, seconds in optimizer.stalls().items()}

    clock.counters = lambda: pick(_TRAFFIC) | waits()
    clock.state = lambda: {"homes": pick(_HOMES), "stats": optimizer.stats(), "waits": waits()}
    if config.timeline and ranks.RANK == 0:
        path = Path(config.timeline)
        clock.after_steps = lambda: clock.note(timeline=_end_timeline(optimizer, path))
    clock.start()


def _end_timeline(optimizer: Any, path: Path) -> list[str]:
    """Its summary. It would end by itself only after six updates or at an orderly exit."""
    try:
        timeline = optimizer._engine.weights.timeline
        timeline.end_step()
        timeline.finish()
        return list(json.loads(path.read_text())["metadata"]["summary"])
    except Exception as error:  # The steps are worth more than their trace.
        return [f"No timeline: {error!r}"]


def _train_manually(
    model: torch.nn.Module, job: Job, config: fastoffload.Config, clock: StepClock
) -> None:
    optimizer = _prepare(model, job, config, clock)
    batch = build_device_batch(job)

    _start(clock, optimizer, config)
    while True:
        loss = model(**batch).loss
        optimizer.scale(loss).backward()
        if not clock.end_backward(loss):
            return
        optimizer.clip_grad_norm_(job.clip)
        optimizer.step()
        clock.end_update(applied=not optimizer.step_was_skipped)
        optimizer.zero_grad()
