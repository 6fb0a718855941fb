"""Ctrl-C and errors, at the moment of a test's choosing."""

import contextlib
import inspect
import os
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import fastoffload

ENGINE_CODE = (str(Path(fastoffload.__file__).parent), contextlib.__file__)
HANG_SECONDS = 30  # What is waited for never comes, so this is a limit on a hang and not a speed.

# An interrupt inside contextlib leaves a generator to the collector, which closes it after autograd
# has already dropped the hooks that it set.
ignores_late_scopes = pytest.mark.filterwarnings(
    "ignore:Exception ignored.*generator object forward"
)


def press_ctrl_c(*_):
    os.kill(os.getpid(), signal.SIGINT)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


@contextmanager
def ctrl_c(seconds=0.3):
    timer = threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def ends_quietly(job, *ranks):
    for rank in ranks:
        assert job.end_of(rank, 2 * HANG_SECONDS) == (0, "")


class InterruptAt:
    """Wherever Python runs a signal handler in the engine: entering a function, or leaving C."""

    error = KeyboardInterrupt

    def __init__(self, nth):
        self.left = nth

    def _event(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(ENGINE_CODE):
            # Not on resuming a generator: raised from here, it would skip that one's handlers.
            if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
                return
            self.left -= 1
            if self.left == -1:
                raise self.error

    def __enter__(self):
        sys.setprofile(self._event)

    def __exit__(self, *_):
        sys.setprofile(None)
