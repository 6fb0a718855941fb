"""The answer of ``fastoffload plan``, as text and as JSON."""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from tqdm import tqdm

from fastoffload._cli.plan.inputs import ASSUMED, CARD_FIGURES, DETECTED, GIVEN, MEASURED, Question
from fastoffload._cli.plan.rates import RATES
from fastoffload._forecast import advice
from fastoffload._forecast.advice import SIZES, format_seconds
from fastoffload._forecast.longest import longest_sequence
from fastoffload._planning.arrays import GRADIENT, STATE, Array
from fastoffload._planning.layout import Tier
from fastoffload._planning.remedies import Search, tokens_per_second
from fastoffload._planning.scenario import Forecast, Scenario, total_nbytes
from fastoffload._planning.step_time import Step, predict_step
from fastoffload._planning.summary import summarise, swap_written_per_step
from fastoffload._sizes import format_size

_TIERS = {"gpu": Tier.DEVICE, "ram": Tier.HOST, "swap": Tier.SWAP}
_KINDS = {"weight_bytes": [Array.WEIGHT], "gradient_bytes": GRADIENT, "optimizer_bytes": STATE}
_RESOURCES = {
    "compute": "computing",
    "python": "Python's launches",
    "link": "PCIe",
    "disk": "the disk",
    "reduction": "traffic between ranks",
    "cpu_adam": "Adam on the CPU",
}
_DAY_SECONDS = 86400


def _wrapped(text: str) -> str:
    """No line breaks at a "~", which becomes a space."""
    lines = textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False)
    return lines.replace("~", " ")


