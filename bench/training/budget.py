"""fastoffload's budget where the command line leaves it open, from what ran before it."""

import dataclasses
import os
from typing import Any

from .floor import GRADIENT, STATE, WEIGHT
from .job import Budget, Job
from .progress import Result
from .shapes import SHAPES
from .sizes import MIB, gib

# The kernel and the GPU driver each keep about 8 bytes for every pinned 4 KiB page.
_PAGE_RECORD_SHARE = 16 / 4096
# The compute run imports neither Trainer nor the engine, and starts none of its threads.
_LIBRARY_NBYTES = 384 * MIB
# On several ranks the engine has process groups of its own, and each rank maps the shared weights.
_RANK_NBYTES = 256 * MIB
# torch's allocator splits its blocks, so it reserves more than it hands out.
_FRAGMENTATION_SHARE = 0.15
_FRAGMENTATION_NBYTES = 128 * MIB
# The engine's buffers in RAM: three for each worker, eight for the disk, and the checksums of swap.
_STAGING_BUFFER_NBYTES = 8 * MIB
_CHECKSUM_SHARE = 4 / 4096
_PADDING_NBYTES = 16 * 4096  # Of a layer: each of its tensors is rounded up to a page.


def derive(
    given: Budget,
    ram_cap: int | None,
    compute: Result | None,
    peer: Result | None,
    process_memory: int | None = None,
) -> Budget:
    """Fill the gaps in `given`. `compute` and `peer` are None unless they succeeded."""
    gpu_memory = given.gpu_memory
    if gpu_memory is None and peer is not None:
        gpu_memory = peer.facts.get("gpu_allocated_bytes")

    host_memory = given.host_memory
    if host_memory is None and ram_cap is not None:
        needed = _process_memory(ram_cap, compute) if process_memory is None else process_memory
        if needed >= ram_cap:
            raise ValueError(f"the processes themselves need {gib(needed)}; raise --ram-cap")
        host_memory = ram_cap - needed
    elif host_memory is None and peer is not None and compute is not None:
        left = peer.peak_ram_bytes - _process_memory(peer.peak_ram_bytes, compute)
        host_memory = left if left > 0 else None  # A tiny model's peer is all process.

    activation_memory = given.activation_memory
    if activation_memory is None and compute is not None and compute.facts["activation_bytes"]:
        activation_memory = _activation_memory(compute.facts["activation_bytes"], gpu_memory)
    return dataclasses.replace(
        given, host_memory=host_memory, gpu_memory=gpu_memory, activation_memory=activation_memory
    )


def with_state_on_disk(given: Budget, job: Job, compute: Result | None) -> Budget:
    """Room on the GPU for the weights alone, and in RAM for the gradients alone.

    Neither has a margin, since whatever is left over would take optimizer state.
    """
    parameters = job.shape.parameters
    staging = (3 * (len(os.sched_getaffinity(0)) - 1) + 8) * _STAGING_BUFFER_NBYTES
    gradients = GRADIENT * parameters
    checksums = int(STATE[job.moments] * parameters * _CHECKSUM_SHARE)
    # The engine gives its buffers a quarter of its RAM at most.
    host_memory = gradients + min(staging, gradients // 3) + checksums
    host_memory = max(host_memory, _STAGING_BUFFER_NBYTES // 2)  # Or a tiny model has no buffers.
    given = dataclasses.replace(given, host_memory=given.host_memory or host_memory)
    return _with_homes_on_gpu(given, job, compute, WEIGHT * parameters)


def with_tiers_of(given: Budget, job: Job, compute: Result | None, other: dict[str, Any]) -> Budget:
    """As many bytes of each parameter on the GPU as in `other`, the summary of another run."""
    shape = SHAPES[other["job"]["model"]]
    homes = next((each["homes"] for each in other["systems"].values() if "homes" in each), None)
    if homes is None:
        raise ValueError("the run in --tiers-of did not get as far as placing its model")
    share = (homes["gpu_bytes"] - GRADIENT * shape.largest_block_parameters) / shape.parameters
    return _with_homes_on_gpu(given, job, compute, int(share * job.shape.parameters))


def _with_homes_on_gpu(given: Budget, job: Job, compute: Result | None, nbytes: int) -> Budget:
    if given.gpu_memory is not None:
        return given
    if isinstance(given.activation_memory, int):
        activations = given.activation_memory
    elif compute is None:
        raise ValueError("this job needs a size for --activation-memory or a compute run")
    else:  # No home competes for the margin, so it can be twice the usual.
        peak_nbytes = compute.facts["activation_bytes"]
        activations = peak_nbytes and 2 * _activation_memory(peak_nbytes, None) - peak_nbytes
    nbytes += GRADIENT * job.shape.largest_block_parameters  # Gradients on their way out.
    nbytes += (job.shape.layers + 1) * _PADDING_NBYTES
    return dataclasses.replace(
        given, gpu_memory=nbytes + activations, activation_memory=activations or None
    )


def _process_memory(ram_cap: int, compute: Result | None) -> int:
    if compute is None:
        raise ValueError(
            "a RAM cap needs --host-memory, --process-memory or a successful compute run"
        )
    ranks = len(compute.ranks)
    libraries = ranks * (_LIBRARY_NBYTES + _RANK_NBYTES) if ranks > 1 else _LIBRARY_NBYTES
    return compute.peak_ram_bytes + libraries + int(ram_cap * _PAGE_RECORD_SHARE)


def _activation_memory(peak_nbytes: int, gpu_memory: int | None) -> int:
    margin = int(peak_nbytes * _FRAGMENTATION_SHARE) + _FRAGMENTATION_NBYTES
    if gpu_memory is None:
        return peak_nbytes + margin
    if peak_nbytes >= gpu_memory:
        raise ValueError(f"activations alone need {gib(peak_nbytes)}; raise --gpu-memory")
    return peak_nbytes + min(margin, (gpu_memory - peak_nbytes) // 2)


def with_more_for_activations(budget: Budget, *, keep_homes: bool = False) -> Budget:
    """Double the activation memory, unless that takes over half of the engine's own share.

    With `keep_homes` it takes none of that share, and the GPU's budget grows instead.
    """
    assert isinstance(budget.activation_memory, int)
    extra, gpu_memory = budget.activation_memory, budget.gpu_memory
    if gpu_memory is not None and keep_homes:
        gpu_memory += extra
    elif gpu_memory is not None:
        extra = min(extra, (gpu_memory - budget.activation_memory) // 2)
    activation_memory = budget.activation_memory + extra
    return dataclasses.replace(budget, gpu_memory=gpu_memory, activation_memory=activation_memory)


def describe(budget: Budget) -> str:
    parts = [f"{k}={gib(v) if isinstance(v, int) else v}" for k, v in budget.settings.items()]
    return ", ".join(parts) or "its defaults"
