"""Step time, stalls, memory and swap traffic, for Trainer's logs."""

import time
from collections import defaultdict

from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._ranks.world import Ranks
from fastoffload._sizes import GIB

_PREFIX = "offload/"
_SIZES = {
    "gpu_bytes": "gpu_gib",
    "host_bytes": "host_gib",
    "swap_bytes": "swap_gib",
    "swap_read_bytes": "swap_read_gib",
    "swap_write_bytes": "swap_write_gib",
}


def _clocks(optimizer: OffloadOptimizer) -> dict[str, float]:
    stalls = {f"stall_{cause}_seconds": value for cause, value in optimizer.stalls().items()}
    return {"step_seconds": time.perf_counter(), **stalls}


class Figures:
    """Times steps from their first batch to their end, so evaluation and saving do not count."""

    def __init__(self) -> None:
        self._started: dict[str, float] | None = None
        self._seconds: dict[str, float] = defaultdict(float)
        self._due: dict[str, float] = {}
        self._steps = 0

    def start_step(self, optimizer: OffloadOptimizer) -> None:
        self._started = _clocks(optimizer)

    def end_step(self, optimizer: OffloadOptimizer, *, will_log: bool) -> None:
        """Collective if `will_log`."""
        started, self._started = self._started, None
        if started is not None:
            self._steps += 1
            for name, now in _clocks(optimizer).items():
                self._seconds[name] += now - started[name]
        if will_log and self._steps:
            self._due = {name: seconds / self._steps for name, seconds in self._seconds.items()}
            self._seconds.clear()
            self._steps = 0
            by_rank = Ranks.current().gather(optimizer.stats())
            for key, name in _SIZES.items():
                self._due[name] = sum(stats[key] for stats in by_rank) / GIB

    def take(self) -> dict[str, float]:
        """Seconds are this rank's, for a mean step since the last log. Sizes are of all ranks."""
        due, self._due = self._due, {}
        return {_PREFIX + name: float(f"{value:.5g}") for name, value in due.items()}