class Report:
    def __init__(self, question: Question, endurance_tb: float) -> None:
        self._question = question
        self._endurance_nbytes = int(endurance_tb * 10**12)
        self._given = question.given_settings()
        self._model = question.skeleton.model(question.scenario.dtype)
        # Only a terminal shows it.
        with tqdm(desc="Planning", unit=" plans", disable=None, leave=False) as progress:

            def foresee(scenario: Scenario) -> Forecast:
                progress.update()
                return question.foresee(scenario)

            self.forecast = forecast = foresee(question.scenario)
            self._longest = None
            if question.sources["seq_len"] == GIVEN and forecast.scenario.on_gpu:
                self._longest = longest_sequence(forecast, foresee, question.skeleton.most_tokens)
            search = Search(forecast, foresee)
            self._remedies = [] if forecast.fits else search.remedies()
            bases = [{}] if forecast.fits else [remedy.change for remedy in self._remedies[:1]]
            self._speedups = [remedy for base in bases for remedy in search.speedups(base)]
        self._step = predict_step(forecast) if forecast.fits else None

    def _inputs(self) -> dict[str, Any]:
        scenario = self.forecast.scenario
        values = asdict(scenario) | asdict(scenario.rates)
        values |= {flag: getattr(scenario.card, field) for flag, field in CARD_FIGURES.items()}
        values |= self._question.lora
        values["process_memory"] = scenario.process_nbytes
        return {name: values[name] for name in sorted(self._question.sources)}

    def _on_shared_switch(self) -> Step | None:
        """Where nobody knows how several GPUs are connected."""
        scenario = self.forecast.scenario
        shared = replace(scenario, gpus_per_switch=2)
        if self._question.sources["gpus_per_switch"] != ASSUMED or shared.switch_sharers == 1:
            return None
        return predict_step(self._question.foresee(shared))

    def _life(self, step: Step) -> tuple[int, float] | None:
        """In steps and in days, if each swap directory has a drive of its own."""
        if not (written := step.total("written")):
            return None
        steps = len(self.forecast.scenario.swap_dir) * self._endurance_nbytes // written
        return steps, steps * step.seconds / _DAY_SECONDS

    def as_json(self) -> dict[str, Any]:
        forecast, step = self.forecast, self._step
        peak = {
            "engine_bytes": forecast.engine_ram,
            "other_bytes": forecast.other_ram,
            "total_bytes": forecast.peak_ram,
        }
        return {
            "fits": forecast.fits,
            "model": {
                "name": self._question.skeleton.name,
                "architecture": type(self._model).__name__,
                "parameters": sum(param.numel() for param in self._model.parameters()),
                "trained": sum(p.numel() for p in self._model.parameters() if p.requires_grad),
            },
            "inputs": {
                name: {"value": value, "source": self._question.sources[name]}
                for name, value in self._inputs().items()
            },
            "budgets": {"gpu_bytes": forecast.gpu_budget, "host_bytes": forecast.host_budget},
            "activations": {
                "peak_bytes": forecast.workload.activation_nbytes,
                "room_bytes": forecast.activation_room if forecast.plans else None,
                "method": "formula" if forecast.workload.untraced else "trace",
                "fallback_reason": forecast.workload.untraced,
                "in_tiles": forecast.workload.tiled,
                "ram_bytes": sum(plan.offload.ram for plan in forecast.plans),
                "swap_bytes": sum(plan.offload.swap for plan in forecast.plans),
            },
            "longest_sequence": self._longest
            and {
                "tokens": self._longest.tokens,
                "limit": self._longest.limit.resource if self._longest.limit else "positions",
            },
            "peak_gpu_bytes": forecast.peak_gpu if forecast.plans else None,
            "tiers": {n: self._tier_json(t) for n, t in _TIERS.items()} if forecast.plans else None,
            "peak_ram": peak if forecast.plans else None,
            "peak_swap_bytes": forecast.peak_swap if forecast.plans else None,
            "step": step and self._step_json(step),
            "shortages": [
                {"resource": s.resource, "needed_bytes": s.needed, "available_bytes": s.available}
                for s in forecast.shortages
            ],
            "remedies": [advice.as_json(remedy, self._given) for remedy in self._remedies],
            "speedups": [advice.as_json(remedy, self._given) for remedy in self._speedups],
        }

    def _tier_json(self, tier: Tier) -> dict[str, int]:
        plans = self.forecast.plans
        sizes = {
            kind: sum(plan.stored_nbytes(tier, *arrays) for plan in plans)
            for kind, arrays in _KINDS.items()
        }
        total = total_nbytes(plans, tier)
        return sizes | {"buffer_bytes": total - sum(sizes.values()), "total_bytes": total}

    def _step_json(self, step: Step) -> dict[str, Any]:
        steps, days = self._life(step) or (None, None)
        shared = self._on_shared_switch()
        return {
            "seconds": step.seconds,
            "tokens_per_second": tokens_per_second(self.forecast),
            "seconds_on_shared_switch": shared and shared.seconds,
            "bottleneck": step.bottleneck,
            "micro_batch_group": self.forecast.group,
            "phases": [
                {
                    "name": phase.name,
                    "count": phase.count,
                    "seconds": phase.seconds,
                    "bottleneck": phase.bottleneck,
                    "busy_seconds": {name: phase.count * s for name, s in phase.busy.items()},
                }
                for phase in step.phases
            ],
            "swap_read_bytes": step.total("read"),
            "swap_write_bytes": step.total("written"),
            "reduced_bytes": step.total("sent"),
            "ssd_life_steps": steps,
            "ssd_life_days": days,
        }

    def as_text(self) -> str:
        forecast = self.forecast
        verdict = "fits" if forecast.fits else "does not fit"
        parts = [[f"{self._question.skeleton.name} ({type(self._model).__name__}) {verdict}."]]
        if forecast.plans:
            parts.append(list(self._memory_lines()))
        parts.append(list(self._step_lines(self._step) if self._step else self._remedy_lines()))
        if self._longest:
            parts.append([_wrapped(self._longest.describe())])
        if self._speedups:
            parts.append(list(advice.speedup_lines(self._speedups, self._given)))
        parts.append(list(self._source_lines()))
        return "\n\n".join("\n".join(lines) for lines in parts)

    def _memory_lines(self) -> Iterator[str]:
        forecast, scenario = self.forecast, self.forecast.scenario
        name, several = "GPU" if scenario.on_gpu else "device", scenario.gpus > 1
        labels = {Tier.DEVICE: f"{scenario.gpus} {name}s" if several else name, Tier.HOST: "RAM"}
        notes = {
            Tier.DEVICE: "no GPU: more RAM stands in for one",
            Tier.HOST: f"of {format_size(forecast.host_budget)}",
            Tier.SWAP: f"in {', '.join(scenario.swap_dir)}",
        }
        if scenario.on_gpu:
            room = format_size(forecast.activation_room)
            budget = format_size(forecast.gpu_budget or 0)
            notes[Tier.DEVICE] = f"{'each ' * several}of {budget}, less {room} for activations"
        if total_nbytes(forecast.plans, Tier.SWAP):
            labels[Tier.SWAP] = "swap"
        # Its last line, on the SSD's life, knows nothing of accumulation.
        table = summarise(forecast.plans, labels, notes).removeprefix("fastoffload: ")
        yield from table.splitlines()[
            : -1 if any(map(swap_written_per_step, forecast.plans)) else None
        ]
        each = " on each machine" * (scenario.machines > 1)
        yield (
            f"Peak RAM{each}: {format_size(forecast.peak_ram)}, of which the engine holds "
            f"{format_size(forecast.engine_ram)}."
        )
        if forecast.peak_swap > total_nbytes(forecast.plans, Tier.SWAP):
            yield (
                f"Peak swap{each}: {format_size(forecast.peak_swap)}, since arrays move once the "
                "activations are measured."
            )
        yield f"Activations: {format_size(forecast.workload.activation_nbytes)} on each {name}."
        if any(plan.offload.ram for plan in forecast.plans):
            yield f"Peak GPU memory: {format_size(forecast.peak_gpu)}, since some are offloaded."
        if forecast.workload.tiled:
            yield f"In tiles: {', and '.join(forecast.workload.tiled)}."

    def _step_lines(self, step: Step) -> Iterator[str]:
        yield (
            f"A step takes about {format_seconds(step.seconds)}, for "
            f"{tokens_per_second(self.forecast):,.0f} tokens/s. "
            f"The bottleneck is {_RESOURCES[step.bottleneck]}."
        )
        for name, phases in groupby(step.phases, lambda phase: phase.name):
            part = Step(list(phases))
            count = sum(phase.count for phase in part.phases)
            label = name.replace("_", " ") + f" x {count}" * (count > 1)
            yield f"  {label:<22}{format_seconds(part.seconds):>9}  {_RESOURCES[part.bottleneck]}"
        if shared := self._on_shared_switch():
            yield f"If two GPUs share a PCIe switch, it takes {format_seconds(shared.seconds)}."
        if self.forecast.group > 1:
            yield f"Each pass is of a group of up to {self.forecast.group} micro-batches."
        if life := self._life(step):
            drives = "An SSD" if len(self.forecast.scenario.swap_dir) == 1 else "Each SSD"
            yield _wrapped(
                f"It writes {format_size(step.total('written'))} to swap and reads "
                f"{format_size(step.total('read'))}. {drives} rated for "
                f"{self._endurance_nbytes / 10**12:,.10g} TB lasts {life[0]:,} steps, or "
                f"{life[1]:,.0f}~days."
            )
        else:
            yield "It writes nothing to disk."

    def _remedy_lines(self) -> Iterator[str]:
        for short in self.forecast.shortages:
            yield _wrapped(
                f"Too little {advice.SHORT_OF[short.resource]} for {short.what}: "
                f"at least {format_size(short.needed, round_up=True)} is needed, and "
                f"{format_size(short.available)} is available."
            )
        yield from advice.remedy_lines(self._remedies, self._given)

    def _source_lines(self) -> Iterator[str]:
        scenario, inputs = self.forecast.scenario, self._inputs()
        if why := self.forecast.workload.untraced:
            yield _wrapped(f"Activations are from a rough formula, since tracing failed: {why}.")
        if scenario.ram is None:
            yield "RAM is not checked beyond host_memory: give --ram."
        if scenario.swap_dir and scenario.disk_free is None:
            yield "Disk space is not checked: give --disk-free."
        idle = {
            "share_gpu": True,
            "moments": scenario.optimizer not in ("adamw", "muon"),
            "master_weights": scenario.dtype == "fp32",
            "tile_above": True,
            "pcie": scenario.pcie is None,
            "gpus_per_switch": scenario.gpus == scenario.sharers,
            "nvlink": scenario.gpus == scenario.sharers,
            "update_in_backward": True,
            "micro_batch_group": scenario.asked_group == 1,
            "disk_rate": not scenario.swap_dir,
            "reduction_rate": scenario.ranks == 1,
            "gpu_adam_rate": not scenario.on_gpu,
            "ram": scenario.ram is None,
            "disk_free": scenario.disk_free is None,
        }
        titles = {DETECTED: "From this machine", MEASURED: "From --rates", ASSUMED: "Assumed"}
        for source, title in titles.items():
            items = [
                self._described(name, value).replace(" ", "~")
                for name, value in inputs.items()
                if self._question.sources[name] == source and not idle.get(name)
            ]
            if items:
                yield _wrapped(f"{title}: {', '.join(items)}.")

    def _described(self, name: str, value: Any) -> str:
        if name in RATES:
            value = f"{value:.3g} {RATES[name][0]}"
        elif name == "ram" and (in_use := self.forecast.scenario.ram_in_use):
            value = f"{format_size(value)} ({format_size(value - in_use)} free)"
        elif name in SIZES and isinstance(value, int):
            value = format_size(value)
        elif isinstance(value, bool):
            value = "on" if value else "off"
        return f"{name.replace('_', '-')} {value or 'none'}"
