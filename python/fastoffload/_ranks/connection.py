"""The connection between the ranks, with waits that Ctrl-C or the death of a rank can end.

gloo waits in C++, where no signal handler runs, and no message can be taken back once it is posted.
So a rank that gives up halfway hangs up: the others then raise at once, rather than wait for the
rest or take the next message for it.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fastoffload._ranks.network import choose_gloo_interface
from fastoffload._system.threads import starting_thread
from fastoffload.errors import EngineError, FastOffloadError

TRANSPORT_TAG = 1
_UNANSWERED_TAG = 1 << 20  # Nothing is ever sent under it, or under those above.
_SLICE = timedelta(seconds=0.25)
_POLL_SECONDS = 50e-6
_GRACE_SECONDS = 5.0  # A rank may do its part and leave while its last message is on the way.
_GLOO_LOSS = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe)", re.DOTALL)
_NCCL_LOSS = re.compile(r"ncclRemoteError|remote process exited|closed by remote peer")
# What a message of NCCL or gloo says, and what mends it. The first match counts.
_FAULTS = (
    (
        r"/dev/shm|shared memory segment",
        "NCCL has too little room in /dev/shm. In Docker, pass --shm-size=1g.",
    ),
    (
        r"Duplicate GPU",
        "Two ranks have the same GPU. Start one rank for each GPU in CUDA_VISIBLE_DEVICES, and "
        "call torch.cuda.set_device() with the local rank.",
    ),
    (
        r"(?s)NCCL.*out of memory",
        "NCCL found no free GPU memory. Lower gpu_memory, or end what else uses the GPU.",
    ),
    (
        r"NCCL|nccl",
        "NCCL reports a fault. If every rank is running, NCCL_DEBUG=INFO shows where it is. "
        "NCCL_P2P_DISABLE=1 avoids faulty peer access, and NCCL_SOCKET_IFNAME names the network "
        "interface between machines.",
    ),
    (
        r"connectFullMesh|Unable to find (address|interface)|Connection refused|No route to host",
        "gloo cannot reach another rank. If all are running, set GLOO_SOCKET_IFNAME on each "
        "machine to the network interface that leads to the others, such as eth0.",
    ),
)


def job_timeout() -> timedelta | None:
    """What the default group was given, as by Trainer's ddp_timeout. torch has no public way."""
    try:
        group: Any = dist.group.WORLD
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, RuntimeError):
        return None
    return timeout


def _lost(purpose: str, cause: object) -> EngineError:
    return EngineError(
        f"Rank {dist.get_rank()} has lost the other ranks while {purpose} ({cause}). One of them "
        "has ended, was interrupted or never came. See its error; with none it was killed, as for "
        "lack of RAM. Then start the job again, and resume from the last checkpoint."
    )


def _explain(purpose: str, error: RuntimeError) -> EngineError:
    """A fault of the library's own set-up is named as that. Any other means a rank is gone."""
    text = str(error)
    remedy = next((remedy for sign, remedy in _FAULTS if re.search(sign, text)), None)
    if remedy is None or _GLOO_LOSS.search(text) or _NCCL_LOSS.search(text):
        return _lost(purpose, error)
    return EngineError(f"Rank {dist.get_rank()} failed while {purpose}. {remedy}\n{error}")


