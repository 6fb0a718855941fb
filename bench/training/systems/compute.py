"""Forward and backward with everything on the GPU and no optimizer: what no engine can avoid."""

import time

import torch

from ..clock import StepClock
from ..job import Budget, Job
from ..model import DTYPES, build_device_batch, build_model
from ..ranks import DEVICE
from . import reduction


def run(job: Job, budget: Budget, clock: StepClock) -> None:
    clock.phase("load")
    with DEVICE:
        model = build_model(job)
    if job.loop == "trainer":  # Its autocast keeps more activations.
        model.forward = torch.autocast(DEVICE.type, DTYPES[job.dtype])(model.forward)
    batches = [build_device_batch(job, index) for index in range(job.accumulate)]
    batch = batches[0]
    scale = job.loss_scale if job.dtype == "fp16" else 1.0
    if job.ranks > 1:
        _drop_gradients(model)  # Ranks that share a card have no room for them.
        clock.note(reduction_gb_per_s=reduction.measure(job))

    clock.warmup = max(job.warmup, 1)
    clock.start()
    while True:
        if job.evaluate:
            with torch.no_grad():
                model(**batch)
        losses = []
        for each in batches:
            loss = model(**each).loss
            (loss * scale).backward()
            losses.append(loss.detach())
        model.zero_grad()
        if not clock.end_backward(torch.stack(losses).mean()):
            break

    backward_seconds = min(_time_backward(model, batch, scale) for _ in range(2))
    clock.note(backward_seconds=job.accumulate * backward_seconds)
    clock.note(activation_bytes=_activation_peak(model, batch) if DEVICE.type == "cuda" else 0)


def _drop_gradients(model: torch.nn.Module) -> None:
    def drop(parameter: torch.Tensor) -> None:
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(drop)


def _time_backward(model: torch.nn.Module, batch: dict[str, torch.Tensor], scale: float) -> float:
    loss = model(**batch).loss * scale
    loss.item()
    start = time.perf_counter()
    loss.backward()
    loss.item()
    seconds = time.perf_counter() - start
    model.zero_grad()
    return seconds


def _activation_peak(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> int:
    """The most GPU memory in use beyond the weights, when no finished gradient is kept.

    Activations peak when backward starts and gradients when it ends, so subtracting the gradients
    from an ordinary pass's peak would give almost nothing.
    """
    _drop_gradients(model)
    torch.cuda.reset_peak_memory_stats()
    model(**batch).loss.backward()
    return torch.cuda.max_memory_allocated() - sum(p.nbytes for p in model.parameters())
