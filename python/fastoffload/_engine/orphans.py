"""Ending the forked workers of a process that was killed.

A fork inherits the swap files and the sockets to the other ranks. While it lives, the disk stays
full, and the other ranks wait in their collectives. A DataLoader worker watches its parent, but
misses a death that comes before it starts, or while it is blocked on a full pipe.
"""

import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time

_LOOK_SECONDS = 0.5


def _end_after(parent: int | None) -> None:
    # PR_SET_PDEATHSIG would fire when the thread that forked ends, with its process still alive.
    while os.getppid() == parent:
        time.sleep(_LOOK_SECONDS)
    os._exit(1)


def _in_the_child(_: object) -> None:
    """Only a daemon ends with its parent, as it does when the parent exits in order."""
    parent = multiprocessing.parent_process()
    if parent and multiprocessing.current_process().daemon:
        threading.Thread(target=_end_after, args=(parent.pid,), daemon=True).start()


@functools.cache
def end_workers_with_this_process() -> None:
    """Holds for the workers that multiprocessing forks from now on."""
    multiprocessing.util.register_after_fork(sys.modules[__name__], _in_the_child)
