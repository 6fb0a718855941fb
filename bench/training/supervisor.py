"""Runs one system, in a process for each rank, and holds it to the job's RAM cap."""

import contextlib
import dataclasses
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from .jobs import GIB, Job
from .memory import RamGauge
from .record import Record

_SAMPLE_SECONDS = 0.1
_RANK_COMMAND = [sys.executable, "-u", "-m", f"{__package__}.rank"]


@dataclasses.dataclass(kw_only=True, slots=True)
class Result:
    """What one system did. A failed one keeps what was measured before it failed."""

    job: Job
    error: str | None = None
    ranks: list[Record] = dataclasses.field(default_factory=list)
    ram_by_phase: dict[str, int] = dataclasses.field(default_factory=dict)
    start_seconds: float = 0.0  # Until the first step begins.
    lower_bound: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def peak_ram_nbytes(self) -> int:
        return max(self.ram_by_phase.values(), default=0)

    @property
    def losses(self) -> list[float]:
        return list(map(statistics.fmean, zip(*(r.losses for r in self.ranks), strict=False)))

    def each_step(self, key: str = "seconds") -> list[float]:
        """The largest of any rank."""
        steps = zip(*(rank.steps for rank in self.ranks), strict=False)
        return [max(own.get(key, 0) for own in step) for step in steps]

    def after(self, earlier: "Result | None") -> "Result":
        """With the steps of an earlier round before its own."""
        if earlier:
            self.error = self.error or earlier.error
            for rank, before in zip(self.ranks, earlier.ranks, strict=True):
                rank.steps[:0] = before.steps
        return self

    def median(self, key: str = "seconds") -> float:
        return statistics.median(self.each_step(key))


def supervise(label: str, job: Job, scratch: str) -> Result:
    """The ranks print for themselves, and have `scratch` as their TMPDIR."""
    # With no cap, it is ended before the kernel picks a process of its own.
    cap = int(job.ram_cap * GIB or 0.99 * psutil.virtual_memory().available)
    result, gauge, start = Result(job=job), RamGauge(cap), time.monotonic()
    threads = max(len(os.sched_getaffinity(0)) // job.ranks, 1)
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "TMPDIR": scratch}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=scratch))
        paths = [Path(folder, f"{rank}.json") for rank in range(job.ranks)]
        processes = []
        for rank, path in enumerate(paths):
            command = [*_RANK_COMMAND, label, json.dumps(dataclasses.asdict(job)), str(path)]
            own = {"RANK": str(rank)} if job.ranks > 1 else {}
            processes.append(stack.enter_context(psutil.Popen(command, env=environment | own)))
            stack.callback(_end, processes[-1])

        while not result.error and (running := [p for p in processes if p.poll() is None]):
            phase, nbytes = Record.read(paths[0]).phase, gauge.read(running)
            result.ram_by_phase[phase] = max(result.ram_by_phase.get(phase, 0), nbytes)
            if "train" not in result.ram_by_phase:
                result.start_seconds = time.monotonic() - start
            if nbytes > cap:
                result.error = f"passed {cap / GIB:.1f} GiB of RAM in the phase {phase!r}"
            time.sleep(_SAMPLE_SECONDS)
            result.error = result.error or _failure(processes)
        result.error = result.error or _failure(processes)
        result.ranks = list(map(Record.read, paths))
    return result


def _failure(processes: list[psutil.Popen]) -> str | None:
    statuses = enumerate(process.poll() for process in processes)
    return next((f"rank {rank} ended with status {code}" for rank, code in statuses if code), None)


def _end(process: psutil.Popen) -> None:
    if process.poll() is None:
        process.kill()
