"""Letting Ctrl-C wait a moment, so that a script that catches it can still save a whole step."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

GRACE_SECONDS = 1.0


@contextmanager
def uninterrupted() -> Iterator[Callable[[], bool]]:
    """SIGINT takes effect after this block, or at the next one, or after GRACE_SECONDS.

    Yields what tells whether one is waiting.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    reminder: threading.Timer | None = None
    is_owed = has_ended = False

    def hold_back(number: int, frame: FrameType | None) -> None:
        nonlocal reminder, is_owed
        if is_owed and not has_ended:
            is_owed = False
            handler(number, frame)
            return
        is_owed = True
        if not has_ended:
            if reminder:
                reminder.cancel()
            reminder = threading.Timer(GRACE_SECONDS, _thread.interrupt_main)
            reminder.start()

    signal.signal(signal.SIGINT, hold_back)
    try:
        yield lambda: is_owed
    finally:
        has_ended = True
        if reminder:
            reminder.cancel()
            reminder.join()
        signal.signal(signal.SIGINT, handler)
        if is_owed:
            handler(signal.SIGINT, None)
