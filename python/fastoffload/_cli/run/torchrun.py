"""torchrun, made to end as the script would under `python`.

On the main thread torchrun takes the signals for itself: it gives the ranks 30 seconds, and exits
with 1 whatever they did. So it runs on another thread, and this one passes signals on.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from fastoffload._cli.run.deaths import MemoryWatch, describe_death
from fastoffload.errors import ConfigError, EngineError

_LOOPBACK = "127.0.0.1"
_SAMPLE_SECONDS = 0.25
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)  # Reach data loaders' workers too.
_FORWARDED = (*_FROM_TERMINAL, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def run_here(nproc: int, port: int, command: list[str]) -> int:
    """A job of one machine, which listens on loopback alone. Port 0 is any that is free."""
    import torch
    from torch.distributed import TCPStore  # type: ignore[attr-defined, unused-ignore]

    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise ConfigError(
            f"--master-port {port} cannot be used ({os.strerror(error.errno or 0)}). Leave it out, "
            "and a free port is taken."
        ) from None
    port = listener.getsockname()[1]
    # torchrun's own store would listen on every interface. It shares this one instead.
    store = TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.13",  # In 2.7 that server takes no descriptor.
    )
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    flags = ["--nnodes=1", f"--master-addr={_LOOPBACK}", f"--master-port={store.port}"]
    return run(nproc, flags, command)


def run(nproc: int, flags: list[str], command: list[str]) -> int:
    """Returns the script's exit code, or ends by the signal that was sent here and ended it."""
    from torch.distributed import DistError
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    # It would warn of the thread, and report each rank that it stops.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    # After "--" torchrun takes none of the script's flags for an abbreviation of its own.
    arguments = torchrun.parse_args([f"--nproc-per-node={nproc}", *flags, "--", command[0]])
    arguments.training_script_args = command[1:]
    outcome: Future[None] = Future()

    def launch() -> None:
        try:
            outcome.set_result(torchrun.run(arguments))
        except BaseException as error:
            outcome.set_exception(error)

    memory = MemoryWatch()
    with _forwarding_signals() as received:
        threading.Thread(target=launch, daemon=True).start()
        while wait([outcome], _SAMPLE_SECONDS).not_done:
            memory.sample()
    try:
        outcome.result()
    except (DistError, RendezvousError) as error:
        raise EngineError(
            f"the machines did not meet ({error}). Check that each has the same --nnodes, address "
            "and port, and that the port is open."
        ) from None
    except ChildFailedError as error:
        rank, code = first_failure(error.failures)
        if -code in received:
            _end_by(-code)
        if code < 0 or nproc > 1:
            print(f"fastoffload run: {describe_death(rank, code, memory)}", file=sys.stderr)
        return code if code > 0 else 128 - code
    return 0


def first_failure(failures: Mapping[int, Any]) -> tuple[int, int]:
    """The rank that brought the job down, and its exit code. `failures` are in the order seen.

    Ranks that lose another fail a moment later, and torchrun sends SIGTERM to the rest.
    """
    start = min(failure.timestamp for failure in failures.values())  # In whole seconds.
    early = [(rank, f.exitcode) for rank, f in failures.items() if f.timestamp <= start + 1]
    killed = [(rank, code) for rank, code in early if code == -signal.SIGKILL]
    return (killed or early)[0]


@contextlib.contextmanager
def _forwarding_signals() -> Iterator[set[int]]:
    received: set[int] = set()

    def forward(number: int, _frame: object) -> None:
        received.add(number)
        ranks = list(_ranks())
        if not ranks:
            _end_by(number)
        for pid in ranks:
            with contextlib.suppress(ProcessLookupError):
                (os.killpg if number in _FROM_TERMINAL else os.kill)(pid, number)

    # What is ignored, as under nohup, stays so for the ranks too.
    heeded = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _ranks() -> Iterator[int]:
    """The children that lead a session, as torchrun's do."""
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            _state, parent, _group, session = fields[:4]
            if int(parent) == os.getpid() and int(session) == int(pid):
                yield int(pid)


def _end_by(number: int) -> None:
    """A shell stops its loop on Ctrl-C only if the command died of the signal."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
