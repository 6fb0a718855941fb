"""Saying why a rank ended, which after SIGKILL it cannot do itself."""

import contextlib
import re
import signal
from pathlib import Path

from fastoffload import _native
from fastoffload._sizes import format_size
from fastoffload.errors import FastOffloadError

_SCARCE_SHARE = 0.03
_RECENT_SAMPLES = 20
_FREE_RAM = "Lower --host-memory, add a --swap-dir, or use fewer data loader workers."
_HINTS = {
    signal.SIGBUS: "/dev/shm or the swap disk may be full. In Docker, raise --shm-size.",
    signal.SIGILL: "A library was built for another CPU. Set PYTHONFAULTHANDLER=1 to see which.",
    signal.SIGSEGV: "Set PYTHONFAULTHANDLER=1 to see where.",
}


class MemoryWatch:
    """Evidence of a shortage of RAM since it was made. `root` stands for "/"."""

    def __init__(self, root: str = "/") -> None:
        self._root = root
        self._kills_before = self._kills()
        self._total = 0
        self._available: list[int] = []
        self.sample()

    def _kills(self) -> int | None:
        """Those for a cgroup's limit are counted too."""
        with contextlib.suppress(OSError):
            text = Path(self._root, "proc/vmstat").read_text()
            if match := re.search(r"^oom_kill (\d+)$", text, re.MULTILINE):
                return int(match[1])
        return None

    def sample(self) -> None:
        with contextlib.suppress(FastOffloadError):
            self._total, available, _ = _native.read_limits(self._root)
            self._available = [*self._available[-_RECENT_SAMPLES:], available]

    def verdict(self) -> str:
        kills = self._kills()
        least = min(self._available, default=0)
        level = f"{format_size(least)} of {format_size(self._total)} of RAM was free just before"
        if kills != self._kills_before:
            return (
                "Memory is the likely cause: the kernel's out-of-memory killer ran, and "
                f"{level}. {_FREE_RAM}"
            )
        if least < _SCARCE_SHARE * self._total:  # Daemons and schedulers act before the kernel.
            return f"Memory is the likely cause: only {level}. {_FREE_RAM}"
        killer = "" if kills is None else ", and the kernel's out-of-memory killer did not run"
        return (
            f"Memory is not the likely cause: {level}{killer}. Look for a scheduler's limit or "
            "another process that sent the signal."
        )


def describe_death(rank: int, code: int, memory: MemoryWatch) -> str:
    """`code` is an exit code, or a signal's number negated."""
    if code > 0:
        return f"rank {rank} exited with code {code}."
    names = {member.value: member.name for member in signal.Signals}
    hints: dict[int, str] = {signal.SIGKILL: memory.verdict()}
    hints.update(_HINTS.items())
    name = names.get(-code, f"signal {-code}")
    return f"rank {rank} was killed by {name}. {hints.get(-code, '')}".rstrip()
