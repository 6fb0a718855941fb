"""Making the Nth of Python's file-system calls fail, and counting what a process holds."""

import builtins
import ctypes
import errno
import fcntl
import io
import mmap
import os
import threading
from contextlib import contextmanager, suppress

import pytest

from fastoffload._files import files, staging

SHORT = "short"  # A transfer moves about half, and ends at no block's end.
STUCK = "stuck"  # A transfer moves nothing.
TRANSFERS = ("pwrite", "preadv")

_OS_CALLS = (
    *TRANSFERS,
    *("open", "stat", "lstat", "fstat", "listdir", "scandir", "readlink"),
    *("mkdir", "rmdir", "rename", "replace", "link", "symlink", "unlink", "utime"),
    *("fsync", "fdatasync", "ftruncate", "posix_fadvise", "statvfs"),
)
_CALLS = [
    *((os, name) for name in _OS_CALLS),
    (io, "open"),
    (builtins, "open"),
    (fcntl, "fcntl"),
    (mmap, "mmap"),
    (threading.Thread, "start"),
]
_C_CALLS = [(files._libc, "fallocate"), (staging._libc, "renameat2")]


class Fault:
    """`lasts` is "once", "call" for every later one of that name, or "all" for every later one."""

    def __init__(self, nth, kind, lasts):
        self.nth, self.kind, self.lasts = nth, kind, lasts
        self.struck = None
        self._count = 0
        self._lock = threading.Lock()

    def __repr__(self):
        kind = errno.errorcode.get(self.kind, self.kind)
        return f"{kind} at call {self.nth} ({self.struck}), lasting {self.lasts}"

    def _strikes(self, name):
        if self.kind in (SHORT, STUCK) and name not in TRANSFERS:
            return False
        with self._lock:
            self._count += 1
            if self._count == self.nth:
                self.struck = name
                return True
        if self.lasts == "all":
            return self.struck is not None
        return self.lasts == "call" and name == self.struck

    def _cut_short(self, name, call, descriptor, buffer, offset):
        if self.kind == STUCK:
            return 0
        moved = call(descriptor, buffer, offset)
        kept = moved // 2 + 1 if moved > 2 * mmap.PAGESIZE else moved
        if name == "preadv":  # What was not reported must not be relied on.
            buffer[0][kept:moved] = bytes(moved - kept)
        elif kept < moved:
            with mmap.mmap(-1, moved) as spoilt:
                spoilt[:kept] = buffer[:kept]
                call(descriptor, spoilt, offset)
        return kept

    def _wrap(self, name, call, *, is_c):
        def wrapped(*args, **kwargs):
            if not self._strikes(name):
                return call(*args, **kwargs)
            if self.kind in (SHORT, STUCK):
                return self._cut_short(name, call, *args)
            if name == "start":
                raise RuntimeError("can't start new thread")
            if is_c:
                ctypes.set_errno(self.kind)
                return -1
            raise OSError(self.kind, os.strerror(self.kind))

        return wrapped

    @contextmanager
    def armed(self):
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in (*_CALLS, *_C_CALLS):
                if call := getattr(owner, name, None):
                    patch.setattr(
                        owner, name, self._wrap(name, call, is_c=(owner, name) in _C_CALLS)
                    )
            yield


def sweep(kinds, lasts):
    """A fault for each call in turn, taking `kinds` in rotation, until the calls run out."""
    nth = 1
    while True:
        fault = Fault(nth, kinds[nth % len(kinds)], lasts)
        yield fault
        if not fault.struck:
            assert nth > 2
            return
        nth += 1


def held_under(directory):
    """This process's descriptors of files in `directory`, and its checkpoint threads."""
    targets = []
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/self/fd/{number}"))
    threads = [each.name for each in threading.enumerate() if each.name.startswith("fo-check")]
    return [target for target in targets if target.startswith(str(directory))] + threads
