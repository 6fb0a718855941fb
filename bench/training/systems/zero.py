"""DeepSpeed ZeRO offload: pinned memory, overlapped copies and its own CPU Adam on every core."""

import math
from typing import Any

import deepspeed

from ..clock import StepClock
from ..job import BETAS, EPSILON, WEIGHT_DECAY, Budget, Job
from ..model import build_device_batch, build_model
from ..ranks import DEVICE
from .single_rank import init_process_group

_IN_RAM = {"device": "cpu", "pin_memory": DEVICE.type == "cuda"}


def run_stage2(job: Job, budget: Budget, clock: StepClock) -> None:
    _run(job, clock, {"stage": 2})


def run_stage3(job: Job, budget: Budget, clock: StepClock) -> None:
    zero = {
        "stage": 3,
        "offload_param": _IN_RAM,
        # A whole layer ahead, where the default is a fixed count that large layers exceed.
        "stage3_prefetch_bucket_size": max(job.shape.layer_parameters, 50_000_000),
    }
    _run(job, clock, zero)


def _config(job: Job, zero: dict[str, Any]) -> dict[str, Any]:
    precision: dict[str, Any] = {"enabled": True}
    if job.dtype == "fp16":
        precision |= {"initial_scale_power": round(math.log2(job.loss_scale)), "hysteresis": 1}
    return {
        "train_micro_batch_size_per_gpu": job.batch,
        "gradient_clipping": job.clip,
        job.dtype: precision,
        "optimizer": {
            "type": "AdamW",
            "params": {
                "lr": job.learning_rate,
                "betas": BETAS,
                "eps": EPSILON,
                "weight_decay": WEIGHT_DECAY,
            },
        },
        "zero_optimization": {
            "offload_optimizer": _IN_RAM,
            "overlap_comm": True,
            "contiguous_gradients": True,
            # DeepSpeed's default, but never more than there is to reduce.
            "reduce_bucket_size": min(job.shape.parameters, 500_000_000),
            **zero,
        },
    }


def _run(job: Job, clock: StepClock, zero: dict[str, Any]) -> None:
    config = _config(job, zero)
    clock.note(deepspeed=deepspeed.__version__, settings=config)
    init_process_group("nccl")
    with DEVICE:
        model = build_model(job)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    batch = build_device_batch(job)

    clock.start()
    while True:
        loss = engine(**batch).loss
        engine.backward(loss)
        if not clock.end_backward(loss):
            return
        engine.step()
        clock.end_update(applied=engine.was_step_applied())
