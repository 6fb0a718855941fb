"""How many ranks this machine has, from the launcher: a model is often loaded before they meet."""

import os
import re

from fastoffload.errors import _warn_fallbacks

# torchrun and accelerate, DeepSpeed, Open MPI, MPICH and Intel MPI, MVAPICH. The inner launcher
# comes first, since srun or mpirun may start one torchrun on each machine.
_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def _slurm_count() -> int | None:
    """`2(x3),1` is two tasks on each of three nodes, then one. Only srun sets the variable."""
    node = _number("SLURM_NODEID") or 0
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    for tasks, repeats in runs:
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None


def local_rank_count() -> int:
    if count := next(filter(None, map(_number, _COUNTS)), None) or _slurm_count():
        return count
    world = _number("WORLD_SIZE") or 1
    if world == 1 or _number("LOCAL_RANK") is None:
        return 1
    _warn_fallbacks(
        f"the launcher did not say how many of the {world} ranks are on this machine, so loading "
        "divides host_memory among all of them. Set LOCAL_WORLD_SIZE to their number."
    )
    return world
