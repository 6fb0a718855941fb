"""How long a step takes: its phases follow each other, and in each the busiest resource decides."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fastoffload._planning import hardware, traffic
from fastoffload._planning.layout import Plan
from fastoffload._planning.library_rules import LIBRARY_RULES
from fastoffload._planning.scenario import Forecast, Scenario, Work
from fastoffload._planning.traffic import Links, Traffic, total

_GIGA = 1e9
_HIDDEN_SHARE = 0.75  # Of the transfers that compute is long enough to cover.


@dataclass(frozen=True, slots=True)
class Phase:
    name: str
    count: int  # In a step.
    busy: Mapping[str, float]  # Seconds, by resource.
    traffic: Traffic  # Of one machine.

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
        return round(sum(phase.count * getattr(phase.traffic, name) for phase in self.phases))


def transfer_seconds(plan: Plan, passes: int, card: hardware.Card, compute: float) -> float:
    """What the transfers of that many `passes` add to a step of `compute` seconds, with the
    update's swapping. Rates are assumed, and the ranks that share the disk are all alike."""
    ranks = plan.seat.local_size
    speeds, weights = Links(ranks).speeds(card, card.link_rate), traffic.of_weights(plan)
    leaving, returning = (traffic.of_activations(plan, in_backward=back) for back in (False, True))
    backward = total(weights, returning, traffic.of_gradients(plan, adding=passes > 1))
    moving = passes * ranks * (total(weights, leaving).seconds(speeds) + backward.seconds(speeds))
    swapping = ranks * traffic.of_update(plan).busy(speeds)["disk"]
    return moving - _HIDDEN_SHARE * min(moving, compute) + swapping


def _busy(scenario: Scenario, work: Work, moved: Traffic) -> dict[str, float]:
    return {
        "compute": work.flops * scenario.sharers / (scenario.rates.gpu_tflops * 1e12),
        "python": work.operations * hardware.OPERATION_SECONDS,
        **moved.busy(scenario.speeds),
    }


def _phase(forecast: Forecast, name: str, work: Work, moved: Traffic, count: int = 1) -> Phase:
    return Phase(name, count, _busy(forecast.scenario, work, moved), moved)


def _beside_update(forecast: Forecast, name: str, work: Work, fetching: Traffic) -> Phase:
    """The pass that overlaps the update waits for each block as it comes to it."""
    scenario, plans = forecast.scenario, forecast.plans
    updating = total(map(traffic.of_update, plans))
    moved = total(updating, fetching)
    busy = _busy(scenario, work, moved)
    alone = _phase(forecast, name, work, fetching)
    # It cannot run while the GPU does its part, or before other machines have their copies.
    count = sum(plan.tensors[index].count for plan in plans for index in plan.updated_on_gpu)
    on_gpu = count * scenario.sharers / scenario.gpus / (scenario.rates.gpu_adam_rate * _GIGA)
    busy["compute"] += on_gpu
    if updating.sent:
        busy["reduction"] += alone.seconds + on_gpu
    return Phase(name, 1, busy, moved)


def _library_update(forecast: Forecast) -> Phase | None:
    """Nothing overlaps in it, and arrays cross PCIe as fp32, which is up to twice their size."""
    scenario, plans = forecast.scenario, forecast.plans
    owned = (t for plan in plans for t in plan.tensors if t.owner == plan.seat.rank)
    flops = [LIBRARY_RULES[t.rule].flops(t.shape) for t in owned if t.rule in LIBRARY_RULES]
    if not flops:
        return None
    moved = total(map(traffic.of_update, plans))
    busy, card = moved.busy(scenario.speeds), scenario.card
    rate = (card.tflops if card.has_bf16 else card.fp32_tflops) * hardware.SUSTAINED_SHARE * 1e12
    busy["compute"] = sum(flops) * scenario.sharers / scenario.gpus / rate
    busy["link"] = 2 * (moved.to_gpu + moved.from_gpu) / (scenario.speeds.link * _GIGA)
    busy[max(busy, key=busy.__getitem__)] = sum(busy.values())
    return Phase("update", 1, busy, moved)


def predict_step(forecast: Forecast) -> Step:
    scenario, plans, workload = forecast.scenario, forecast.plans, forecast.workload
    count, most = scenario.accumulate, forecast.group
    groups = [min(most, count - done) for done in range(0, count, most)]
    weights = total(map(traffic.of_weights, plans))
    fresh = total(traffic.of_weights(plan, after_update=True) for plan in plans)
    leaving = total(traffic.of_activations(plan, in_backward=False) for plan in plans)
    returning = total(weights, (traffic.of_activations(plan, in_backward=True) for plan in plans))
    fresh, weights = total(fresh, leaving.times(not scenario.evaluate)), total(weights, leaving)
    first, size = ("evaluation", 1) if scenario.evaluate else ("forward", groups[0])
    if scenario.update_in_backward:
        phases = [_phase(forecast, first, workload.forward, fresh)]
    elif update := _library_update(forecast):
        phases = [update, _phase(forecast, first, workload.forward * size, fresh)]
    else:
        phases = [_beside_update(forecast, f"update_and_{first}", workload.forward * size, fresh)]
    for size, times in Counter(groups[not scenario.evaluate :]).items():
        phases.append(_phase(forecast, "forward", workload.forward * size, weights, times))
    if scenario.update_in_backward:
        last = _beside_update(forecast, "backward_and_update", workload.backward, returning)
        return Step([*phases, last])
    for (size, adding), times in Counter((size, i > 0) for i, size in enumerate(groups)).items():
        moved = total(returning, (traffic.of_gradients(plan, adding=adding) for plan in plans))
        phases.append(_phase(forecast, "backward", workload.backward * size, moved, times))
    return Step(phases)
