"""DeepSpeed under Trainer: pinned memory, overlapped copies and its own CPU Adam on every core."""

import tempfile
from typing import Any

import torch
import transformers

from ..clock import StepClock
from ..jobs import Job
from ..model import DEVICE, GPUS, build, build_empty
from ..trainer import train

_IN_RAM = {"device": "cpu", "pin_memory": bool(GPUS)}
_AIO = {"block_size": 1 << 20, "queue_depth": 32, "intra_op_parallelism": 4}


def run_stage2(job: Job, clock: StepClock) -> None:
    _run(job, clock, {"stage": 2})


def run_stage3(job: Job, clock: StepClock) -> None:
    _run(job, clock, _stage3(job) | {"offload_param": _IN_RAM})


def run_reflow(job: Job, clock: StepClock) -> None:
    """The update overlaps backward. These are the faster of the two sets of sizes tried."""
    sizes = {"sub_group_size": 10**9, "reduce_bucket_size": min(_parameters(job), 2 * 10**8)}
    _run(job, clock, _stage3(job) | sizes | {"reflow": {}})


def run_stage3_nvme(job: Job, clock: StepClock) -> None:
    """The weights stay on the GPU. Master weights, moments and gradients go to the disk."""
    with tempfile.TemporaryDirectory(dir=job.settings["swap_dir"]) as folder:
        # Four arrays each, of a sub-group that is being read, one updated and one being written.
        pipeline = {"buffer_count": 3 * 4, "pipeline_read": True, "pipeline_write": True}
        on_disk = _IN_RAM | pipeline | {"device": "nvme", "nvme_path": folder}
        # Many sub-groups, since the first read and the last write overlap nothing.
        zero = {"offload_optimizer": on_disk, "sub_group_size": _parameters(job) // 16}
        _run(job, clock, _stage3(job) | zero, aio=_AIO)


def _parameters(job: Job) -> int:
    with torch.device("meta"):
        return int(build_empty(job).num_parameters())


def _stage3(job: Job) -> dict[str, Any]:
    # A whole layer of the reference job ahead, which is more than the default.
    return {"stage": 3, "stage3_prefetch_bucket_size": min(_parameters(job), 10**8)}


def _run(job: Job, clock: StepClock, zero: dict[str, Any], **sections: Any) -> None:
    precision: dict[str, Any] = {"enabled": True}
    if job.dtype == "fp16":
        precision |= {"initial_scale_power": 10, "hysteresis": 1}
    config = sections | {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        job.dtype: precision,
        "optimizer": {
            "type": "AdamW",
            "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
        },
        "zero_optimization": {
            "offload_optimizer": _IN_RAM,
            "overlap_comm": True,
            "contiguous_gradients": True,
            # DeepSpeed's default, but never more than there is to reduce.
            "reduce_bucket_size": min(_parameters(job), 5 * 10**8),
            **zero,
        },
    }
    with DEVICE:
        model = build(job)
    if not GPUS:  # use_cpu would turn DeepSpeed off, and without it bf16 is refused.
        vars(transformers.training_args)["is_torch_bf16_gpu_available"] = lambda: True
    trainer = train(model, job, clock, deepspeed=config, use_cpu=False)
    # Fails if Trainer has left DeepSpeed out, so that stock AdamW cannot pass for it.
    optimizer = trainer.model_wrapped.optimizer
    print(f"DeepSpeed ran {type(optimizer).__name__} with {type(optimizer.optimizer).__name__}.")
