"""DeepSpeed ZeRO offload: pinned memory, overlapped copies and its own CPU Adam on every core."""

import math
from pathlib import Path
from typing import Any

import deepspeed

from ..clock import StepClock
from ..job import BETAS, EPSILON, WEIGHT_DECAY, Budget, Job
from ..model import build_device_batch, build_model
from ..ranks import DEVICE
from .single_rank import init_process_group

_IN_RAM = {"device": "cpu", "pin_memory": DEVICE.type == "cuda"}
# Enough that little of the pipeline is its first read and its last write, which overlap nothing.
_SUB_GROUP_COUNT = 16
# Weight, gradient and two moments, of a sub-group being read, one updated and one being written.
_SWAP_BUFFER_COUNT = 3 * 4
_AIO = {
    "block_size": 1 << 20,
    "queue_depth": 32,
    "intra_op_parallelism": 4,
    "single_submit": False,
    "overlap_events": True,
}


def run_stage2(job: Job, budget: Budget, clock: StepClock) -> None:
    _run(job, clock, {"stage": 2})


def run_stage3(job: Job, budget: Budget, clock: StepClock) -> None:
    _run(job, clock, _stage3(job) | {"offload_param": _IN_RAM})


def run_stage3_on_disk(job: Job, budget: Budget, clock: StepClock) -> None:
    """The weights stay on the GPU. Master weights, moments and gradients go to the disk."""
    on_disk = _IN_RAM | {
        "device": "nvme",
        "nvme_path": budget.swap_dir,
        "buffer_count": _SWAP_BUFFER_COUNT,
        "pipeline_read": True,
        "pipeline_write": True,
    }
    zero = {
        "offload_optimizer": on_disk,
        "sub_group_size": job.shape.parameters // _SUB_GROUP_COUNT,
    }
    clock.counters = _disk_traffic
    _run(job, clock, _stage3(job) | zero, aio=_AIO)


def _stage3(job: Job) -> dict[str, Any]:
    # A whole layer ahead, where the default is a fixed count that large layers exceed.
    return {"stage": 3, "stage3_prefetch_bucket_size": max(job.shape.layer_parameters, 50_000_000)}


def _disk_traffic() -> dict[str, float]:
    """As the kernel counts it for this process, if it does."""
    path = Path("/proc/self/io")
    lines = path.read_text().splitlines() if path.exists() else []
    counts = dict(line.split(": ") for line in lines)
    return {f"swap_{name}": int(counts.get(name, 0)) for name in ("read_bytes", "write_bytes")}


def _config(job: Job, zero: dict[str, Any]) -> dict[str, Any]:
    precision: dict[str, Any] = {"enabled": True}
    if job.dtype == "fp16":
        precision |= {"initial_scale_power": round(math.log2(job.loss_scale)), "hysteresis": 1}
    return {
        "train_micro_batch_size_per_gpu": job.batch,
        "gradient_accumulation_steps": job.accumulate,
        "gradient_clipping": job.clip,
        job.dtype: precision,
        "optimizer": {
            "type": "AdamW",
            "params": {
                "lr": job.learning_rate,
                "betas": list(BETAS),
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


def _run(job: Job, clock: StepClock, zero: dict[str, Any], **sections: Any) -> None:
    config = _config(job, zero) | sections
    clock.note(deepspeed=deepspeed.__version__, settings=config)
    init_process_group("nccl")
    clock.phase("load")
    with DEVICE:
        model = build_model(job)
    if job.loop == "trainer":
        from .trainer import train  # The manual loop should not be charged for importing it.

        train(model, job, clock, lambda optimizer: _start(clock, optimizer), deepspeed=config)
        return

    clock.phase("prepare")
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


def _start(clock: StepClock, wrapper: Any) -> None:
    """Fails if Trainer has left DeepSpeed out, so that stock AdamW cannot pass for it."""
    zero = wrapper.optimizer
    clock.note(optimizers=[type(zero).__name__, type(zero.optimizer).__name__])
    clock.start()
