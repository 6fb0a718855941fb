"""Tells a slow job from one that hangs. CPU time cannot, since a rank that waits for NCCL spins."""

import time
from pathlib import Path

from .sizes import MIB, gib

_WORK_NBYTES = 32 * MIB


class Activity:
    """Work is an event, or enough bytes moved on a disk or on loopback, or RAM taken or freed."""

    def __init__(self) -> None:
        self._first = self._latest = _traffic()
        self._at_last_work = self._first | {"RAM": 0}
        self._last_work = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._last_work

    def sample(self, ram_bytes: int, *, has_news: bool) -> None:
        self._latest = _traffic()
        now = self._latest | {"RAM": ram_bytes}
        moved = sum(abs(now[name] - then) for name, then in self._at_last_work.items())
        if has_news or moved >= _WORK_NBYTES:
            self._at_last_work, self._last_work = now, time.monotonic()

    def describe(self) -> str:
        return ", ".join(f"{name} {gib(n - self._first[name])}" for name, n in self._latest.items())


def _traffic() -> dict[str, int]:
    """Running totals for the whole machine."""
    kib = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    devices = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    return {
        "read": int(kib.get("pgpgin", 0)) * 1024,
        "written": int(kib.get("pgpgout", 0)) * 1024,
        "loopback": sum(int(row.split()[0]) for name, _, row in devices if name.strip() == "lo"),
    }
