"""Letting gloo's threads drop their last collective before the interpreter ends.

One reports a collective as done and then frees its tensors, for which it takes the GIL. If the
script has ended meanwhile, as on a busy machine, a job that succeeded dies of SIGABRT. Destroying
the groups would also join those threads, but can hang after a rank has died.
"""

import atexit
import functools
import time
from contextlib import suppress
from pathlib import Path

_THREAD_NAME = b"(pt_gloo_runloop)"
_PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.002
_QUIET_LOOKS = 2  # One that waits for the GIL is asleep too, until this thread sleeps.


def _states() -> list[bytes]:
    states = []
    for path in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):
            states += path.read_bytes().partition(_THREAD_NAME)[2].split()[:1]
    return states


def _wait() -> None:
    deadline, quiet = time.monotonic() + _PATIENCE_SECONDS, 0
    with suppress(OSError, KeyboardInterrupt):
        while quiet < _QUIET_LOOKS and time.monotonic() < deadline and (states := _states()):
            quiet = quiet + 1 if set(states) == {b"S"} else 0
            time.sleep(_POLL_SECONDS)


@functools.cache
def wait_for_gloo_at_exit() -> None:
    atexit.register(_wait)
