"""How long a step takes: its phases follow each other, and in each the busiest resource decides."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fastoffload._planning import hardware
from fastoffload._planning.layout import Array, Plan, Tier
from fastoffload._planning.scenario import Forecast, Work

_GIGA = 1e9


@dataclass(slots=True)
class Traffic:
    """Bytes, for one machine."""

    to_gpu: int = 0
    from_gpu: int = 0
    read: int = 0
    written: int = 0
    sent: int = 0  # To other ranks.

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))


@dataclass(frozen=True, slots=True)
class Phase:
    name: str
    count: int  # In a step.
    busy: Mapping[str, float]  # Seconds, by resource.
    traffic: Traffic

    @property
    def bottleneck(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)

    @property
    def seconds(self) -> float:
        return self.count * self.busy[self.bottleneck]


@dataclass(frozen=True, slots=True)
class Step:
    phases: Sequence[Phase]

    @property
    def seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases)

    @property
    def bottleneck(self) -> str:
        """The resource that holds the step up for longest."""
        held: dict[str, float] = {}
        for phase in self.phases:
            held[phase.bottleneck] = held.get(phase.bottleneck, 0) + phase.seconds
        return max(held, key=held.__getitem__)

    def total(self, name: str) -> int:
        return sum(phase.count * getattr(phase.traffic, name) for phase in self.phases)


def _weight_traffic(plans: Sequence[Plan], *, kept_too: bool) -> Traffic:
    """Of one pass. Blocks that are kept in their slots are fetched once after each update."""
    traffic = Traffic()
    for index, tensor in enumerate(plans[0].tensors):
        tier = plans[0].tiers[index][Array.WEIGHT]
        changed = kept_too and tensor.has_state
        fetchers = sum(changed or tensor.block not in plan.kept for plan in plans)
        if tier is not Tier.DEVICE and fetchers:
            traffic.to_gpu += fetchers * tensor.nbytes(Array.WEIGHT)
            traffic.read += tensor.nbytes(Array.WEIGHT) * (tier is Tier.SWAP)
    return traffic


def _gradient_traffic(plans: Sequence[Plan], *, adding: bool, last: bool) -> Traffic:
    traffic, size = Traffic(), plans[0].seat.size
    for plan in plans:
        for tensor, tiers in zip(plan.tensors, plan.tiers, strict=True):
            nbytes, tier = tensor.nbytes(Array.GRAD), tiers.get(Array.GRAD)
            # The norm is always taken on the CPU.
            if tier is not None and (last or tier is not Tier.DEVICE):
                traffic.from_gpu += nbytes
            if tier is Tier.SWAP:
                traffic.written += nbytes
                traffic.read += nbytes * adding
            if size > 2:  # Every rank adds up a share, and sends the sum on to the owner.
                traffic.sent += nbytes * (size - 1 + (tier is None)) // size
            elif tier is None:
                traffic.sent += nbytes
    return traffic


def transfer_seconds(plan: Plan, passes: int, card: hardware.Card) -> float:
    """Of one rank's step, at assumed rates, if weights and gradients move `passes` times."""
    weights = _weight_traffic([plan], kept_too=False)
    moved = weights + weights + _gradient_traffic([plan], adding=passes > 1, last=False)
    on_link = max(moved.to_gpu, moved.from_gpu) + moved.sent / hardware.REDUCTION_SHARE
    on_disk = passes * (moved.read + moved.written) + 2 * plan.homed_nbytes(Tier.SWAP)
    return (passes * on_link / card.link_rate + on_disk / hardware.DISK_RATE) / _GIGA


def _update_traffic(forecast: Forecast) -> tuple[Traffic, Counter[str]]:
    """Also the parameters that the "cpu" and the "gpu" update."""
    traffic, counts = Traffic(), Counter[str]()
    here = [plan.seat.rank for plan in forecast.plans]
    for plan in forecast.plans:
        for tensor, tiers in zip(plan.tensors, plan.tiers, strict=True):
            weight, swapped = tensor.nbytes(Array.WEIGHT), tiers[Array.WEIGHT] is Tier.SWAP
            if not tensor.has_state:
                continue
            if tensor.owner not in here and not plan.seat.local_rank:  # From another machine.
                traffic += Traffic(from_gpu=weight, written=weight * swapped)
            if tensor.owner != plan.seat.rank:
                continue
            if copies := forecast.scenario.machines - 1:
                traffic += Traffic(to_gpu=weight, read=weight * swapped, sent=copies * weight)
            on_gpu = tensor.count >= forecast.least_gpu_update and all(
                tier is Tier.DEVICE for array, tier in tiers.items() if array is not Array.WEIGHT
            )
            counts["gpu" if on_gpu else "cpu"] += tensor.count
            for array, tier in tiers.items():
                nbytes = tensor.nbytes(array)
                changed = nbytes * (array is not Array.GRAD)
                if tier is Tier.SWAP:
                    traffic += Traffic(read=nbytes, written=changed)
                if on_gpu != (tier is Tier.DEVICE):
                    traffic += Traffic(to_gpu=changed, from_gpu=nbytes)
    return traffic, counts


def predict_step(forecast: Forecast) -> Step:
    scenario, plans, workload = forecast.scenario, forecast.plans, forecast.workload
    rates, devices = scenario.rates, scenario.gpus // scenario.sharers

    def busy(work: Work, traffic: Traffic) -> dict[str, float]:
        return {
            "compute": work.flops * scenario.sharers / (rates.gpu_tflops * 1e12),
            "python": work.operations * hardware.OPERATION_SECONDS,
            "link": max(traffic.to_gpu, traffic.from_gpu) / devices / (rates.link_rate * _GIGA),
            "disk": (traffic.read + traffic.written) / (rates.disk_rate * _GIGA),
            "reduction": traffic.sent / devices / (rates.reduction_rate * _GIGA),
        }

    def phase(name: str, count: int, work: Work, traffic: Traffic) -> Phase:
        return Phase(name, count, busy(work, traffic), traffic)

    # The pass that follows an update waits for each block as it comes to it.
    updating, counts = _update_traffic(forecast)
    fetching = _weight_traffic(plans, kept_too=True)
    traffic = updating + fetching
    first, alone = busy(workload.forward, traffic), busy(workload.forward, fetching)
    # It starts only once the GPU has done its part, and other machines have their copies.
    before = counts["gpu"] / devices / (rates.gpu_adam_rate * _GIGA)
    if updating.sent:
        first["reduction"] += before + max(alone.values())
    longest = max(alone, key=alone.__getitem__)
    blamed = "compute" if before > alone[longest] else longest
    first[blamed] = max(first[blamed], before + alone[longest])
    # The link and the disk draw on the same RAM bandwidth as the CPU's update.
    beside = traffic.to_gpu + traffic.from_gpu + traffic.read + traffic.written
    on_cpu = counts["cpu"] + beside / hardware.CPU_UPDATE_NBYTES
    first["cpu_adam"] = on_cpu / (rates.cpu_adam_rate * _GIGA)

    weights, count = _weight_traffic(plans, kept_too=False), scenario.accumulate
    name = "update_and_evaluation" if scenario.evaluate else "update_and_forward"
    phases = [
        Phase(name, 1, first, traffic),
        phase("forward", count - (not scenario.evaluate), workload.forward, weights),
    ]
    for (adding, last), times in Counter((i > 0, i == count - 1) for i in range(count)).items():
        leaving = _gradient_traffic(plans, adding=adding, last=last)
        phases.append(phase("backward", times, workload.backward, weights + leaving))
    return Step([each for each in phases if each.count])
