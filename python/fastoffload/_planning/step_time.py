"""How long a step takes: its phases follow each other, and in each the busiest resource decides."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fastoffload._planning import hardware
from fastoffload._planning.arrays import STATE, Array
from fastoffload._planning.layout import Plan, Tier
from fastoffload._planning.scenario import Forecast, Scenario, Work

_GIGA = 1e9
_HIDDEN_SHARE = 0.75  # Of the transfers that compute is long enough to cover.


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
    """Of one pass. Blocks that are kept on the GPU are fetched once after each update."""
    traffic = Traffic()
    for index, tensor in enumerate(plans[0].tensors):
        tier = plans[0].tiers[index][Array.WEIGHT]
        changed = kept_too and tensor.rule is not None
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


def transfer_seconds(plan: Plan, passes: int, card: hardware.Card, compute: float) -> float:
    """What weights and gradients that move `passes` times add to a step of `compute` seconds, with
    the update's swapping. Rates are assumed, and the ranks that share the disk are all alike."""
    ranks = plan.seat.local_size
    link_rate, disk_rate = ranks * card.link_rate * _GIGA, hardware.DISK_RATE * _GIGA

    def seconds(moved: Traffic) -> float:
        on_link = max(moved.to_gpu, moved.from_gpu, moved.sent / hardware.REDUCTION_SHARE)
        return max(on_link / link_rate, (moved.read + moved.written) / disk_rate)

    weights = _weight_traffic([plan] * ranks, kept_too=False)
    leaving = _gradient_traffic([plan] * ranks, adding=passes > 1, last=False)
    moving = passes * (seconds(weights) + seconds(weights + leaving))
    state = ranks * plan.stored_nbytes(Tier.SWAP, *STATE)
    updating = Traffic(read=state + leaving.written + weights.read, written=state + weights.read)
    return moving - _HIDDEN_SHARE * min(moving, compute) + seconds(updating)


def _update_traffic(forecast: Forecast) -> tuple[Traffic, Counter[str]]:
    """Also the parameters that the "cpu" and the "gpu" update."""
    traffic, counts = Traffic(), Counter[str]()
    here = [plan.seat.rank for plan in forecast.plans]
    for plan in forecast.plans:
        for tensor, stored in zip(plan.tensors, plan.tiers, strict=True):
            weight, swapped = tensor.nbytes(Array.WEIGHT), stored[Array.WEIGHT] is Tier.SWAP
            if not tensor.rule:
                continue
            if tensor.owner not in here and not plan.seat.local_rank:  # From another machine.
                traffic += Traffic(from_gpu=weight, written=weight * swapped)
            if tensor.owner != plan.seat.rank:
                continue
            if copies := forecast.scenario.machines - 1:
                traffic += Traffic(to_gpu=weight, read=weight * swapped, sent=copies * weight)
            tiers = {array: tier for array, tier in stored.items() if array is not Array.CARRY}
            on_gpu = forecast.scenario.on_gpu and all(
                tier is Tier.DEVICE for array, tier in tiers.items() if array is not Array.WEIGHT
            )
            counts["gpu" if on_gpu else "cpu"] += tensor.count
            if not (on_gpu or tensor.has_grad):  # Its gradient is read where backward made it.
                traffic += Traffic(from_gpu=weight)
            for array, tier in tiers.items():
                nbytes = tensor.nbytes(array)
                changed = nbytes * (array is not Array.GRAD)
                if tier is Tier.SWAP:
                    traffic += Traffic(read=nbytes, written=changed)
                if on_gpu != (tier is Tier.DEVICE):
                    traffic += Traffic(to_gpu=changed, from_gpu=nbytes)
    return traffic, counts


def _busy(scenario: Scenario, work: Work, traffic: Traffic) -> dict[str, float]:
    rates, devices = scenario.rates, scenario.gpus // scenario.sharers
    links = devices / scenario.switch_sharers
    return {
        "compute": work.flops * scenario.sharers / (rates.gpu_tflops * 1e12),
        "python": work.operations * hardware.OPERATION_SECONDS,
        "link": max(traffic.to_gpu, traffic.from_gpu) / links / (rates.link_rate * _GIGA),
        "disk": (traffic.read + traffic.written) / (rates.disk_rate * _GIGA),
        "reduction": traffic.sent / devices / (rates.reduction_rate * _GIGA),
    }


def _phase(forecast: Forecast, name: str, work: Work, traffic: Traffic, count: int = 1) -> Phase:
    return Phase(name, count, _busy(forecast.scenario, work, traffic), traffic)


def _beside_update(forecast: Forecast, name: str, work: Work, fetching: Traffic) -> Phase:
    """The pass that overlaps the update waits for each block as it comes to it."""
    scenario = forecast.scenario
    rates, devices = scenario.rates, scenario.gpus // scenario.sharers
    updating, counts = _update_traffic(forecast)
    traffic = updating + fetching
    busy = _busy(scenario, work, traffic)
    alone = _phase(forecast, name, work, fetching)
    # It cannot run while the GPU does its part, or before other machines have their copies.
    on_gpu = counts["gpu"] / devices / (rates.gpu_adam_rate * _GIGA)
    serial = alone.seconds + on_gpu
    if updating.sent:
        busy["reduction"] += serial
    blamed = "compute" if on_gpu > alone.seconds else alone.bottleneck
    busy[blamed] = max(busy[blamed], serial)
    # The link and the disk draw on the same RAM bandwidth as the CPU's update.
    beside = traffic.to_gpu + traffic.from_gpu + traffic.read + traffic.written
    on_cpu = counts["cpu"] + beside / hardware.CPU_UPDATE_NBYTES
    busy["cpu_adam"] = on_cpu / (rates.cpu_adam_rate * _GIGA)
    return Phase(name, 1, busy, traffic)


def predict_step(forecast: Forecast) -> Step:
    scenario, plans, workload = forecast.scenario, forecast.plans, forecast.workload
    count, most = scenario.accumulate, forecast.group
    groups = [min(most, count - done) for done in range(0, count, most)]
    fresh, weights = (_weight_traffic(plans, kept_too=kept) for kept in (True, False))
    first, size = ("evaluation", 1) if scenario.evaluate else ("forward", groups[0])
    if scenario.update_in_backward:
        phases = [_phase(forecast, first, workload.forward, fresh)]
    else:
        phases = [_beside_update(forecast, f"update_and_{first}", workload.forward * size, fresh)]
    for size, times in Counter(groups[not scenario.evaluate :]).items():
        phases.append(_phase(forecast, "forward", workload.forward * size, weights, times))
    if scenario.update_in_backward:
        last = _beside_update(forecast, "backward_and_update", workload.backward, weights)
        return Step([*phases, last])
    kinds = Counter((size, i > 0, i == len(groups) - 1) for i, size in enumerate(groups))
    for (size, adding, is_last), times in kinds.items():
        traffic = weights + _gradient_traffic(plans, adding=adding, last=is_last)
        phases.append(_phase(forecast, "backward", workload.backward * size, traffic, times))
    return Step(phases)
