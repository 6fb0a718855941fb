"""fastoffload's budget where the command line leaves it open, from what ran before it."""

import dataclasses

from .job import Budget
from .sizes import MIB, gib
from .supervisor import Result

# The kernel and the GPU driver each keep about 8 bytes for every pinned 4 KiB page.
_PAGE_RECORD_SHARE = 16 / 4096
# The compute run imports neither Trainer nor the engine, and starts none of its threads.
_LIBRARY_NBYTES = 384 * MIB
# torch's allocator splits its blocks, so it reserves more than it hands out.
_FRAGMENTATION_SHARE = 0.15
_FRAGMENTATION_NBYTES = 128 * MIB


def derive(
    given: Budget, ram_cap: int | None, compute: Result | None, zero2: Result | None
) -> Budget:
    """Fill the gaps in `given`. `compute` and `zero2` are None unless they succeeded."""
    gpu_memory = given.gpu_memory
    if gpu_memory is None and zero2 is not None:
        gpu_memory = zero2.facts.get("gpu_allocated_bytes")

    host_memory = given.host_memory
    if host_memory is None and ram_cap is not None:
        if compute is None:
            raise ValueError("a RAM cap needs either --host-memory or a successful compute run")
        needed = compute.peak_ram_bytes + _LIBRARY_NBYTES + int(ram_cap * _PAGE_RECORD_SHARE)
        if needed >= ram_cap:
            raise ValueError(f"the process itself needs {gib(needed)}; raise --ram-cap")
        host_memory = ram_cap - needed

    activation_memory = given.activation_memory
    if activation_memory is None and compute is not None and compute.facts["activation_bytes"]:
        activation_memory = _activation_memory(compute.facts["activation_bytes"], gpu_memory)
    return dataclasses.replace(
        given, host_memory=host_memory, gpu_memory=gpu_memory, activation_memory=activation_memory
    )


def _activation_memory(peak_nbytes: int, gpu_memory: int | None) -> int:
    margin = int(peak_nbytes * _FRAGMENTATION_SHARE) + _FRAGMENTATION_NBYTES
    if gpu_memory is None:
        return peak_nbytes + margin
    if peak_nbytes >= gpu_memory:
        raise ValueError(f"activations alone need {gib(peak_nbytes)}; raise --gpu-memory")
    return peak_nbytes + min(margin, (gpu_memory - peak_nbytes) // 2)


def with_more_for_activations(budget: Budget) -> Budget:
    """Double the activation memory, unless that takes over half of the engine's own share."""
    assert budget.activation_memory is not None
    extra = budget.activation_memory
    if budget.gpu_memory is not None:
        extra = min(extra, (budget.gpu_memory - budget.activation_memory) // 2)
    return dataclasses.replace(budget, activation_memory=budget.activation_memory + extra)


def describe(budget: Budget) -> str:
    fields = dataclasses.asdict(budget).items()
    parts = [f"{k}={gib(v) if isinstance(v, int) else v}" for k, v in fields if v is not None]
    return ", ".join(parts) or "its defaults"
