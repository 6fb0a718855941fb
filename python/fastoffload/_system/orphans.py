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


def _end_after(parent: int) -> None:
    # PR_SET_PDEATHSIG would fire when the thread that forked ends, with its process still alive.
    while os.getppid() == parent:
        time.sleep(_LOOK_SECONDS)
    os._exit(1)


@functools.cache
def _end_workers_with(pid: int) -> None:
    def in_the_child(_: object) -> None:
        # A fork server's worker comes here if the script that it imports loads a model.
        parent = multiprocessing.parent_process()
        if parent and parent.pid == pid and multiprocessing.current_process().daemon:
            threading.Thread(target=_end_after, args=(pid,), daemon=True).start()

    multiprocessing.util.register_after_fork(sys.modules[__name__], in_the_child)


def end_workers_with_this_process() -> None:
    """Holds for the daemons that multiprocessing forks from it, which an orderly exit ends too."""
    _end_workers_with(os.getpid())
