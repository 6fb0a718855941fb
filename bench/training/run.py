"""One invocation's measurements, and the figures that follow from them."""

import dataclasses
import os
import platform
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import ceilings
from .floor import Floor, Rates, optimizer_nbytes, step_floor
from .job import Budget, Job
from .memory import meminfo
from .progress import Facts, Result
from .systems import OFFLOADING_PEERS, OURS, PEERS, SYSTEMS

_MACHINE_FACTS = ("gpu", "cards", "gpu_total_bytes", "torch", "deepspeed")
_TRAFFIC = {"link": ("h2d_bytes", "d2h_bytes"), "swap": ("swap_read_bytes", "swap_write_bytes")}


@dataclass(kw_only=True, slots=True)
class Run:
    preset: str
    job: Job
    ram_cap: int | None
    budget: Budget  # As it was given.
    budgets: dict[str, Budget] = field(default_factory=dict)  # As fastoffload's rows had it.
    available_bytes: int = field(default_factory=lambda: meminfo()["MemAvailable"])
    ceiling_rows: list[ceilings.Row] = field(default_factory=list)
    results: dict[str, Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    other_losses: list[float] = field(default_factory=list)  # Of the run to compare with.

    def succeeded(self, system: str) -> Result | None:
        result = self.results.get(system)
        return result if result is not None and result.error is None else None

    def job_of(self, system: str) -> Job:
        if system in OURS:
            moments = SYSTEMS[system].moments or self.job.moments
            return dataclasses.replace(self.job, moments=moments)
        return dataclasses.replace(self.job, then_accumulate=0, then_steps=1, state_on_disk=False)

    @property
    def offloading_peer(self) -> Result | None:
        return next(filter(None, map(self.succeeded, OFFLOADING_PEERS)), None)

    def summary(self) -> dict[str, Any]:
        """Everything known so far, as it goes into the JSON file."""
        first = next(iter(self.budgets), OURS[0])
        return {
            "preset": self.preset,
            "machine": self._machine(),
            "job": dataclasses.asdict(self.job)
            | {"parameters": self.job.shape.parameters, "weights": "seeded random"},
            "ram_cap_bytes": self.ram_cap,
            "budget": dataclasses.asdict(self.budgets.get(first, self.budget)),
            "ceilings": {
                "gb_per_s": dataclasses.asdict(self._rates()),
                "rows": self.ceiling_rows,
            },
            "floors": {
                name: dataclasses.asdict(each) for name, each in self._floors(first).items()
            },
            "systems": {name: self._system(name) for name in self.results},
            "notes": self.notes,
        }

    def _machine(self) -> dict[str, Any]:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        reported = {k: v for result in self.results.values() for k, v in result.facts.items()}
        return {
            "cpu": next(names, platform.machine()),
            "cores": len(os.sched_getaffinity(0)),
            "ram_bytes": meminfo()["MemTotal"],
            **{key: reported.get(key) for key in _MACHINE_FACTS},
        }

    def _rates(self) -> Rates:
        compute = self.succeeded("compute")
        ways = compute.facts.get("reduction_gb_per_s", {}) if compute else {}
        fastest = max(ways.values(), default=None)
        return dataclasses.replace(ceilings.rates(self.ceiling_rows), reduction=fastest)

    def _floors(self, system: str) -> dict[str, Floor]:
        """Under fastoffload's caps: net of what compute alone needs, and with nothing taken off."""
        compute = self.succeeded("compute")
        if compute is None:
            return {}
        job, budget = self.job_of(system), self.budgets.get(system, self.budget)
        ram_cap = self.ram_cap or self.available_bytes
        if self.ram_cap is None and budget.host_memory is not None:
            ram_cap = budget.host_memory + compute.peak_ram_bytes
        on_disk = optimizer_nbytes(job.shape.parameters, job.moments) * job.state_on_disk
        gpu_cap = budget.gpu_memory or compute.facts.get("gpu_total_bytes", 0)
        rooms = {
            "net": (ram_cap - compute.peak_ram_bytes, gpu_cap - compute.facts["activation_bytes"]),
            "strict": (ram_cap, gpu_cap),
        }
        return {
            name: step_floor(
                parameters=self.job.shape.parameters,
                ram_room=ram_room,
                gpu_room=gpu_room,
                compute_seconds=compute.step_seconds,
                backward_seconds=compute.facts["backward_seconds"],
                rates=self._rates(),
                moments=job.moments,
                ranks=self.job.ranks,
                links=compute.facts.get("cards", 1),
                passes=2 + self.job.evaluate,
                least_swapped=on_disk if name == "net" else 0,
            )
            for name, (ram_room, gpu_room) in rooms.items()
        }

    def _system(self, name: str) -> dict[str, Any]:
        result = self.results[name]
        entry: dict[str, Any] = dataclasses.asdict(result) | {
            "peak_ram_bytes": result.peak_ram_bytes,
            "peak_phase": result.peak_phase,
            "losses": result.losses,
        }
        if homes := [own["homes"] for own in result.ranks if "homes" in own]:
            entry["homes"] = {tier: sum(own[tier] for own in homes) for tier in homes[0]}
            entry["process_memory_bytes"] = result.peak_ram_bytes - entry["homes"]["host_bytes"]
        # A failure in the later steps leaves the measured ones good.
        if result.error is not None and len(result.measured_steps) < self.job.steps:
            return entry
        entry |= _speed(result.measured_steps, self.job.tokens)
        if name in OURS:
            entry |= self._ours(name, result) | self._against_peer(result)
        elif name != "compute" and (ours := self.succeeded("fastoffload")):
            entry["fastoffload_speedup"] = result.step_seconds / ours.step_seconds
        return entry

    def _ours(self, name: str, result: Result) -> dict[str, Any]:
        job, steps, floors = self.job_of(name), result.measured_steps, self._floors(name)
        entry: dict[str, Any] = {
            "moments": job.moments,
            "optimizer_bytes": optimizer_nbytes(job.shape.parameters, job.moments),
            "budget": dataclasses.asdict(self.budgets.get(name, self.budget)),
            "floors": {label: dataclasses.asdict(floor) for label, floor in floors.items()},
            "steps_over_floor": {
                label: [step["seconds"] / floor.seconds for step in steps]
                for label, floor in floors.items()
            },
        }
        if floors:
            entry["step_over_floor"] = result.step_seconds / floors["net"].seconds
        for key in ("reduction_wait_seconds", "reduced_bytes"):
            entry[f"{key}_per_step"] = statistics.median(step.get(key, 0) for step in steps)
        if pairs := list(zip(result.losses, self.other_losses, strict=False)):
            entry["loss_gaps"] = [abs(ours - theirs) for ours, theirs in pairs]
        if result.later_steps:
            tokens = job.tokens // job.accumulate * job.then_accumulate
            later = entry["later"] = _speed(result.later_steps, tokens)
            if compute := self.succeeded("compute"):
                alone = job.tokens / compute.step_seconds
                later["share_of_compute"] = later["tokens_per_second"] / alone
        return entry

    def _against_peer(self, ours: Result) -> dict[str, Any]:
        name = next(filter(self.succeeded, PEERS), None)
        if name is None:
            return {}
        peer = self.results[name]
        figures: dict[str, Any] = {
            "system": name,
            "speedup": peer.step_seconds / ours.step_seconds,
            "ram_share": ours.peak_ram_bytes / peer.peak_ram_bytes,
        }
        for kind in ("allocated", "reserved"):
            key = f"gpu_{kind}_bytes"
            if key in ours.facts and peer.facts.get(key):
                figures[f"gpu_{kind}_share"] = ours.facts[key] / peer.facts[key]
        figures["memory_held"] = all(v <= 1 for k, v in figures.items() if k.endswith("_share"))
        pairs = zip(ours.losses[: 1 + self.job.warmup + self.job.steps], peer.losses, strict=False)
        figures["loss_gap"] = max((abs(mine - theirs) for mine, theirs in pairs), default=0)
        are_cold = not (ours.preloaded or peer.preloaded)
        if are_cold and ours.first_step_seconds and peer.first_step_seconds:
            figures["first_step_ratio"] = ours.first_step_seconds / peer.first_step_seconds
        return {"peer": figures}


def _speed(steps: list[Facts], tokens: int) -> dict[str, float]:
    seconds = statistics.median(step["seconds"] for step in steps)
    figures = {"step_seconds": seconds, "tokens_per_second": tokens / seconds}
    for route, keys in _TRAFFIC.items():
        totals = (sum(step.get(key, 0) for key in keys) for step in steps)
        figures[f"{route}_bytes_per_step"] = statistics.median(totals)
    return figures
