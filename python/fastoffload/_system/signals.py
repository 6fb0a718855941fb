"""Letting signals wait a moment, so that a script that catches one can still save a whole step."""

import _thread
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

GRACE_SECONDS = 1.0

# What schedulers send ahead of SIGKILL. Not SIGALRM, with which a watchdog ends a hang.
_NOTICES = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

_SIGACTION_NBYTES = 256  # More than the struct has on any Linux.

_Handler = Callable[[int, FrameType | None], object]
_libc = ctypes.CDLL(None)


def _set_handler(number: int, handler: _Handler) -> None:
    """Only Python's. `signal.signal` alone would drop one in C, such as faulthandler's."""
    action = ctypes.create_string_buffer(_SIGACTION_NBYTES)
    is_known = _libc.sigaction(number, None, action) == 0
    signal.signal(number, handler)
    if is_known:
        _libc.sigaction(number, action, None)


@contextmanager
def uninterrupted() -> Iterator[Callable[[], bool]]:
    """The handlers of Ctrl-C and of a scheduler's notices run after this block.

    Yields what tells whether a Ctrl-C is waiting.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    with ExitStack() as held:
        for number in _NOTICES:
            if callable(handler := signal.getsignal(number)):
                held.enter_context(_holding_notice(number, handler))
        if callable(handler := signal.getsignal(signal.SIGINT)):
            yield held.enter_context(_holding_ctrl_c(handler))
        else:
            yield lambda: False


@contextmanager
def _holding_notice(number: int, handler: _Handler) -> Iterator[None]:
    frames: list[FrameType | None] = []
    pid = os.getpid()

    def hold_back(_: int, frame: FrameType | None) -> None:
        if os.getpid() == pid:
            frames.append(frame)
        else:  # Another thread forked within the block, which never ends in the child.
            handler(number, frame)

    try:
        _set_handler(number, hold_back)
        yield
    finally:
        _set_handler(number, handler)
        if frames:
            handler(number, frames[0])


@contextmanager
def _holding_ctrl_c(handler: _Handler) -> Iterator[Callable[[], bool]]:
    """A second one takes effect at once, and so does the first after GRACE_SECONDS."""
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

    _set_handler(signal.SIGINT, hold_back)
    try:
        yield lambda: is_owed
    finally:
        has_ended = True
        if reminder:
            reminder.cancel()
            reminder.join()
        _set_handler(signal.SIGINT, handler)
        if is_owed:
            handler(signal.SIGINT, None)
