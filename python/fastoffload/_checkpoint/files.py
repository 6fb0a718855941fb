"""Files read and written past the page cache, which a checkpoint would fill many times over."""

import ctypes
import errno
import fcntl
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import torch

from fastoffload._checkpoint.jobs import scratch
from fastoffload._planning.layout import ALIGNMENT
from fastoffload.errors import BudgetError, ConfigError, EngineError, _warn_fallbacks

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def damaged(path: Path, cause: str) -> ConfigError:
    return ConfigError(
        f"{str(path)!r} {cause}. Copy it again from where it was saved, or use an earlier "
        "checkpoint."
    )


def inside(directory: Path, name: object, listed_in: Path) -> Path:
    """The file that a checkpoint's own list names."""
    if isinstance(name, str) and "\0" not in name:
        relative = PurePosixPath(name)
        if relative.parts and not relative.is_absolute() and ".." not in relative.parts:
            return directory / relative
    raise damaged(listed_in, f"lists {name!r}, which is not a file within its directory")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names what failed, and what to do about it."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space there" if is_full else "Check that directory and its disk"
        raise (BudgetError if is_full else EngineError)(
            f"Cannot write {str(path)!r} ({error.strerror}). Earlier checkpoints are whole. "
            f"{remedy}, or save elsewhere."
        ) from error


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some cannot, for a directory.
            raise
    finally:
        os.close(descriptor)


class _File:
    def __init__(self, path: Path, flags: int) -> None:
        self.path = path
        self._fd = os.open(path, flags | os.O_CLOEXEC, 0o666)
        self.close = weakref.finalize(self, os.close, self._fd)
        self._is_direct = False

    def _go_direct(self) -> None:
        try:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_DIRECT)
            self._is_direct = True
        except OSError:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, 0)
            _warn_fallbacks(
                "the checkpoint's file system refuses O_DIRECT, so the page cache is used"
            )

    def _uncache(self, offset: int, nbytes: int) -> None:
        if not self._is_direct:
            os.posix_fadvise(self._fd, offset, nbytes, os.POSIX_FADV_DONTNEED)


class InputFile(_File):
    def __init__(self, path: Path) -> None:
        try:
            super().__init__(path, os.O_RDONLY | os.O_NONBLOCK)  # Or a pipe would wait for ever.
        except OSError as error:
            raise damaged(path, f"cannot be opened ({error.strerror})") from error
        status = os.fstat(self._fd)
        if not stat.S_ISREG(status.st_mode):
            raise damaged(path, "is not a regular file")
        self.nbytes = status.st_size
        self._go_direct()

    def read(self, offset: int, nbytes: int) -> torch.Tensor:
        """Bytes that last until this thread's next read."""
        skipped = offset % ALIGNMENT
        buffer = scratch("file", skipped + nbytes)
        memory, done = buffer.numpy().data, 0
        try:
            while done < skipped + nbytes:
                moved = os.preadv(self._fd, [memory[done:]], offset - skipped + done)
                if not moved:
                    raise damaged(self.path, "is cut short")
                done += moved
            self._uncache(offset, nbytes)
        except OSError as error:
            raise damaged(self.path, f"cannot be read ({error.strerror})") from error
        return buffer[skipped : skipped + nbytes]

    def read_start(self, nbytes: int) -> bytes:
        """For a header or a whole small file. The caller bounds `nbytes`."""
        step = 256 * ALIGNMENT
        pieces = (self.read(at, min(step, nbytes - at)) for at in range(0, nbytes, step))
        return b"".join(piece.numpy().tobytes() for piece in pieces)


class OutputFile(_File):
    def __init__(self, path: Path, nbytes: int) -> None:
        super().__init__(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self._nbytes = nbytes
        self._go_direct()
        # Writes that extend a file take turns. Not posix_fallocate, which may write every block.
        padded = nbytes + -nbytes % ALIGNMENT
        if _libc.fallocate(self._fd, 0, 0, padded) and ctypes.get_errno() == errno.ENOSPC:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write(self, offset: int, buffer: torch.Tensor) -> None:
        """`buffer` is a scratch buffer, padding and all, and `offset` is aligned."""
        memory, done = buffer.numpy().data, 0
        while done < len(memory):
            done += os.pwrite(self._fd, memory[done:], offset + done)
        if not self._is_direct:
            os.fdatasync(self._fd)
        self._uncache(offset, len(memory))

    def finish(self) -> None:
        os.ftruncate(self._fd, self._nbytes)
        os.fsync(self._fd)
