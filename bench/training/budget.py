"""fastoffload's budget where the command line leaves it open, from what ran before it."""

import dataclasses

from .job import Budget
from .progress import Result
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


def derive(
    given: Budget,
    ram_cap: int | None,
    compute: Result | None,
    zero2: Result | None,
    process_memory: int | None = None,
) -> Budget:
    """Fill the gaps in `given`. `compute` and `zero2` are None unless they succeeded."""
    gpu_memory = given.gpu_memory
    if gpu_memory is None and zero2 is not None:
        gpu_memory = zero2.facts.get("gpu_allocated_bytes")

    host_memory = given.host_memory
    if host_memory is None and ram_cap is not None:
        needed = _process_memory(ram_cap, compute) if process_memory is None else process_memory
        if needed >= ram_cap:
            raise ValueError(f"the processes themselves need {gib(needed)}; raise --ram-cap")
        host_memory = ram_cap - needed

    activation_memory = given.activation_memory
    if activation_memory is None and compute is not None and compute.facts["activation_bytes"]:
        activation_memory = _activation_memory(compute.facts["activation_bytes"], gpu_memory)
    return dataclasses.replace(
        given, host_memory=host_memory, gpu_memory=gpu_memory, activation_memory=activation_memory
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


def with_more_for_activations(budget: Budget) -> Budget:
    """Double the activation memory, unless that takes over half of the engine's own share."""
    assert isinstance(budget.activation_memory, int)
    extra = budget.activation_memory
    if budget.gpu_memory is not None:
        extra = min(extra, (budget.gpu_memory - budget.activation_memory) // 2)
    return dataclasses.replace(budget, activation_memory=budget.activation_memory + extra)


def describe(budget: Budget) -> str:
    fields = dataclasses.asdict(budget).items()
    parts = [f"{k}={gib(v) if isinstance(v, int) else v}" for k, v in fields if v is not None]
    return ", ".join(parts) or "its defaults"
