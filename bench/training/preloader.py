"""A process that has imported torch and transformers, and forks one child at a time.

The imports take longer than most systems' steps. This module runs on both sides of the pipes.
"""

import ctypes
import gc
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import ClassVar, NoReturn

_PR_SET_PDEATHSIG = 1
_IMPORT_SECONDS = 180
_MODULES = (
    *("torch", "torch._dynamo", "transformers.trainer"),
    *("transformers.models.auto.modeling_auto", "transformers.models.opt.modeling_opt"),
)
# Asked any other way, whether there is a GPU starts the driver, which then cannot be forked.
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def die_with_parent() -> None:
    """For a process that leads its own session, which nothing else would end."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


class Preloader:
    _shared: ClassVar["Preloader | None"] = None

    @classmethod
    def shared(cls, environment: dict[str, str]) -> "Preloader":
        """Started by the first call. Raises OSError if it cannot serve."""
        cls._shared = cls._shared or cls(environment)
        if cls._shared._server.poll() is not None:
            raise OSError("the preloaded process has ended, or its children cannot use the GPU")
        return cls._shared

    def __init__(self, environment: dict[str, str]) -> None:
        self._server = subprocess.Popen(
            [sys.executable, "-m", __name__],
            bufsize=0,  # So that select() sees every line that has not been read.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | {_ASK_NVML: "1"},
            start_new_session=True,
        )
        if self.read(_IMPORT_SECONDS) != 0:
            self._server.kill()
            self._server.wait()

    def fork(self, request: str, events: Path, output: Path, scratch: str) -> "Forked":
        assert self._server.stdin
        line = json.dumps([request, str(events), str(output), scratch])
        self._server.stdin.write(line.encode() + b"\n")
        pid = self.read(None)
        if pid is None or pid < 0:
            raise OSError("the preloaded process has ended")
        return Forked(self, pid)

    def read(self, timeout: float | None) -> int | None:
        """The next number from the server. When that dies, its child is killed."""
        assert self._server.stdout
        if not select.select([self._server.stdout], [], [], timeout)[0]:
            return None
        return int(self._server.stdout.readline() or -signal.SIGKILL)


class Forked:
    """What the supervisor uses of `subprocess.Popen`."""

    def __init__(self, preloader: Preloader, pid: int) -> None:
        self.pid = pid
        self._preloader = preloader
        self._status: int | None = None

    def poll(self, timeout: float | None = 0) -> int | None:
        if self._status is None:
            self._status = self._preloader.read(timeout)
        return self._status

    def wait(self) -> None:
        self.poll(None)

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def _serve() -> None:
    def reply(number: int) -> None:
        os.write(replies, b"%d\n" % number)

    def status_of(pid: int) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    die_with_parent()
    replies = os.dup(1)
    os.dup2(2, 1)  # A library may print.
    for module in _MODULES:
        importlib.import_module(module)
    del os.environ[_ASK_NVML]
    gc.collect()
    reply(status_of(os.fork() or _try_the_gpu()))
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            os.setsid()
            reply(os.getpid())  # Only now can the supervisor signal its group.
            os.close(replies)
            _become_child(*json.loads(line))
        reply(status_of(pid))
    os._exit(0)


def _try_the_gpu() -> NoReturn:
    import torch

    try:
        if torch.cuda.device_count():
            torch.ones(1, device="cuda").item()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _become_child(request: str, events: str, output: str, scratch: str) -> NoReturn:
    appending = os.O_WRONLY | os.O_APPEND
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(output, appending), 1)
    os.dup2(1, 2)
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    from . import child

    child.main(request, os.open(events, appending))


if __name__ == "__main__":
    _serve()
