"""One copy, between a machine's ranks, of each tensor that loading had to cast or fuse.

Every rank computes the tensor. The first to get there puts it in a nameless file, and the others
find that among its open files, near a descriptor that the tensor's checksum names. All map it copy-
on-write, so each still has a tensor of its own. This needs no process group, which often does not
exist yet, and no rank waits for another to come.
"""

import fcntl
import os
import resource
import tempfile
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import torch

from fastoffload import _native
from fastoffload._sizes import MIB
from fastoffload._system.pages import drop_file_pages, made_here, map_file
from fastoffload.errors import _warn_fallbacks

PATIENCE_SECONDS = 120
_POLL_SECONDS = 0.002
_PREFIX = "fastoffload-loaded"
_PIECE_NBYTES = 4 * MIB
_MOST_FILES = 1 << 16  # Each is a mapping too, and a process may have about this many.
_MOST_GAPS = 16  # In a row. Files that were closed leave them.


def _launched_together() -> list[int]:
    """The other children of this process's parent, whose files it may open."""
    found = []
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with suppress(OSError):
            parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
            is_sibling = parent == os.getppid() and pid != os.getpid()
            if is_sibling and os.stat(f"/proc/{pid}/fd").st_uid == os.geteuid():
                os.readlink(f"/proc/{pid}/exe")  # Denied, as its files are, across user namespaces.
                found.append(pid)
    return found


def _map_if_equal(path: str, data: torch.Tensor) -> torch.Tensor | None:
    with open(path, "rb") as file:  # Held, in case its maker lets go meanwhile.
        if os.fstat(file.fileno()).st_size != len(data):
            return None
        mapped = map_file(f"/proc/self/fd/{file.fileno()}", len(data), shared=False)
    for theirs, ours in zip(mapped.split(_PIECE_NBYTES), data.split(_PIECE_NBYTES), strict=True):
        if not (theirs.numpy() == ours.numpy()).all():
            return None
        drop_file_pages(theirs)
    return mapped


def _create(name: str, directory: Path | None) -> IO[bytes]:
    if directory is None:
        descriptor = _native.create_memfd(name)
    else:
        descriptor, path = tempfile.mkstemp(prefix=name, dir=directory)
        os.unlink(path)
    return open(descriptor, "wb")


def _first_descriptor(checksum: int) -> int:
    """A file takes the first free one from there on, so that a search need not read them all.

    The lower half is left to the rest of the process, and the top to those that collide.
    """
    half = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, _MOST_FILES)
    return half + checksum % (half * 3 // 4)


class SharedLoad:
    def __init__(self, rank_count: int) -> None:
        self._rank_count = rank_count
        self._pids: list[int] = []

    def _candidates(self, name: str, first: int) -> Iterator[str]:
        for pid in self._pids:
            number, gaps = first, 0
            while gaps < _MOST_GAPS:
                path, number = f"/proc/{pid}/fd/{number}", number + 1
                try:
                    target, gaps = os.readlink(path), 0
                except OSError:
                    target, gaps = "", gaps + 1
                if name in target:
                    yield path

    def can_share(self) -> bool:
        if len(self._pids) < self._rank_count - 1:
            self._pids = _launched_together()
        return 0 < self._rank_count - 1 <= len(self._pids)

    def share(self, tensor: torch.Tensor, directory: Path | None) -> torch.Tensor | None:
        """An equal of `tensor`, in RAM or in a file in `directory`. None if that cannot be."""
        data = tensor.detach().view(-1).view(torch.uint8)
        place = "ram" if directory is None else "disk"
        checksum = zlib.crc32(data.numpy().data)
        name, first = f"{_PREFIX}-{place}-{checksum:08x}", _first_descriptor(checksum)
        try:
            with ExitStack() as stack:
                lock = os.open(f"/proc/{os.getppid()}", os.O_RDONLY)
                stack.callback(os.close, lock)
                self._lock(lock)  # The one thing that all have in common.
                found = (_map_if_equal(path, data) for path in self._candidates(name, first))
                mapped = next((each for each in found if each is not None), None)
                if mapped is None:
                    mapped = self._offer(name, first, data, directory)
        except (OSError, RuntimeError) as error:  # The caller's copy must fit its own share.
            cause = getattr(error, "strerror", None) or error
            _warn_fallbacks(f"each rank loads its own copy of some cast tensors ({cause})")
            return None
        return mapped.view(tensor.dtype).view(tensor.shape)

    def _lock(self, descriptor: int) -> None:
        """Any process may lock that directory, so it is not waited for without end."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(_POLL_SECONDS)
        self._rank_count = 1
        raise TimeoutError(
            f"another process has held the lock on /proc/{os.getppid()} for too long"
        )

    def _offer(
        self, name: str, first: int, data: torch.Tensor, directory: Path | None
    ) -> torch.Tensor:
        with ExitStack() as stack, _create(name, directory) as file:
            descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, first)
            stack.callback(os.close, descriptor)
            file.write(data.numpy().data)
            file.flush()
            mapped = map_file(f"/proc/self/fd/{descriptor}", len(data), shared=False)
            if directory is None:
                mapped[:: resource.getpagesize()].max()  # So that it shows as this rank's memory.
                made_here.add(mapped.untyped_storage())
            weakref.finalize(mapped.untyped_storage(), stack.pop_all().close)
        return mapped
