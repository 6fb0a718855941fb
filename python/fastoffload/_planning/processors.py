"""Dividing the update between the CPU and the GPU, which streams what is in RAM over PCIe."""

from bisect import bisect_left
from dataclasses import replace
from functools import lru_cache

from fastoffload._planning import traffic
from fastoffload._planning.layout import Plan, Tier
from fastoffload._planning.placement import spread
from fastoffload._planning.traffic import Speeds, Traffic, total

_SMALL_SHARE = 16  # Of the mean tensor. Streaming a smaller one would take a buffer for nothing.


@lru_cache(maxsize=4096)
def _shift(on_cpu: Traffic, on_gpu: Traffic) -> tuple[float, Traffic]:
    """What a move to the GPU adds to PCIe for each byte that the CPU is spared, and its effect."""
    shift = total(on_gpu, on_cpu.times(-1))
    return round((shift.to_gpu + shift.from_gpu) / on_cpu.on_cpu, 1), shift


def share_update(plan: Plan, speeds: Speeds) -> Plan:
    """The GPU takes as many tensors as make the update shortest, the cheapest first.

    Those of one price are spread over the model, so that both processors keep ahead of the next
    forward pass. The CPU keeps what is swapped, since the disk bounds that.
    """
    on_gpu, choices = set(), {}
    small = sum(tensor.count for tensor in plan.tensors) / len(plan.tensors) / _SMALL_SHARE
    for index, (tensor, tiers) in enumerate(zip(plan.tensors, plan.tiers, strict=True)):
        if not tensor.rule or tensor.owner != plan.seat.rank:
            continue
        if tensor.workspace_nbytes or traffic.is_all_on_gpu(tiers):
            on_gpu.add(index)
        elif plan.stream_nbytes and tensor.count > small and Tier.SWAP not in tiers.values():
            cpu = traffic.of_tensor_update(tensor, tiers, on_gpu=False)
            choices[index] = _shift(cpu, traffic.of_tensor_update(tensor, tiers, on_gpu=True))
    plan = replace(plan, updated_on_gpu=frozenset(on_gpu))
    order = sorted(choices, key=lambda index: (choices[index][0], spread(index)))
    moved = total(traffic.of_update(plan), traffic.of_weights(plan, after_update=True))

    def seconds(count: int) -> float:
        return total(moved, [choices[index][1] for index in order[:count]]).seconds(speeds)

    # The time falls and then rises. The other ranks are alike, which only scales it.
    counts = range(len(order))
    best = bisect_left(counts, True, key=lambda count: seconds(count + 1) >= seconds(count))
    return replace(plan, updated_on_gpu=frozenset(on_gpu.union(order[:best])))
