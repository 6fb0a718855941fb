"""One invocation's measurements, and the figures that follow from them."""

import dataclasses
import os
import platform
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import ceilings
from .floor import Floor, Rates, step_floor
from .job import Budget, Job
from .memory import meminfo
from .progress import Result

_MACHINE_FACTS = ("gpu", "cards", "gpu_total_bytes", "torch", "deepspeed")


@dataclass(kw_only=True, slots=True)
class Run:
    job: Job
    ram_cap: int | None
    budget: Budget
    available_bytes: int = field(default_factory=lambda: meminfo()["MemAvailable"])
    ceiling_rows: list[ceilings.Row] = field(default_factory=list)
    results: dict[str, Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    other_losses: list[float] = field(default_factory=list)  # Of the run to compare with.

    def succeeded(self, system: str) -> Result | None:
        result = self.results.get(system)
        return result if result is not None and result.error is None else None

    def summary(self) -> dict[str, Any]:
        """Everything known so far, as it goes into the JSON file."""
        floors = self._floors()
        return {
            "machine": self._machine(),
            "job": dataclasses.asdict(self.job)
            | {"parameters": self.job.shape.parameters, "weights": "seeded random"},
            "ram_cap_bytes": self.ram_cap,
            "budget": dataclasses.asdict(self.budget),
            "ceilings": {
                "gb_per_s": dataclasses.asdict(self._rates()),
                "rows": self.ceiling_rows,
            },
            "floors": {name: dataclasses.asdict(floor) for name, floor in floors.items()},
            "systems": {name: self._system(name, floors) for name in self.results},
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

    def _floors(self) -> dict[str, Floor]:
        """Under fastoffload's caps: net of what compute alone needs, and with nothing taken off."""
        compute = self.succeeded("compute")
        if compute is None:
            return {}
        ram_cap = self.ram_cap or self.available_bytes
        if self.ram_cap is None and self.budget.host_memory is not None:
            ram_cap = self.budget.host_memory + compute.peak_ram_bytes
        gpu_cap = self.budget.gpu_memory or compute.facts.get("gpu_total_bytes", 0)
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
                moments=self.job.moments,
                ranks=self.job.ranks,
                links=compute.facts.get("cards", 1),
                passes=2 + self.job.evaluate,
            )
            for name, (ram_room, gpu_room) in rooms.items()
        }

    def _system(self, name: str, floors: dict[str, Floor]) -> dict[str, Any]:
        result = self.results[name]
        entry: dict[str, Any] = dataclasses.asdict(result) | {
            "peak_ram_bytes": result.peak_ram_bytes,
            "peak_phase": result.peak_phase,
            "losses": result.losses,
        }
        if homes := [own["homes"] for own in result.ranks if "homes" in own]:
            entry["homes"] = {tier: sum(own[tier] for own in homes) for tier in homes[0]}
            entry["process_memory_bytes"] = result.peak_ram_bytes - entry["homes"]["host_bytes"]
        if result.error is not None:
            return entry
        steps, seconds = result.measured_steps, result.step_seconds
        entry |= {
            "step_seconds": seconds,
            "tokens_per_second": self.job.tokens / seconds,
            "swap_bytes_per_step": statistics.median(
                step.get("swap_read_bytes", 0) + step.get("swap_write_bytes", 0) for step in steps
            ),
        }
        if name == "fastoffload":
            for key in ("reduction_wait_seconds", "reduced_bytes"):
                entry[f"{key}_per_step"] = statistics.median(step.get(key, 0) for step in steps)
            if pairs := list(zip(result.losses, self.other_losses, strict=False)):
                entry["loss_gaps"] = [abs(ours - theirs) for ours, theirs in pairs]
            entry["steps_over_floor"] = {
                label: [step["seconds"] / floor.seconds for step in steps]
                for label, floor in floors.items()
            }
        elif name != "compute" and (ours := self.succeeded("fastoffload")):
            entry["fastoffload_speedup"] = seconds / ours.step_seconds
        return entry
