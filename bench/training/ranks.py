"""A child's place among its job's ranks, and the stand-in for GPUs that the machine lacks."""

import os
from typing import Any

import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK", "0"))
DEVICE = (
    torch.device("cuda", RANK % torch.cuda.device_count())
    if torch.cuda.is_available()
    else torch.device("cpu")
)


def shares_a_card(ranks: int) -> bool:
    return 0 < torch.cuda.device_count() < ranks


def join(ranks: int) -> None:
    """Start the process group, over loopback. Trainer takes one that exists."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if shares_a_card(ranks):
        # NCCL refuses two ranks on one card unless it takes them for different machines.
        os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_IB_DISABLE="1")
        _keep_barriers_on_this_card()
    # A file, unlike a port, cannot clash with another job. The ranks share TMPDIR.
    store = os.path.join(os.environ["TMPDIR"], "store")
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=RANK, world_size=ranks)


def leave() -> None:
    """Wait for the others, whose last collective would fail if this rank were gone."""
    if dist.is_initialized():
        dist.barrier(device_ids=[DEVICE.index] if DEVICE.type == "cuda" else None)


def hold_gpu_to(nbytes: int) -> None:
    """From now on, loading included, as a smaller card would."""
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction(min(nbytes / total, 1.0), DEVICE)


def _keep_barriers_on_this_card() -> None:
    """Accelerate's barrier names the card of LOCAL_RANK, which is not there."""
    barrier = dist.barrier

    def on_this_card(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device_ids"):
            kwargs["device_ids"] = [DEVICE.index]
        return barrier(*args, **kwargs)

    dist.barrier = on_this_card
