"""Runs one system in a child process, relays its progress, and holds it to its limits."""

import contextlib
import dataclasses
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from .job import Budget, Job
from .memory import MemoryMonitor, settled_used_bytes
from .sizes import gib

_SAMPLE_SECONDS = 0.1
_TAIL_LINES = 40


@dataclass(kw_only=True, slots=True)
class Result:
    """What one system did. A failed one keeps whatever was measured before it failed.

    Attributes:
        steps: Each step's ``seconds``, its ``kind`` (warm-up, measured or skipped), the ``loss``
            after it, and for fastoffload the bytes that it moved.
        facts: Everything else that the child reported: settings, versions, GPU memory.
    """

    error: str | None = None
    error_tail: list[str] = field(default_factory=list)
    startup_seconds: float | None = None
    wall_seconds: float = 0.0
    peak_pss_bytes: int = 0
    peak_available_fall_bytes: int = 0
    steps: list[dict[str, Any]] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def peak_ram_bytes(self) -> int:
        return max(self.peak_pss_bytes, self.peak_available_fall_bytes)

    @property
    def measured_steps(self) -> list[dict[str, Any]]:
        return [step for step in self.steps if step["kind"] == "measured"]

    @property
    def step_seconds(self) -> float:
        return float(statistics.median(step["seconds"] for step in self.measured_steps))


def run_system(
    system: str, job: Job, budget: Budget, *, ram_cap: int | None, timeout: float
) -> Result:
    request = {
        "system": system,
        "job": dataclasses.asdict(job),
        "budget": dataclasses.asdict(budget),
    }
    command = [sys.executable, "-m", f"{__package__}.child", json.dumps(request)]
    return supervise(system, command, ram_cap=ram_cap, timeout=timeout)


def supervise(label: str, command: list[str], *, ram_cap: int | None, timeout: float) -> Result:
    """Run `command`, with one more argument: the descriptor that it writes its events to."""
    baseline_bytes = settled_used_bytes()
    # Files rather than pipes, so that a child never waits for this process while it is timed.
    with (
        tempfile.TemporaryDirectory() as scratch,
        Path(scratch, "events").open("ab") as event_sink,
        Path(scratch, "output").open("ab") as output_sink,
        Path(scratch, "events").open("rb") as events,
        Path(scratch, "output").open("rb") as output,
    ):
        progress = _Progress(label, events, output)
        child = subprocess.Popen(
            [*command, str(event_sink.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=output_sink,
            stderr=output_sink,
            pass_fds=[event_sink.fileno()],
            env=_environment(scratch),
            start_new_session=True,
        )
        monitor = MemoryMonitor(child.pid, baseline_bytes, ram_cap)
        try:
            error = _watch(child, progress, monitor, timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        return progress.finish(error, monitor)


def _environment(scratch: str) -> dict[str, str]:
    return os.environ | {
        "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": scratch,
    }


class _Progress:
    """Follows a child's events and output, printing them and building its result."""

    def __init__(self, label: str, events: BinaryIO, output: BinaryIO) -> None:
        self.result = Result()
        self._label = label
        self._events = events
        self._output = output
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._start = time.monotonic()
        self._done = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def read(self) -> None:
        for line in _whole_lines(self._output):
            self._tail.append(line)
            self._say(f"| {line}")
        for line in _whole_lines(self._events):
            self._handle(*json.loads(line))

    def finish(self, error: str | None, monitor: MemoryMonitor) -> Result:
        self.read()
        result = self.result
        result.wall_seconds = self.seconds
        result.peak_pss_bytes = monitor.peak_pss_bytes
        result.peak_available_fall_bytes = monitor.peak_fall_bytes
        result.error = error or (None if self._done else "exited before its last step")
        if result.error:
            result.error_tail = list(self._tail)
        self._say(f"{result.error or 'finished'}; peak RAM {gib(result.peak_ram_bytes)}")
        return result

    def _handle(self, event: str, facts: dict[str, Any]) -> None:
        if event == "step":
            self.result.steps.append(facts)
            swapped = facts.get("swap_read_bytes", 0) + facts.get("swap_write_bytes", 0)
            self._say(
                f"step {len(self.result.steps)} ({facts['kind']}): {facts['seconds']:.3f} s, "
                f"loss {facts['loss']:.4f}" + (f", swapped {gib(swapped)}" if swapped else "")
            )
            return
        self.result.facts |= facts
        if event == "ready":
            self.result.startup_seconds = self.seconds
            self._say("ready")
        elif event == "first_pass":
            self._say(f"first forward and backward: loss {facts['first_loss']:.4f}")
        elif event == "done":
            self._done = True

    def _say(self, text: str) -> None:
        print(f"[{self._label} {self.seconds:5.1f} s] {text}", flush=True)


def _watch(
    child: subprocess.Popen[bytes], progress: _Progress, monitor: MemoryMonitor, timeout: float
) -> str | None:
    """Return why `child` failed or has to be ended, or None once it has succeeded."""
    while child.poll() is None:
        progress.read()
        monitor.sample(timed=progress.result.startup_seconds is not None)
        if monitor.over_cap:
            return (
                f"passed the RAM cap (PSS {gib(monitor.peak_pss_bytes)}, "
                f"fall in MemAvailable {gib(monitor.peak_fall_bytes)})"
            )
        if progress.seconds > timeout:
            child.send_signal(signal.SIGUSR1)  # It prints every thread's stack, for the tail.
            time.sleep(0.5)
            return f"timed out after {timeout:g} s"
        time.sleep(_SAMPLE_SECONDS)
    if child.returncode < 0:
        return f"ended by signal {-child.returncode} ({signal.strsignal(-child.returncode)})"
    return f"exited with status {child.returncode}" if child.returncode else None


def _whole_lines(stream: BinaryIO) -> Iterator[str]:
    while (line := stream.readline()).endswith(b"\n"):
        yield line.decode(errors="replace").rstrip()
    stream.seek(-len(line), os.SEEK_CUR)
