"""Keeping interleaved threads on one CPU, where none has to wake another or start cold."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_current_cpu = ctypes.CDLL(None).sched_getcpu


def confine(cpus: set[int], thread: int = 0) -> None:
    """By default the calling thread. It is only a hint."""
    with suppress(OSError):
        os.sched_setaffinity(thread, cpus)


def _threads() -> set[int]:
    with suppress(OSError):
        return set(map(int, os.listdir("/proc/self/task")))
    return set()


@contextmanager
def on_one_cpu() -> Iterator[None]:
    """Threads that start meanwhile, such as swap's or NCCL's, inherit it until the block ends."""
    allowed, only, before = os.sched_getaffinity(0), {_current_cpu()}, _threads()
    try:
        if before:
            confine(only)
        yield
    finally:
        confine(allowed)
        for thread in _threads() - before:
            with suppress(OSError):
                if os.sched_getaffinity(thread) == only:
                    confine(allowed, thread)