@contextmanager
def explaining_lost_ranks() -> Iterator[None]:
    """For the collectives of other libraries, which would name only a socket."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, FastOffloadError) or not _GLOO_LOSS.search(str(error)):
            raise
        raise _lost("in a collective of torch.distributed", error) from error


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
    except OSError:  # Out of descriptors, say.
        return True


def _others() -> list[int]:
    return [rank for rank in range(dist.get_world_size()) if rank != dist.get_rank()]


def _listen(group: Any, rank: int, tag: int = _UNANSWERED_TAG) -> Any:
    """Raises if the connection to `rank` is closed."""
    return group.recv([torch.empty(1, device="cpu")], rank, tag)


def _disconnected(group: Any) -> str | None:
    for rank in _others():
        with suppress(RuntimeError):
            _listen(group, rank)
            continue
        return f"rank {rank} has closed its connection"
    return None


def _keep_waiting(is_done: Callable[[], bool], loss: Callable[[], str | None]) -> None:
    """`is_done` blocks for a moment at most. `loss` says why it may never be true."""
    checked = all_there = time.monotonic()
    while not is_done():
        if (now := time.monotonic()) - checked > 1:
            checked = now
            if (cause := loss()) is None:
                all_there = now
            elif now - all_there > _GRACE_SECONDS:
                raise RuntimeError(cause)


def _await(future: "Future[Any]", loss: Callable[[], str | None]) -> Any:
    _keep_waiting(lambda: bool(wait([future], _SLICE.total_seconds()).done), loss)
    return future.result()


def _new_group() -> Any:
    """It waits for every rank to come, and has no form that returns sooner."""
    made: Future[Any] = Future()

    def make() -> None:
        try:
            store = dist.distributed_c10d._get_default_store()
            choose_gloo_interface(store, dist.get_rank(), dist.get_world_size())
            made.set_result(dist.new_group(backend="gloo", timeout=job_timeout()))
        except BaseException as error:
            made.set_exception(error)

    can_ask = "cpu:gloo" in dist.get_backend_config()
    with starting_thread("connecting to the other ranks"):
        threading.Thread(target=make, name="fo-connect", daemon=True).start()
    try:
        return _await(made, lambda: _disconnected(dist.group.WORLD) if can_ask else None)
    except RuntimeError as error:
        raise _explain("connecting to the others", error) from error


class Connection:
    """A gloo group of the engine's own. Made by all ranks together."""

    def __init__(self) -> None:
        self.group = _new_group()
        self.gpu_group: Any = None  # NCCL's, once the GPUs are connected.
        self._pids: dict[int, int] = {}
        self._why_closed: str | None = None
        self._waiter = ThreadPoolExecutor(1, "fo-line")

    def watch(self, pids: Mapping[int, int]) -> None:
        """By rank. A dead rank's sockets stay open for as long as a process that it forked."""
        self._pids = {rank: pid for rank, pid in pids.items() if _is_running(pid)}

    def _ended(self) -> str | None:
        gone = (rank for rank, pid in self._pids.items() if not _is_running(pid))
        return next((f"the process of rank {rank} has ended" for rank in gone), None)

    @contextmanager
    def committed(self) -> Iterator[None]:
        """Around work that the other ranks will wait for, with no meeting to call it off at."""
        try:
            yield
        except BaseException as error:
            self.hang_up(error)
            raise

    @contextmanager
    def talking(self, purpose: str) -> Iterator[None]:
        """As `committed`, for a block that only posts messages and waits for them."""
        if self._why_closed:
            raise _lost(purpose, f"this one hung up after {self._why_closed}")
        try:
            yield
        except BaseException as error:
            self.hang_up(error)
            is_known = isinstance(error, FastOffloadError | torch.OutOfMemoryError)
            if isinstance(error, RuntimeError) and not is_known:
                raise _explain(purpose, error) from error
            raise

    def hang_up(self, cause: BaseException) -> None:
        """gloo closes all connections when a receive times out, and offers no other way to."""
        if self._why_closed:
            return
        self._why_closed = f"{type(cause).__name__}: {cause}".removesuffix(": ")
        # It has a set of them for each interface, and picks one by the tag.
        for interface in range(os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1):
            for rank in _others():
                with suppress(RuntimeError):
                    work = _listen(self.group, rank, _UNANSWERED_TAG + interface)
                    work.wait(timedelta(milliseconds=1))

    def check_running(self) -> None:
        if cause := self._ended():
            raise ConnectionError(cause)

    def finish_collective(self, work: Any, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called every second, and may raise."""

        def loss() -> str | None:
            check()
            return self._ended()

        def is_done() -> bool:
            try:
                work.wait(_SLICE)
            except RuntimeError:
                if not work.is_completed():
                    return False
                work.wait()
            return True

        _keep_waiting(is_done, loss)

    def finish_messages(self, works: Sequence[Any]) -> None:
        """These cannot be polled, and a wait that timed out would hang up: so a thread waits."""
        if works:
            _await(self._waiter.submit(lambda: [work.wait() for work in works]), self._ended)

    def poll(self, is_done: Callable[[], bool]) -> None:
        """For NCCL, which does not notice that a rank has died."""

        def after_a_pause() -> bool:
            time.sleep(_POLL_SECONDS)
            return is_done()

        if not is_done():
            _keep_waiting(after_a_pause, lambda: self._ended() or _disconnected(self.group))
