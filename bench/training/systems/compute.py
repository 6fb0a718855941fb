"""Forward and backward with everything on the GPU and no optimizer: what no engine can avoid."""

import time

import torch

from ..clock import StepClock
from ..jobs import Job
from ..model import DEVICE, DTYPES, GPUS, build, for_training, micro_batches


def run(job: Job, clock: StepClock) -> None:
    with DEVICE:
        model = for_training(build(job), job)
    model.forward = torch.autocast(DEVICE.type, DTYPES[job.dtype])(model.forward)  # As Trainer's.
    batches = micro_batches(job)
    if job.ranks > 1:  # Ranks that share a card have no room for gradients.
        _drop_gradients(model)

    clock.start(model)
    wants_more = True
    while wants_more:
        if job.evaluate:
            with torch.no_grad():
                model(**batches[0])
        losses = []
        for batch in batches:
            loss = model(**batch).loss
            loss.backward()
            losses.append(loss.detach())
        model.zero_grad()
        wants_more = clock.end_backward(torch.stack(losses).mean())
    _measure_one_pass(model, batches, clock)


def _drop_gradients(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))


def _measure_one_pass(
    model: torch.nn.Module, batches: list[dict[str, torch.Tensor]], clock: StepClock
) -> None:
    """Backward's time, and the peak beyond the weights when no finished gradient is kept."""
    _drop_gradients(model)
    if GPUS:
        torch.cuda.reset_peak_memory_stats()
    loss = model(**batches[0]).loss
    loss.item()
    start = time.perf_counter()
    loss.backward()
    loss.item()
    clock.record.backward_seconds = len(batches) * (time.perf_counter() - start)
    if GPUS:
        weights = sum(parameter.nbytes for parameter in model.parameters())
        clock.record.activation_nbytes = torch.cuda.max_memory_allocated() - weights
