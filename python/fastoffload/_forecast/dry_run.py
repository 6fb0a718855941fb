"""The decisions of `prepare` and of the first step, for a machine that need not be this one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from fastoffload import _native
from fastoffload._budget.activation_budget import first_plan
from fastoffload._budget.fit import Fitting
from fastoffload._budget.group_size import cheapest_size, extra_nbytes
from fastoffload._budget.inventory import Rules, Training, list_records, staging_buffer_nbytes
from fastoffload._budget.tuning import tune
from fastoffload._engine import checks
from fastoffload._optim.rules import ADAM, LION, MUON, SGD, TRANSFORMERS_ADAFACTOR
from fastoffload._planning import activation_policy as policy
from fastoffload._planning import hardware
from fastoffload._planning.arrays import Array
from fastoffload._planning.layout import Plan, Tier
from fastoffload._planning.planner import Budget, DoesNotFit, block_sizes
from fastoffload._planning.scenario import Forecast, Scenario, Shortage, Workload, total_nbytes
from fastoffload._ranks.world import Ranks
from fastoffload._sizes import resolve_size
from fastoffload._store.record import Record
from fastoffload._system.limits import DeviceBudget, HostBudget, spared_nbytes

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_STRANDED_SHARE = 8  # Of a room that stays full: the fragments in torch's allocator.
_OPTIMIZERS = {
    "adamw": ADAM,
    "adafactor": TRANSFORMERS_ADAFACTOR,
    "lion": LION,
    "muon": MUON,
    "sgd": SGD,
}


class _Absent(Ranks):
    """A rank of the first machine, with nobody to talk to."""

    def __init__(self, rank: int, scenario: Scenario) -> None:
        self.rank, self.size = rank, scenario.ranks
        self.neighbours, self.local_size = list(range(scenario.gpus)), scenario.gpus


class _Fitting(Fitting):
    """Its refusals stay figures."""

    def plan(self, device: DeviceBudget, rank: int | None = None) -> Plan:
        return self._make(device, rank)


def host_nbytes(scenario: Scenario) -> int:
    """As `limits.host_budget` decides, once the processes have started."""
    total = scenario.ram
    asked = resolve_size("host_memory", scenario.host_memory, total or 0)
    if total is None:
        assert asked is not None
        return asked
    free = total - scenario.ram_in_use - scenario.gpus * scenario.process_nbytes
    usable = max(free - spared_nbytes(total, is_asked_for=asked is not None), 0)
    return usable if asked is None else min(asked, usable)


def device_budget(scenario: Scenario) -> DeviceBudget:
    if not scenario.on_gpu:
        return DeviceBudget(resolve_size("gpu_memory", scenario.gpu_memory, scenario.ram or 0))
    total = resolve_size("gpu_memory", scenario.gpu_memory, scenario.card_nbytes or 0)
    if scenario.card_nbytes is not None:
        unseen = hardware.CONTEXT_NBYTES + hardware.NCCL_DEVICE_NBYTES * (scenario.ranks > 1)
        ceiling = max(scenario.card_nbytes // scenario.sharers - unseen, 0)
        total = ceiling if total is None else min(total, ceiling)
    assert total is not None
    activations = resolve_size("activation_memory", scenario.activation_memory, total)
    if activations is None:
        return DeviceBudget(total, total // 2, is_measured=True)
    return DeviceBudget(total, activations)


class _Rank:
    """What its `ActivationBudget` decides, with a trace in place of measurements."""

    def __init__(
        self, fitting: Fitting, records: Sequence[Record], scenario: Scenario, workload: Workload
    ) -> None:
        self._fitting = fitting
        self._records = records
        self._scenario = scenario
        self._workload = workload
        self.first, self._room = first_plan(fitting)

    def workload(self, group: int) -> Workload:
        extra = extra_nbytes(self._records, self.first, group, on_gpu=self._scenario.on_gpu)
        return self._workload.in_group(group, extra)

    def choose_group(self) -> int:
        s = self._scenario
        tokens, card = s.batch * s.seq_len, s.card
        free = s.disk_free and s.disk_free - s.gpus * self.settle(1)[0].total_nbytes(Tier.SWAP)
        return cheapest_size(self._records, s.accumulate, tokens, card, free, self._plan_for_group)

    def settle(self, group: int) -> tuple[Plan, int]:
        """The plan after the first step, and its room for activations."""
        need = self._need(group)
        least = policy.beside_exchange(need.least, self.first)
        plan, room = self._fitting.offloading(self._wanted(need), least)
        if room.offloaded:  # The engine adds all that it offloaded to the peak that it measures.
            more = self._workload.recounted
            need = policy.Need(need.whole + more, need.least, need.movable + more)
            plan, room = self._fitting.offloading(self._wanted(need), least)
        return plan, room.activations

    def _need(self, group: int) -> policy.Need:
        workload, in_flight = self.workload(group), _in_flight(self.first)
        return policy.Need.of(
            workload.peak_with(in_flight), workload.movable * self._scenario.on_gpu
        )

    def _wanted(self, need: policy.Need) -> policy.Need:
        largest_block = max(block_sizes(self.first.tensors, Array.WEIGHT).values())
        return policy.room_for(need, self._room.total or 0, largest_block, self.first)

    def _plan_for_group(self, group: int) -> Plan | None:
        if group == 1 and not self._room.is_measured:
            return self.first
        with suppress(DoesNotFit):
            return self._fitting.plan_for_group(self._wanted(self._need(group)))
        return None


def _in_flight(plan: Plan) -> int:
    """Gradients on the GPU, which both a plan and a peak include."""
    return plan.grad_queue_nbytes + plan.exchange_nbytes


def _held(plan: Plan) -> int:
    return plan.total_nbytes(Tier.DEVICE) - _in_flight(plan)


def _peak_gpu(plan: Plan, workload: Workload, total: int) -> int:
    """No more is offloaded than leaves the margin, by the peak that the engine measures."""
    need = workload.peak_with(_in_flight(plan))
    fitting = policy.without_margin(total - _held(plan) - plan.grad_queue_nbytes)
    away = min(need + workload.recounted - fitting, sum(plan.offload), workload.movable)
    return _held(plan) + need - max(away, 0)


def _activation_shortages(forecast: Forecast, total: int) -> Iterator[Shortage]:
    workload = forecast.workload
    plan = max(forecast.plans, key=lambda plan: _held(plan) - sum(plan.offload))
    need, room = workload.peak_with(_in_flight(plan)), total - _held(plan)
    if need <= room:
        return
    room -= room // _STRANDED_SHARE
    if (least := need - workload.movable) > room:
        yield Shortage("gpu", least, room, "the activations and the gradients in flight")
    elif (missing := need - sum(plan.offload) - room) > 0:
        needed = forecast.host_budget + len(forecast.plans) * missing
        yield Shortage("ram", needed, forecast.host_budget, "the state and offloaded activations")


def _refusal(short: DoesNotFit, forecast: Forecast, device: DeviceBudget) -> Shortage:
    if short.tier is Tier.HOST:
        what = "the engine's buffers" if forecast.scenario.swap_dir else "the engine, without swap"
        return Shortage("ram", short.needed, forecast.host_budget, what)
    least = forecast.workload.activation_nbytes - forecast.workload.movable
    room = least if device.is_measured else device.activations
    # The engine's refusal allows for gradients in flight both in its buffers and in the room.
    needed = max(short.needed + room, (device.total or 0) + 1)
    return Shortage("gpu", needed, device.total or 0, "the activations and the engine's buffers")


def _shortages(forecast: Forecast) -> Iterator[Shortage]:
    """Those that the engine finds only as it allocates or trains."""
    scenario = forecast.scenario
    if scenario.on_gpu and forecast.gpu_budget is not None:
        yield from _activation_shortages(forecast, forecast.gpu_budget)
    free = None if scenario.ram is None else scenario.ram - scenario.ram_in_use
    if free is not None and forecast.peak_ram > free:
        yield Shortage("ram", forecast.peak_ram, free, "the whole job")
    if scenario.disk_free is not None and forecast.peak_swap > scenario.disk_free:
        yield Shortage("disk", forecast.peak_swap, scenario.disk_free, "swap")


def _other_ram(forecast: Forecast, plans: Sequence[Plan], engine_ram: int) -> int:
    scenario = forecast.scenario
    nbytes = scenario.gpus * scenario.process_nbytes + engine_ram // hardware.PAGE_RECORD_SHARE
    if not scenario.on_gpu:
        nbytes += total_nbytes(plans, Tier.DEVICE)
        nbytes += len(plans) * forecast.workload.activation_nbytes
    return nbytes


def _usual_rules(model: nn.Module, scenario: Scenario) -> Rules:
    """With the options that Trainer gives the optimizer of that name."""
    group = {"momentum": 0, "beta1": None}
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    hidden = {param for each in lists for param in each.parameters() if param.ndim == 2}
    rule = _OPTIMIZERS[scenario.optimizer]
    rules = {p: ADAM if rule is MUON and p not in hidden else rule for p in model.parameters()}
    return {id(p): each.name(group, scenario.moments, p.shape) for p, each in rules.items()}


def dry_run(
    model: nn.Module,
    scenario: Scenario,
    workload: Workload,
    dtypes: Mapping[nn.Parameter, torch.dtype] | None = None,
    rules: Rules | None = None,
) -> Forecast:
    """`model` may be on the meta device. By default its parameters have their final dtypes."""
    device, host = device_budget(scenario), HostBudget(host_nbytes(scenario), "", False)
    dtypes = dtypes or {param: param.dtype for param in model.parameters()}
    passes = -(-scenario.accumulate // (scenario.asked_group or 1))
    chosen = rules or _usual_rules(model, scenario)
    training = Training(
        lambda: chosen, scenario.update_in_backward, passes, scenario.master_weights
    )
    records = list_records(model, dtypes, training, device.nbytes, scenario.ranks)
    if scenario.update_in_backward:
        checks.check_early_rules(chosen.values())
        trained = [dtype for param, dtype in dtypes.items() if param.requires_grad]
        checks.check_early_update(trained, scenario.ranks, scenario.accumulate)
    specs = [record.spec for record in records]
    commons = _native.commons_nbytes(len(specs), scenario.gpus) if scenario.ranks > 1 else 0
    buffer = staging_buffer_nbytes(records)
    budget = Budget(None, host.nbytes, bool(scenario.swap_dir), buffer, scenario.threads, commons)
    if scenario.loop == "trainer":  # Only Trainer tells the engine.
        budget = replace(budget, micro_batches=passes)
    lendable = (device.total or 0) * (scenario.ranks > 1 and scenario.has_peer_access)
    # The engine is told no rates, so its choices follow from the assumed ones.
    budget = replace(budget, speeds=replace(scenario, known_rates={}).speeds)
    budget = tune(specs, budget, device, _Absent(0, scenario), lendable)
    forecast = Forecast(
        scenario=scenario,
        workload=workload,
        host_budget=host.nbytes,
        gpu_budget=device.total,
        shortages=(),
    )
    try:
        fittings = (
            _Fitting(specs, budget, host, device, _Absent(rank, scenario))
            for rank in range(scenario.gpus)
        )
        ranks = [_Rank(fitting, records, scenario, workload) for fitting in fittings]
        group = scenario.asked_group or min(rank.choose_group() for rank in ranks)
        forecast = replace(forecast, group=group, workload=ranks[0].workload(group))
        plans, rooms = zip(*(rank.settle(group) for rank in ranks), strict=True)
    except DoesNotFit as short:
        return replace(forecast, shortages=[_refusal(short, forecast, device)])
    firsts = [rank.first for rank in ranks]
    engine_ram = max(total_nbytes(firsts, Tier.HOST), total_nbytes(plans, Tier.HOST))
    forecast = replace(
        forecast,
        plans=plans,
        activation_room=min(rooms),
        engine_ram=engine_ram,
        peak_gpu=max(_peak_gpu(plan, forecast.workload, device.total or 0) for plan in plans),
        peak_swap=sum(map(Plan.peak_swap_to, firsts, plans)),
        other_ram=_other_ram(forecast, plans, engine_ram),
    )
    return replace(forecast, shortages=list(_shortages(forecast)))
