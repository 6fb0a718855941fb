"""Files read and written past the page cache, which a checkpoint would fill many times over."""

import ctypes
import errno
import fcntl
import os
import stat
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import torch

from fastoffload._files.jobs import scratch
from fastoffload._files.paths import NO_SUCH_FILE
from fastoffload._planning.layout import ALIGNMENT
from fastoffload.errors import BudgetError, ConfigError, EngineError, _warn_fallbacks

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]

_MOST_FRUITLESS_TRIES = 100
_RETRY_SECONDS = 0.001
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMEDIES = {
    errno.ENOSPC: "Free some space there",
    errno.EDQUOT: "Free some space there",
    errno.EFBIG: "Free some space there, raise `ulimit -f`",
    errno.ENOMEM: "Free some RAM, lower host_memory",
    errno.EMFILE: "Raise `ulimit -n`",
    errno.EACCES: "Check that directory's permissions",
}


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
            with suppress(UnicodeError):
                os.fsencode(name)
                return directory / relative
    raise damaged(listed_in, f"lists {name!r}, which is not a file within its directory")


def _remedy(error: OSError) -> str:
    return _REMEDIES.get(error.errno or 0, "Check that directory and its disk")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names what failed, and what to do about it."""
    try:
        yield
    except OSError as error:
        raise EngineError(
            f"Cannot read {str(path)!r} ({error.strerror or error}). {_remedy(error)}, or load "
            "another copy."
        ) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """As `reading`."""
    try:
        yield
    except OSError as error:
        raise (BudgetError if error.errno in _FULL else EngineError)(
            f"Cannot write {str(path)!r} ({error.strerror or error}). Earlier checkpoints are "
            f"whole. {_remedy(error)}, or save elsewhere."
        ) from error
    except RuntimeError as error:
        # torch.save, which writes Trainer's small files, has no errno and no error of its own.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if type(error) is not RuntimeError or frame.f_globals is not vars(torch.serialization):
            raise
        cause = str(error).partition("\n")[0]
        raise EngineError(
            f"Cannot write {str(path)!r} (torch.save: {cause}). Earlier checkpoints are whole. "
            "Free some space there, check that disk, or save elsewhere."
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
            self._go_through_cache()

    def _go_through_cache(self) -> None:
        fcntl.fcntl(self._fd, fcntl.F_SETFL, 0)
        self._is_direct = False
        _warn_fallbacks("the checkpoint's file system refuses O_DIRECT, so the page cache is used")

    def _transfer(self, move: Callable[[int], int], nbytes: int) -> bool:
        """Repeats `move`, which is given the bytes done so far. False if it keeps moving none."""
        done = fruitless = 0
        while fruitless < _MOST_FRUITLESS_TRIES:
            was_direct = self._is_direct
            try:
                end = done + move(done)
            except (BlockingIOError, InterruptedError):
                if fruitless + 1 == _MOST_FRUITLESS_TRIES:
                    raise
                end = done
            except OSError as error:
                # Some file systems take the flag, and then refuse the transfers.
                if not (was_direct and error.errno == errno.EINVAL):
                    raise
                self._go_through_cache()
                continue
            if end >= nbytes:
                return True
            if was_direct:  # It can go on only from an aligned place.
                end -= end % ALIGNMENT
            fruitless, done = 0 if end > done else fruitless + 1, end
            time.sleep(_RETRY_SECONDS if fruitless else 0)
        return False

    def _uncache(self, offset: int, nbytes: int) -> None:
        if not self._is_direct:
            with suppress(OSError):  # It is only advice.
                os.posix_fadvise(self._fd, offset, nbytes, os.POSIX_FADV_DONTNEED)


class InputFile(_File):
    def __init__(self, path: Path) -> None:
        with reading(path):
            try:
                # Asked before opening it, which for a device or a pipe is not harmless.
                if not stat.S_ISREG(os.stat(path).st_mode):
                    raise damaged(path, "is not a regular file")
                super().__init__(path, os.O_RDONLY | os.O_NONBLOCK)
            except OSError as error:
                if error.errno not in NO_SUCH_FILE:
                    raise
                raise damaged(path, f"cannot be opened ({error.strerror})") from error
            self.nbytes = os.fstat(self._fd).st_size
            self._go_direct()

    def read(self, offset: int, nbytes: int) -> torch.Tensor:
        """Bytes that last until this thread's next read."""
        skipped = offset % ALIGNMENT
        with reading(self.path):
            buffer = scratch("file", skipped + nbytes)
            memory, start = buffer.numpy().data, offset - skipped
            if not self._transfer(
                lambda done: os.preadv(self._fd, [memory[done:]], start + done), skipped + nbytes
            ):
                raise EngineError(
                    f"Cannot read {str(self.path)!r} as far as byte {offset + nbytes:,}, which it "
                    "had when it was opened. Check that nothing is writing to it, or load another "
                    "copy."
                )
        self._uncache(offset, nbytes)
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
        memory = buffer.numpy().data
        if not self._transfer(
            lambda done: os.pwrite(self._fd, memory[done:], offset + done), len(memory)
        ):
            raise OSError(errno.EIO, "the disk takes no more bytes")
        if not self._is_direct:
            os.fdatasync(self._fd)
        self._uncache(offset, len(memory))

    def finish(self) -> None:
        os.ftruncate(self._fd, self._nbytes)
        os.fsync(self._fd)
