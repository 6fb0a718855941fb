"""The threads that move a checkpoint piece by piece, their buffers, and the progress they make."""

import mmap
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import torch

from fastoffload._planning.layout import ALIGNMENT, round_up
from fastoffload._sizes import MIB, format_size
from fastoffload._system.threads import starting_thread

PIECE_NBYTES = 4 * MIB

# Each reads, sums and writes in turn, so there must be enough to keep the disk's queue full.
_THREAD_COUNT = 6
_HUGE_PAGE_NBYTES = 2 * MIB
_PROGRESS_SECONDS = 10.0
_MADV_WIPEONFORK = 18  # Linux 4.14.

_buffers = threading.local()


def _allocate(nbytes: int) -> torch.Tensor:
    """In huge pages as far as it fills them: a disk takes only so many pages in one request."""
    memory = mmap.mmap(-1, nbytes + _HUGE_PAGE_NBYTES, mmap.MAP_PRIVATE)
    with torch.inference_mode(False):
        whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE_NBYTES
    with suppress(OSError):  # A kernel without them.
        memory.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    with suppress(OSError):  # A fork would make it copy-on-write under a direct transfer.
        memory.madvise(_MADV_WIPEONFORK)
    return whole[start : start + nbytes]


def scratch(purpose: str, nbytes: int) -> torch.Tensor:
    """This thread's buffer for `purpose`: aligned for direct I/O, and `nbytes` rounded up to it."""
    nbytes = round_up(max(nbytes, 1), ALIGNMENT)
    held: dict[str, torch.Tensor] = vars(_buffers)
    if purpose not in held or len(held[purpose]) < nbytes:
        held[purpose] = _allocate(nbytes)
    return held[purpose][:nbytes]


def typed_scratch(purpose: str, count: int, dtype: torch.dtype) -> torch.Tensor:
    return scratch(purpose, count * dtype.itemsize).view(dtype)[:count]


class Job(NamedTuple):
    work: Callable[[], None]
    nbytes: int


def run(jobs: Iterable[Job], what: str, total_nbytes: int) -> None:
    """`jobs` is read on this thread, a little ahead of the work. None runs on after a failure."""
    pending: deque[tuple[Future[None], int]] = deque()
    progress = _Progress(what, total_nbytes)

    def finish(down_to: int) -> None:
        while len(pending) > down_to:
            future, nbytes = pending.popleft()
            future.result()
            progress.advance(nbytes)

    pool = ThreadPoolExecutor(_THREAD_COUNT, "fo-checkpoint")
    try:
        for job in jobs:
            with starting_thread(what):
                pending.append((pool.submit(job.work), job.nbytes))
            finish(2 * _THREAD_COUNT)
        finish(0)
    finally:
        pool.shutdown(cancel_futures=True)


class _Progress:
    """Whole lines, since several ranks share a terminal and most runs end up in a log."""

    def __init__(self, what: str, total_nbytes: int) -> None:
        self._what = what
        self._total = total_nbytes
        self._done = 0
        self._start = self._last = time.monotonic()

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        now = time.monotonic()
        ends_a_long_one = self._done == self._total and self._last > self._start
        if now - self._last >= _PROGRESS_SECONDS or ends_a_long_one:
            self._last = now
            sizes = f"{format_size(self._done)} of {format_size(self._total)}"
            line = f"fastoffload: {self._what}: {sizes} in {now - self._start:.0f} s"
            print(line, file=sys.stderr, flush=True)
