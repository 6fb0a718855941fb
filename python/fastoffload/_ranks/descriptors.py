"""Handing open files from one of a machine's ranks to the others, over a Unix socket.

Opening /proc/PID/fd/N instead needs the right to trace that process, which the kernel denies across
user namespaces, as between the tasks of `srun apptainer exec`.
"""

import array
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO

from fastoffload._ranks.world import Ranks
from fastoffload.errors import EngineError

_BATCH = 250  # A message carries 253 descriptors at most.


@contextmanager
def _on_all(ranks: Ranks) -> Iterator[None]:
    with ranks.together():
        try:
            yield
        except OSError as error:
            raise EngineError(
                f"Cannot pass the shared weights between this machine's ranks ({error}). Allow "
                "Unix sockets, and check that `ulimit -n` is not used up."
            ) from error


def _receive(channel: socket.socket, count: int) -> list[IO[bytes]]:
    files: list[IO[bytes]] = []
    while len(files) < count:
        numbers = array.array("i")
        space = socket.CMSG_SPACE(_BATCH * numbers.itemsize)
        _, parts, flags, _ = channel.recvmsg(1, space, socket.MSG_CMSG_CLOEXEC)
        numbers.frombytes(b"".join(data for _, _, data in parts))
        files += [open(number, "r+b", buffering=0) for number in numbers]  # noqa: SIM115
        if flags & socket.MSG_CTRUNC:
            raise OSError("some files did not arrive")
    return files


def from_local_rank(number: int, files: Sequence[IO[bytes]], ranks: Ranks) -> list[IO[bytes]]:
    """Called by all ranks. Each gets the `files` that this rank of its machine passed."""
    others = list(ranks.neighbours)
    giver = others.pop(number)
    with ExitStack() as stack:
        with _on_all(ranks):
            channel = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            channel.setblocking(False)  # The meetings order everything, so no call has to wait.
            if ranks.rank == giver:
                channel.bind("")  # The kernel picks a name that is in no file system.
        source, count = ranks.gather((channel.getsockname(), len(files)))[giver]
        with _on_all(ranks):
            if ranks.rank != giver:
                channel.connect(source)  # Before it has a name, so that nobody else can write.
                channel.bind("")
        targets = ranks.gather(channel.getsockname())
        with _on_all(ranks):
            for start in range(0, len(files), _BATCH):
                numbers = array.array("i", [file.fileno() for file in files[start:][:_BATCH]])
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)]
                for rank in others:
                    channel.sendmsg([b"."], rights, 0, targets[rank])
        with _on_all(ranks):
            return list(files) if ranks.rank == giver else _receive(channel, count)
