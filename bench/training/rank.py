"""One rank of one system: `python -m bench.training.rank SYSTEM JOB_AS_JSON RECORD_FILE`."""

import ctypes
import faulthandler
import importlib.metadata
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .clock import StepClock
from .jobs import Job
from .model import DEVICE, GPUS, RANK
from .systems import DEEPSPEED, ONE_RANK_ONLY, SYSTEMS, WRITER

_PR_SET_PDEATHSIG = 1


def _join_group(ranks: int, store: Path, gpu_backend: str) -> None:
    """Over loopback. Trainer takes a group that exists."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # As torchrun sets them. The port is never opened, since a file cannot clash with another job.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    os.environ.update(RANK=str(RANK), LOCAL_RANK=str(RANK))
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    if 0 < GPUS < ranks:
        _share_the_card()
    backend = gpu_backend if GPUS else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=RANK, world_size=ranks)


def _share_the_card() -> None:
    # NCCL refuses two ranks on one card unless it takes them for different machines.
    os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_IB_DISABLE="1")
    # The ranks' kernels take turns on the card, and each turn moves one buffer.
    os.environ.update(NCCL_BUFFSIZE=str(16 << 20), NCCL_SOCKET_NTHREADS="2")
    barrier = dist.barrier

    def on_this_card(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device_ids"):  # Accelerate names the card of LOCAL_RANK, which is not there.
            kwargs["device_ids"] = [DEVICE.index]
        return barrier(*args, **kwargs)

    dist.barrier = on_this_card


def _pose_as_volta() -> None:
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    vars(torch.cuda)["get_device_capability"] = lambda device=None: (7, 0)


def _run(label: str, job: Job, path: Path) -> None:
    system, clock = label.partition(":")[0], StepClock(job, label, path)
    libraries = ["torch", "transformers", *["deepspeed"] * (system in DEEPSPEED)]
    clock.record.versions = [f"{name} {importlib.metadata.version(name)}" for name in libraries]
    if GPUS:
        torch.cuda.set_device(DEVICE)
        card = torch.cuda.get_device_properties(DEVICE)
        clock.record.gpus, clock.record.gpu_nbytes = [card.name] * GPUS, card.total_memory
    if job.deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if job.volta:
        _pose_as_volta()
    if job.ranks > 1 or system in ONE_RANK_ONLY:
        backend = "cpu:gloo,cuda:nccl" if system == "fsdp2" else "nccl"
        _join_group(job.ranks, path.with_name("store"), backend)
    if system not in DEEPSPEED:  # Accelerate would import it, at a cost in RAM and seconds.
        sys.modules["deepspeed"] = None  # type: ignore[assignment]
    module, function = (SYSTEMS | WRITER)[system].split(".")
    run = getattr(importlib.import_module(f".systems.{module}", __package__), function)
    clock.phase("load")
    run(job, clock)
    if job.ranks > 1:  # The others' last collective would fail if this rank were gone.
        dist.barrier(device_ids=[DEVICE.index] if GPUS else None)
    clock.phase("done")


def main(label: str, request: str, path: str) -> None:
    job, status = Job(**json.loads(request)), 0
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    faulthandler.enable()
    faulthandler.dump_traceback_later(job.timeout, exit=True)
    try:
        _run(label, job, Path(path))
    except Exception:
        traceback.print_exc()
        status = 1
    # The kernel frees 100 GiB sooner than the libraries' destructors do, and cannot hang in them.
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
