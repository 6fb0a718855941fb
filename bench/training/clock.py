"""Step timing that is fair to an optimizer whose update overlaps the next forward pass."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .job import Job

MAX_SKIPPED_STEPS = 16

Emit = Callable[[str, Mapping[str, Any]], None]


class StepClock:
    """Times a step as the period from the end of one backward pass to the end of the next.

    That period holds one whole update and one whole forward and backward pass, however they
    overlap. N steps therefore take N + 1 passes, and no update is run that is not timed.

    The job's later steps, of another number of micro-batches, follow on from the measured ones.
    """

    def __init__(self, job: Job, emit: Emit) -> None:
        self.warmup = job.warmup
        self.counters: Callable[[], dict[str, float]] = dict  # Totals, to report per step.
        self.state: Callable[[], dict[str, Any]] = dict  # Facts to renew after every pass.
        self.after_steps: Callable[[], None] = lambda: None  # Not timed.
        self.micro_batches = job.accumulate  # In the next step.
        self._job = job
        self._later_count = job.then_steps if job.then_accumulate else 0
        self._emit = emit
        self._gpu_peaks: dict[str, int] = {}
        self._applied_count = 0
        self._skipped_count = 0
        self._was_applied = True
        self._previous: tuple[float, dict[str, float]] | None = None

    def start(self) -> None:
        """End the start-up. Some systems pass the whole model through the GPU during it."""
        peak_nbytes = None
        if torch.cuda.is_available():
            peak_nbytes = torch.cuda.max_memory_allocated()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self._emit("ready", {"startup_gpu_allocated_bytes": peak_nbytes, **self.state()})
        self.phase("step")

    def phase(self, name: str) -> None:
        """Say what the job does from now on, so that a peak in RAM can be put down to it."""
        self._emit("phase", {"phase": name})

    def end_backward(self, loss: torch.Tensor) -> bool:
        """Close the step that is open, and return whether another is wanted."""
        value = loss.item()  # Waits for the compute stream only, as a loop that logs does.
        now, totals = time.perf_counter(), self.counters()
        if self._previous is None:
            self._emit("first_pass", {"first_loss": value})
        else:
            then, earlier = self._previous
            moved = {name: total - earlier.get(name, 0) for name, total in totals.items()}
            self._emit("step", {"seconds": now - then, "loss": value, **self._count(), **moved})
        self._previous = now, totals
        beyond = self._applied_count - self.warmup - self._job.steps
        # After every pass, since fastoffload resets torch's peaks to measure activations.
        peaks = _gpu_peaks().items()
        self._gpu_peaks = {name: max(n, self._gpu_peaks.get(name, 0)) for name, n in peaks}
        self.note(**self._gpu_peaks, **(self.state() if beyond <= 0 else {}))
        if beyond == 0 and self._was_applied:
            self.after_steps()
            self.micro_batches = self._job.then_accumulate
            self._previous = time.perf_counter(), totals
        if beyond < self._later_count:
            return True
        self.finish()
        return False

    def finish(self) -> None:
        self._emit("done", {})

    def end_update(self, *, applied: bool) -> None:
        self._was_applied = applied

    def end_first_step(self) -> None:
        """The first update is complete."""
        self._emit("first_step", {"monotonic": time.monotonic()})

    def note(self, **facts: object) -> None:
        """Add `facts` to this system's result."""
        self._emit("note", facts)

    def _count(self) -> dict[str, str]:
        if self._was_applied:
            self._applied_count += 1
            if self._applied_count > self.warmup + self._job.steps:
                return {"kind": "later"}
            return {"kind": "measured" if self._applied_count > self.warmup else "warm-up"}
        self._skipped_count += 1
        if self._skipped_count > MAX_SKIPPED_STEPS:
            raise RuntimeError(f"{self._skipped_count} steps overflowed; lower --loss-scale")
        return {"kind": "skipped"}


def _gpu_peaks() -> dict[str, int]:
    if not torch.cuda.is_available():
        return {}
    stats = torch.cuda.memory_stats()
    return {
        "gpu_allocated_bytes": stats.get("allocated_bytes.all.peak", 0),
        "gpu_reserved_bytes": stats.get("reserved_bytes.all.peak", 0),
        # Each one stalls the GPU, so a count above zero means that the budget is too tight.
        "gpu_allocator_retries": stats.get("num_alloc_retries", 0),
    }
