"""fastoffload, turned on as a script would."""

import importlib
import os

import torch
import transformers

import fastoffload

from ..clock import StepClock
from ..jobs import GIB, Job
from ..model import DEVICE, DTYPES, GPUS, RANK, SCRATCH, build, build_empty, draw
from ..trainer import train
from . import example

_CHECKPOINT = SCRATCH / "checkpoint"


def _never(*_: object) -> bool:
    return False


def run(job: Job, clock: StepClock) -> None:
    # A low first scale, so that a short run in fp16 does not spend its steps finding one.
    settings = {"initial_loss_scale": "1024"}
    if job.gpu_cap:
        settings["gpu_memory"] = f"{job.gpu_cap}GiB"
    if job.gpu_cap and GPUS:  # From now on, loading included, as on a smaller card.
        share = job.gpu_cap * GIB / clock.record.gpu_nbytes
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), DEVICE)
    # As variables, which reach an example's own call of enable() too.
    for name, value in (settings | job.settings).items():
        os.environ[f"FASTOFFLOAD_{name.upper()}"] = value
    if not job.peers:
        vars(importlib.import_module("fastoffload._store.shared.gpu_memory"))["works"] = _never
    if job.script:
        example.run(job, clock)
        return

    # The weights come from rank 0, but enable() would count a copy for each rank, or swap it.
    is_swapped = RANK == 0 and "swap_dir" in job.settings
    empty = None if job.load or is_swapped else build_empty(job)
    fastoffload.enable()
    if job.load:
        model = transformers.AutoModelForCausalLM.from_pretrained(_CHECKPOINT)
    else:
        model = empty or build_empty(job)
        if RANK == 0:
            draw(model, DTYPES[job.dtype])
    train(model, job, clock)


def write_checkpoint(job: Job, clock: StepClock) -> None:
    build(job).save_pretrained(_CHECKPOINT, max_shard_size="2GB")
    os.sync()  # Or the disk would still be busy with it while the job is measured.
