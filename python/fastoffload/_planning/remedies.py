"""The changes that make a job fit, or make it faster. Each is found by planning it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from fastoffload._planning.hardware import CARDS
from fastoffload._planning.scenario import Forecast, Scenario
from fastoffload._planning.step_time import predict_step
from fastoffload._sizes import GIB

Change = Mapping[str, Any]  # New values for fields of a Scenario.
Foresee = Callable[[Scenario], Forecast]
_Ladder = Sequence[Change]  # Ever larger changes of one kind.

SOME_DIRECTORY = "DIR"
_MOST_GIB = {"gpu": 192, "ram": 4096, "disk": 65536}
_MOST_GPUS = 8
_MOST_MACHINES = 8
_LEAST_SEQ_LEN = 128
_AGAINST_UPDATE_IN_BACKWARD = {"accumulate", "dtype", "gpus", "machines"}
_HARDWARE = {"disk_free", "ram", "gpu", "gpus", "machines"}
_WORTH_A_FLAG = 1.1  # How much faster one more setting must make a remedy.
_WORTH_SAYING = 1.5  # How much faster a job that fits must get.
_ACCUMULATIONS = (4, 16)
_MOMENTS = ("fp32", "8bit", "4bit")
_WITH_MOMENTS = ("adamw", "muon")  # Muon has AdamW beside it.
# What a change of each field does to the training. The others alter only where and when it is done.
_EFFECTS = {
    "moments": "rounds the optimizer's state",
    "master_weights": "rounds each step to 16 bits at random",
    "dtype": "computes in 16 bits",
    "seq_len": "shortens the sequences",
}


def _sequences(scenario: Scenario) -> int:
    return scenario.ranks * scenario.accumulate * scenario.batch


def tokens_per_second(forecast: Forecast) -> float:
    scenario = forecast.scenario
    return _sequences(scenario) * scenario.seq_len / predict_step(forecast).seconds


def _if_only_computing(forecast: Forecast) -> float:
    """Tokens a second that no accumulation can pass."""
    work, scenario = forecast.workload, forecast.scenario
    seconds = (work.forward.flops + work.backward.flops) / (scenario.rates.gpu_tflops * 1e12)
    return scenario.ranks * scenario.batch * scenario.seq_len / max(seconds, 1e-9)


@dataclass(frozen=True, slots=True)
class Remedy:
    change: Change
    forecast: Forecast
    tokens_per_second: float
    effects: Sequence[str]  # Empty if it is exact: the same training, to the rounding of sums.

    @property
    def needs_hardware(self) -> bool:
        return bool(self.change.keys() & _HARDWARE)


def _more(field: str, nbytes: int, most_gib: int) -> _Ladder:
    return [{field: gib * GIB} for gib in range(nbytes // GIB + 1, most_gib + 1)]


def _switches(now: Scenario) -> Iterator[_Ladder]:
    """The settings that have few values. Every combination of them is tried."""
    if not now.swap_dir:
        yield [{"swap_dir": (SOME_DIRECTORY,)}]
    if now.activation_memory != "auto":
        yield [{"activation_memory": "auto"}]
    if not now.gradient_checkpointing:
        yield [{"gradient_checkpointing": True}]
    if now.optimizer in _WITH_MOMENTS and (smaller := _MOMENTS[_MOMENTS.index(now.moments) + 1 :]):
        yield [{"moments": moments} for moments in smaller]
    if now.dtype == "fp32" and now.on_gpu:
        yield [{"dtype": "bf16" if now.card.has_bf16 else "fp16"}]
    if now.master_weights and (now.dtype != "fp32" or now.on_gpu):
        yield [{"master_weights": False}]


def _settings(forecast: Forecast) -> Iterator[_Ladder]:
    now = forecast.scenario
    if now.host_memory != "auto":
        most = _MOST_GIB["ram"] if now.ram is None else now.ram // GIB
        yield _more("host_memory", forecast.host_budget, most)
        if now.ram is not None:
            yield [{"host_memory": gib * GIB} for gib in range(forecast.host_budget // GIB, 0, -1)]
    yield [{"micro_batch_group": size} for size in range(forecast.group - 1, 0, -1)]
    yield [
        {"batch": batch, "accumulate": now.accumulate * now.batch // batch}
        for batch in range(now.batch // 2, 0, -1)
        if now.batch % batch == 0
    ]
    if now.gpu_memory != "auto" and forecast.gpu_budget is not None:
        yield _more("gpu_memory", forecast.gpu_budget, _MOST_GIB["gpu"])


def _shorter(now: Scenario) -> _Ladder:
    halves = (now.seq_len >> shift for shift in range(1, now.seq_len.bit_length()))
    return [{"seq_len": length} for length in halves if length >= _LEAST_SEQ_LEN]


def _hardware(now: Scenario) -> Iterator[_Ladder]:
    if now.disk_free is not None and now.swap_dir:
        yield _more("disk_free", now.disk_free, _MOST_GIB["disk"])
    if now.ram is not None:
        # A described machine has all of its RAM free.
        more = _more("ram", now.ram - now.ram_in_use, _MOST_GIB["ram"])
        yield [{**change, "ram_in_use": 0} for change in more]
    # Figures that were given for this card would be given for the next one too.
    if now.on_gpu and now.card_nbytes and now.gpu_memory == "auto" and not now.known_card:
        yield [
            {"gpu": name, "card_nbytes": card.nbytes}
            for name, card in sorted(CARDS.items(), key=lambda item: item[1].nbytes)
            if card.nbytes > now.card_nbytes + GIB and (card.has_bf16 or now.dtype != "bf16")
        ]


def _more_ranks(now: Scenario) -> Iterator[_Ladder]:
    if now.on_gpu and not now.share_gpu:
        yield [{"gpus": count} for count in range(now.gpus + 1, _MOST_GPUS + 1)]
    yield [{"machines": count} for count in range(now.machines + 1, _MOST_MACHINES + 1)]


def _merged(changes: Sequence[Change]) -> Change:
    return {field: value for change in changes for field, value in change.items()}


def _flags(change: Change) -> set[str]:
    """The smallest moments count as one more than the next."""
    return {*change, *["4bit"] * (change.get("moments") == "4bit")}


def _without_idle_flags(remedies: Sequence[Remedy]) -> list[Remedy]:
    """Drop each that only adds flags to another, for little gain. The fastest comes first."""
    kept = [
        remedy
        for remedy in remedies
        if not any(
            _flags(other.change) < _flags(remedy.change)
            and other.tokens_per_second * _WORTH_A_FLAG > remedy.tokens_per_second
            for other in remedies
        )
    ]
    return sorted(kept, key=lambda remedy: (remedy.needs_hardware, -remedy.tokens_per_second))


class Search:
    """Around one job, as it is forecast now."""

    def __init__(self, forecast: Forecast, foresee: Foresee) -> None:
        self._forecast = forecast
        self._now = forecast.scenario
        self._foresee = foresee
        self._tried: dict[frozenset[tuple[str, Any]], Forecast] = {frozenset(): forecast}

    def remedies(self) -> list[Remedy]:
        """For a job that does not fit: what needs no new hardware, and then what does."""
        switches = list(_switches(self._now))
        settings = [ladder for ladder in _settings(self._forecast) if ladder]
        hardware = [ladder for ladder in _hardware(self._now) if ladder]
        ranks = [ladder for ladder in _more_ranks(self._now) if ladder]
        shorter = [ladder for ladder in [_shorter(self._now)] if ladder]
        free = [*switches, *settings]
        changes = self._by_switches(switches, settings) or self._combined([*free, *shorter])
        # More ranks are slow to plan, and change the batch. They are for when settings fail.
        singly = hardware if changes else [*hardware, *ranks]
        changes += filter(None, (self._lowest(ladder, {}) for ladder in singly))
        changes = changes or self._combined([*free, *hardware, *shorter, *ranks])
        return _without_idle_flags([self._remedy(change) for change in changes])

    def speedups(self, base: Change) -> list[Remedy]:
        """For the job with `base`, which fits: what multiplies its tokens a second."""
        start = self._after(base)
        changes: list[Change] = []
        is_cramped = start.peak_swap or any(plan.offload.ram for plan in start.plans)
        if is_cramped and not base:  # Remedies have been through the switches already.
            switches = [each for each in _switches(self._now) if "swap_dir" not in each[0]]
            changes += self._by_switches(switches, [])[1:]
        found = _without_idle_flags([self._remedy(change) for change in changes])
        least = _WORTH_SAYING * tokens_per_second(start)
        found = [remedy for remedy in found if remedy.tokens_per_second >= least]
        for count in _ACCUMULATIONS:
            if count < 2 * start.scenario.accumulate or _if_only_computing(start) < least:
                continue
            change = {**base, "accumulate": count}
            if self._works(change) and (remedy := self._remedy(change)).tokens_per_second >= least:
                found.append(remedy)
                least = _WORTH_SAYING * remedy.tokens_per_second
        return sorted(found, key=lambda remedy: -remedy.tokens_per_second)

    def _allowed(self, change: Change) -> Change:
        if self._now.update_in_backward and change.keys() & _AGAINST_UPDATE_IN_BACKWARD:
            return {"update_in_backward": False, **change}
        return change

    def _after(self, change: Change) -> Forecast:
        if (key := frozenset(change.items())) not in self._tried:
            self._tried[key] = self._foresee(replace(self._now, **self._allowed(change)))
        return self._tried[key]

    def _works(self, change: Change) -> bool:
        return self._after(change).fits

    def _remedy(self, change: Change) -> Remedy:
        after = self._after(change)
        effects = [effect for field, effect in _EFFECTS.items() if field in change]
        if (times := _sequences(after.scenario) / _sequences(self._now)) != 1:
            effects.append(f"makes the batch {times:.3g} times as large")
        return Remedy(self._allowed(change), after, tokens_per_second(after), effects)

    def _by_switches(self, switches: Sequence[_Ladder], ladders: Sequence[_Ladder]) -> list[Change]:
        """Each combination that fits, if need be with the least step up one of `ladders`."""
        found: list[Change] = []
        for base in map(_merged, product(*([{}, *each] for each in switches))):
            if "swap_dir" in base and {k: v for k, v in base.items() if k != "swap_dir"} in found:
                continue
            if self._works(base):
                found.append(base)
                continue
            # Beside a switch, a ladder is climbed only if its top rung fits.
            useful = [each for each in ladders if not base or self._works({**base, **each[-1]})]
            found += filter(None, (self._lowest(ladder, base) for ladder in useful))
        return found

    def _lowest(self, ladder: _Ladder, base: Change) -> Change | None:
        """In doubling strides, since too large a change can fail again, as too many ranks do."""

        def works(rung: int) -> bool:
            return self._works({**base, **ladder[rung]})

        failed, rung = -1, 0
        while not works(rung):
            if rung == len(ladder) - 1:
                return None
            failed, rung = rung, min(2 * rung + 1, len(ladder) - 1)
        while rung - failed > 1:
            middle = (failed + rung) // 2
            failed, rung = (failed, middle) if works(middle) else (middle, rung)
        return {**base, **ladder[rung]}

    def _combined(self, ladders: Sequence[_Ladder]) -> list[Change]:
        """Take the mildest changes in full until they suffice, then give back all that can be."""
        changes: list[Change] = []
        for ladder in ladders:
            changes.append({} if ladder[-1].keys() & _merged(changes).keys() else ladder[-1])
            if self._works(_merged(changes)):
                break
        else:
            return []
        for index in reversed(range(len(changes))):
            rest = _merged(changes[:index] + changes[index + 1 :])
            if changes[index] and (least := self._lowest([{}, *ladders[index]], rest)) is not None:
                changes[index] = {field: least[field] for field in least if field not in rest}
        return [_merged(changes)]
