"""A job's peak RAM, read from outside it without slowing it."""

import os
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from .sizes import MIB

_EXACT_READING_SHARE = 0.02


def meminfo() -> dict[str, int]:
    return _read_kib_fields(Path("/proc/meminfo"))


def settled_used_bytes() -> int:
    """RAM in use on the machine, once the kernel has released what an earlier job had pinned."""
    used = _used_bytes()
    for _ in range(50):
        time.sleep(0.1)
        used, before = _used_bytes(), used
        if used > before - 16 * MIB:
            break
    return used


class MemoryMonitor:
    """Tracks the summed PSS of some process groups, and the fall in MemAvailable.

    Reading PSS walks a process's page tables under its mmap lock, which takes up to a second at
    100 GiB. So a sample is put together from counters:

    - Anonymous memory is each process's own, less what it shared at the last exact reading.
    - Mapped files and shared memory are the rise in the machine's ``Mapped``, which counts a page
      once, kept between what the largest process maps and what all of them do.

    Exact readings are taken during start-up, when a process joins or leaves the job, and before a
    job is ended for passing the cap.
    """

    def __init__(self, groups: Collection[int], baseline_bytes: int, cap_bytes: int | None) -> None:
        self.pss_bytes = self.peak_pss_bytes = 0
        self.fall_bytes = self.peak_fall_bytes = 0
        self._groups = groups
        self._baseline_bytes = baseline_bytes
        self._cap_bytes = cap_bytes
        self._seen = set(groups)
        self._mapped_by_others_bytes = meminfo()["Mapped"]
        self._shared_anonymous_bytes: dict[int, int] = {}
        self._next_exact_reading = 0.0

    @property
    def peak_bytes(self) -> int:
        return max(self.peak_pss_bytes, self.peak_fall_bytes)

    @property
    def over_cap(self) -> bool:
        return self._exceeds_cap(self.peak_bytes)

    def sample(self, *, timed: bool) -> None:
        # Between vfork and exec a process shows all of its parent's memory: wait to see it twice.
        present = _members(self._groups)
        members, self._seen = present & self._seen, present
        self.pss_bytes = self._estimate()
        if (
            members != self._shared_anonymous_bytes.keys()
            or (not timed and time.monotonic() >= self._next_exact_reading)
            or self._exceeds_cap(self.pss_bytes)
        ):
            self.pss_bytes = self._read_exactly(members)
        self.fall_bytes = _used_bytes() - self._baseline_bytes
        self.peak_pss_bytes = max(self.peak_pss_bytes, self.pss_bytes)
        self.peak_fall_bytes = max(self.peak_fall_bytes, self.fall_bytes)

    def _exceeds_cap(self, nbytes: int) -> bool:
        return self._cap_bytes is not None and nbytes > self._cap_bytes

    def _estimate(self) -> int:
        anonymous, mapped = 0, [0]
        for pid, shared in self._shared_anonymous_bytes.items():
            status = _process_fields(pid, "status")
            anonymous += max(0, status["RssAnon"] - shared)
            mapped.append(status["RssFile"] + status["RssShmem"])
        rise = meminfo()["Mapped"] - self._mapped_by_others_bytes
        return anonymous + min(max(rise, *mapped), sum(mapped))

    def _read_exactly(self, members: set[int]) -> int:
        start = time.monotonic()
        rollups = {pid: _process_fields(pid, "smaps_rollup") for pid in members}
        self._next_exact_reading = start + (time.monotonic() - start) / _EXACT_READING_SHARE
        self._shared_anonymous_bytes = {
            pid: fields["Anonymous"] - fields.get("Pss_Anon", fields["Anonymous"])
            for pid, fields in rollups.items()
        }
        # Some kernels have no such file.
        return sum(fields["Pss"] for fields in rollups.values()) or self._estimate()


def _process_fields(pid: int, file: str) -> Counter[str]:
    try:
        return Counter(_read_kib_fields(Path(f"/proc/{pid}/{file}")))
    except OSError:  # It has just ended.
        return Counter()


def _read_kib_fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines() if line.endswith(" kB"))
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows}


def _used_bytes() -> int:
    # Not MemAvailable alone: a virtual machine may be given more RAM while the job runs.
    fields = meminfo()
    return fields["MemTotal"] - fields["MemAvailable"]


def _members(groups: Collection[int]) -> set[int]:
    def is_member(pid: int) -> bool:
        try:
            return os.getpgid(pid) in groups
        except OSError:
            return False

    return set(filter(is_member, (int(name) for name in os.listdir("/proc") if name.isdigit())))
