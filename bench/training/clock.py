"""Step timing that is fair to an optimizer whose update overlaps the next forward pass."""

import time
from pathlib import Path
from typing import Any

import psutil
import torch

from .jobs import Job
from .model import GPUS, RANK
from .record import Record

MOST_SKIPPED_STEPS = 16
_TRAFFIC = [f"{way}_bytes" for way in ("h2d", "d2h", "d2d", "swap_read", "swap_write", "reduced")]


class StepClock:
    """Times a step from the end of one backward pass to the end of the next.

    That period holds one whole update and one whole forward and backward pass, however they
    overlap. N steps therefore take N + 1 passes. A step whose update was skipped does not count.
    """

    def __init__(self, job: Job, system: str, path: Path) -> None:
        self.record = Record()
        self._job, self._system, self._path = job, system, path
        self._born = psutil.Process().create_time()
        self._engine: Any = None
        self._totals: dict[str, float] = {}
        self._applied_count = self._skipped_count = 0

    def phase(self, name: str) -> None:
        """Say what the job does from now on, so that a peak in RAM can be put down to it."""
        self.record.phase = name
        self.record.write(self._path)
        self._say(name)

    def start(self, model: torch.nn.Module, optimizer: object = None) -> None:
        """End the start-up, during which some systems pass the whole model through the GPU."""
        # ZeRO-3 leaves its parameters empty.
        self.record.parameters = sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters())
        self._engine = optimizer if hasattr(optimizer, "stalls") else None
        if GPUS:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self.phase("train")

    def end_backward(self, loss: torch.Tensor, *, skipped: bool = False) -> bool:
        """Close the open step, whose update may have been `skipped`. Returns if more are wanted."""
        self.record.losses.append(loss.item())  # Waits for the compute stream only.
        before, self._totals = self._totals, self._read_totals()
        step = {name: total - before.get(name, 0) for name, total in self._totals.items()}
        text = f"{self._count(step, skipped)} {step['seconds']:.3f} s" if before else "first pass"
        self._say(f"{text}, loss {self.record.losses[-1]:.4f}")
        self.note_gpu_peaks()
        return len(self.record.steps) < self._job.steps

    def note_gpu_peaks(self) -> None:
        """After every pass, since fastoffload resets torch's peaks to measure activations."""
        record = self.record
        if GPUS:
            lent = record.stats.get("lent_bytes", 0)  # It is not torch's.
            allocated = torch.cuda.max_memory_allocated() + lent
            reserved = torch.cuda.max_memory_reserved() + lent
            record.peak_allocated_nbytes = max(record.peak_allocated_nbytes, allocated)
            record.peak_reserved_nbytes = max(record.peak_reserved_nbytes, reserved)
        record.write(self._path)

    def _read_totals(self) -> dict[str, float]:
        totals = {"seconds": time.perf_counter()}
        if self._engine:
            self.record.stats = self._engine.stats()
            totals |= {name: self.record.stats[name] for name in _TRAFFIC}
            totals |= {f"wait_{cause}": waited for cause, waited in self._engine.stalls().items()}
        return totals

    def _count(self, step: dict[str, float], skipped: bool) -> str:
        if skipped:
            self._skipped_count += 1
            if self._skipped_count > MOST_SKIPPED_STEPS:
                raise RuntimeError(f"{self._skipped_count} steps overflowed. Use --dtype bf16.")
            return "skipped step"
        self._applied_count += 1
        if self._applied_count <= self._job.warmup:
            return "warm-up step"
        self.record.steps.append(step)
        return "step"

    def _say(self, text: str) -> None:
        if RANK == 0:
            print(f"[{self._system} {time.time() - self._born:5.1f} s] {text}", flush=True)
