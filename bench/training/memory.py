"""A job's RAM, read from outside it without slowing it."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

_NOISE_NBYTES = 16 << 20


def kernel_nbytes(path: str, field: str) -> int:
    """A line of a file such as /proc/meminfo."""
    lines = Path(path).read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def _used_nbytes() -> int:
    # Not MemAvailable alone: a virtual machine may be given more RAM while the job runs.
    memory = psutil.virtual_memory()
    return int(memory.total - memory.available)


class RamGauge:
    """The larger of some processes' own memory and the fall in MemAvailable since it was made.

    PSS would be the exact figure for the first, but reading it walks the page tables under the
    process's lock, for up to a second at 100 GiB. So it is put together from counters: the
    processes' anonymous memory, and the rise in the machine's `Mapped`, which counts a shared page
    once. PSS is read only to confirm that `cap` has been passed.
    """

    def __init__(self, cap: int) -> None:
        self._cap, self._used = cap, _used_nbytes()
        for _ in range(50):  # Until the kernel has released what an earlier job had pinned.
            time.sleep(0.1)
            self._used, before = _used_nbytes(), self._used
            if self._used > before - _NOISE_NBYTES:
                break
        self._mapped = kernel_nbytes("/proc/meminfo", "Mapped")

    def read(self, processes: Sequence[psutil.Process]) -> int:
        own = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes = [process.memory_info() for process in processes]
            mapped = [size.shared for size in sizes]
            rise = kernel_nbytes("/proc/meminfo", "Mapped") - self._mapped
            own = sum(size.rss - size.shared for size in sizes) + min(
                max([rise, *mapped]), sum(mapped)
            )
            if own > self._cap:
                own = sum(process.memory_full_info().pss for process in processes)
        return max(own, _used_nbytes() - self._used)
