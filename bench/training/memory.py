"""A job's peak RAM, read from outside it without slowing it."""

import os
import time
from pathlib import Path

from .sizes import MIB

_PAGE_NBYTES = os.sysconf("SC_PAGE_SIZE")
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
    """Tracks the summed PSS of a process group, and the fall in MemAvailable.

    Reading PSS walks a process's page tables under its mmap lock, which takes up to a second at
    100 GiB. RSS is a counter. So each sample is RSS less the part that other processes were
    sharing at the last exact reading. Exact readings are taken during start-up, when a process
    joins or leaves the group, and before a job is ended for passing the cap.
    """

    def __init__(self, group: int, baseline_bytes: int, cap_bytes: int | None) -> None:
        self.peak_pss_bytes = 0
        self.peak_fall_bytes = 0
        self._group = group
        self._baseline_bytes = baseline_bytes
        self._cap_bytes = cap_bytes
        self._seen = {group}
        self._shared_bytes: dict[int, int] = {}
        self._next_exact_reading = 0.0

    @property
    def peak_bytes(self) -> int:
        return max(self.peak_pss_bytes, self.peak_fall_bytes)

    @property
    def over_cap(self) -> bool:
        return self._exceeds_cap(self.peak_bytes)

    def sample(self, *, timed: bool) -> None:
        # Between vfork and exec a process shows all of its parent's memory: wait to see it twice.
        present = _members(self._group)
        members, self._seen = present & self._seen, present
        if (
            members != self._shared_bytes.keys()
            or (not timed and time.monotonic() >= self._next_exact_reading)
            or self._exceeds_cap(self._pss_bytes())
        ):
            self._read_exactly(members)
        self.peak_pss_bytes = max(self.peak_pss_bytes, self._pss_bytes())
        self.peak_fall_bytes = max(self.peak_fall_bytes, _used_bytes() - self._baseline_bytes)

    def _exceeds_cap(self, nbytes: int) -> bool:
        return self._cap_bytes is not None and nbytes > self._cap_bytes

    def _pss_bytes(self) -> int:
        return sum(max(0, _rss_bytes(pid) - shared) for pid, shared in self._shared_bytes.items())

    def _read_exactly(self, members: set[int]) -> None:
        start = time.monotonic()
        self._shared_bytes = {pid: _shared_bytes(pid) for pid in members}
        self._next_exact_reading = start + (time.monotonic() - start) / _EXACT_READING_SHARE


def _read_kib_fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines() if line.endswith(" kB"))
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows}


def _used_bytes() -> int:
    # Not MemAvailable alone: a virtual machine may be given more RAM while the job runs.
    fields = meminfo()
    return fields["MemTotal"] - fields["MemAvailable"]


def _members(group: int) -> set[int]:
    def is_member(pid: int) -> bool:
        try:
            return os.getpgid(pid) == group
        except OSError:
            return False

    return set(filter(is_member, (int(name) for name in os.listdir("/proc") if name.isdigit())))


def _rss_bytes(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * _PAGE_NBYTES
    except OSError:  # It has just ended.
        return 0


def _shared_bytes(pid: int) -> int:
    try:
        fields = _read_kib_fields(Path(f"/proc/{pid}/smaps_rollup"))
    except OSError:  # It has ended, or the kernel has no such file. RSS can only overstate.
        return 0
    return fields.get("Rss", 0) - fields.get("Pss", 0)
