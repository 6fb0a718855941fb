"""What a job's ranks report, printed as it comes and merged into one result."""

import json
import os
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from .sizes import gib

Facts = dict[str, Any]

_TAIL_LINES = 40
_OUTPUT_LINES = 1000


@dataclass(kw_only=True, slots=True)
class Result:
    """What one system did. A failed one keeps whatever was measured before it failed.

    Attributes:
        first_step_seconds: From the start of the process to the end of its first update.
        preloaded: Whether it was forked with torch and transformers already imported.
        ram_by_phase: The peak ``pss_bytes`` and ``fall_bytes`` in each of rank 0's phases.
        steps: Each step's ``seconds``, its ``kind`` (warm-up, measured, later or skipped), the
            ``loss`` after it, and the bytes that it moved and the seconds that it waited, if known.
        facts: Everything else that was reported: settings, versions, GPU memory.
        ranks: Each rank's own facts. In `steps` and `facts` they are merged.
        output: The last lines that the ranks printed, fastoffload's plan among them.
    """

    error: str | None = None
    error_tail: list[str] = field(default_factory=list)
    startup_seconds: float | None = None
    first_step_seconds: float | None = None
    preloaded: bool = False
    wall_seconds: float = 0.0
    peak_pss_bytes: int = 0
    peak_available_fall_bytes: int = 0
    ram_by_phase: dict[str, dict[str, int]] = field(default_factory=dict)
    seconds_by_phase: dict[str, float] = field(default_factory=dict)
    steps: list[Facts] = field(default_factory=list)
    facts: Facts = field(default_factory=dict)
    ranks: list[Facts] = field(default_factory=list)
    output: list[str] = field(default_factory=list)

    @property
    def peak_ram_bytes(self) -> int:
        return max(self.peak_pss_bytes, self.peak_available_fall_bytes)

    @property
    def peak_phase(self) -> str | None:
        peaks = self.ram_by_phase
        return max(peaks, key=lambda phase: max(peaks[phase].values()), default=None)

    @property
    def measured_steps(self) -> list[Facts]:
        return [step for step in self.steps if step["kind"] == "measured"]

    @property
    def later_steps(self) -> list[Facts]:
        return [step for step in self.steps if step["kind"] == "later"]

    @property
    def step_seconds(self) -> float:
        return float(statistics.median(step["seconds"] for step in self.measured_steps))

    @property
    def losses(self) -> list[float]:
        """Before the first applied step, and after each."""
        first = [self.facts["first_loss"]] if "first_loss" in self.facts else []
        return first + [step["loss"] for step in self.steps if step["kind"] != "skipped"]


class Progress:
    """Follows the events and the output of each rank."""

    def __init__(
        self, label: str, events: Sequence[BinaryIO], outputs: Sequence[BinaryIO], start: float
    ) -> None:
        self.result = Result(error="unfinished", ranks=[{} for _ in events])
        self.phase = "start"
        self._label = label
        self._events = events
        self._outputs = outputs
        self._tails: list[deque[str]] = [deque(maxlen=_TAIL_LINES) for _ in events]
        self._steps: list[list[Facts]] = [[] for _ in events]
        self._done: set[int] = set()
        self._start = self._last_read = start

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def read(self) -> bool:
        """Return whether there was an event."""
        result, now, any_event = self.result, time.monotonic(), False
        spent = result.seconds_by_phase
        spent[self.phase] = spent.get(self.phase, 0.0) + now - self._last_read
        self._last_read, result.wall_seconds = now, self.seconds
        for rank, (events, output) in enumerate(zip(self._events, self._outputs, strict=True)):
            for line in _whole_lines(output):
                marked = f"{rank}: {line}" if len(self._events) > 1 else line
                self._tails[rank].append(marked)
                result.output.append(marked)
                self.say(f"| {marked}")
            for line in _whole_lines(events):
                self._handle(rank, *json.loads(line))
                any_event = True
        del result.output[:-_OUTPUT_LINES]
        return any_event

    def finish(self, error: str | None) -> Result:
        self.read()
        result = self.result
        is_done = len(self._done) == len(self._events)
        result.error = error or (None if is_done else "exited before its last step")
        if result.error:
            result.error_tail = [line for tail in self._tails for line in tail]
        peak = f"peak RAM {gib(result.peak_ram_bytes)} ({result.peak_phase})"
        self.say(f"{result.error or 'finished'}; {peak}")
        return result

    def say(self, text: str) -> None:
        print(f"{time.strftime('%T')} [{self._label} {self.seconds:5.1f} s] {text}", flush=True)

    def _handle(self, rank: int, event: str, facts: Facts) -> None:
        result = self.result
        if event == "step":
            self._steps[rank].append(facts)
            if min(map(len, self._steps)) > (index := len(result.steps)):
                self._add_step([steps[index] for steps in self._steps])
            return
        if event == "first_step":
            result.first_step_seconds = facts["monotonic"] - self._start
            return
        result.ranks[rank] |= facts
        for name in facts:
            result.facts[name] = _merge(name, [own[name] for own in result.ranks if name in own])
        if event == "done":
            self._done.add(rank)
        elif event == "first_pass" and all("first_loss" in own for own in result.ranks):
            self.say(f"first forward and backward: loss {result.facts['first_loss']:.4f}")
        elif event == "ready" and rank == 0:
            result.startup_seconds = self.seconds
            self.say("ready")
        elif event == "phase" and rank == 0:
            self.phase = facts["phase"]
            self.say(f"phase: {self.phase}")

    def _add_step(self, reports: list[Facts]) -> None:
        step = {name: _merge(name, [each[name] for each in reports], sum) for name in reports[0]}
        self.result.steps.append(step)
        swapped = step.get("swap_read_bytes", 0) + step.get("swap_write_bytes", 0)
        reducing = step.get("reduction_wait_seconds")
        self.say(
            f"step {len(self.result.steps)} ({step['kind']}): {step['seconds']:.3f} s, "
            f"loss {step['loss']:.4f}"
            + (f", swapped {gib(swapped)}" if swapped else "")
            + (f", {reducing:.1f} s waiting for the reduction" if reducing else "")
        )


def _merge(name: str, values: list[Any], for_bytes: Any = max) -> Any:
    """The mean of losses, the longest of times, and otherwise the first rank's word."""
    if None in values:
        return values[0]
    if name.endswith("loss"):
        return statistics.fmean(values)
    if name.endswith("_bytes"):
        return for_bytes(values)
    return max(values) if name.endswith(("seconds", "retries")) else values[0]


def _whole_lines(stream: BinaryIO) -> Iterator[str]:
    while (line := stream.readline()).endswith(b"\n"):
        yield line.decode(errors="replace").rstrip()
    stream.seek(-len(line), os.SEEK_CUR)
