"""What a shared machine or a container does to a job, done by a child process to itself."""

import ctypes
import errno
import gc
import os
import pickle
import platform
import struct
import tempfile
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from support.launch import HANG_SECONDS, _context

NOBODY = 65534

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 1, 32, 1 << 12, 1 << 14, 1 << 18
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 4, 22, 38
_X86_64_CALLS = {
    "execve": 59,
    "sched_setscheduler": 144,
    "mbind": 237,
    "set_mempolicy": 238,
    "get_mempolicy": 239,
    "fallocate": 285,
    "sched_setattr": 314,
    "io_uring_setup": 425,
    "io_uring_enter": 426,
    "io_uring_register": 427,
}


class Refused(Exception):
    """This machine does not let the condition be set up."""


def _call(name, *args):
    typed = (ctypes.c_ulong(arg) if isinstance(arg, int) else arg for arg in args)
    if getattr(_libc, name)(*typed):
        raise Refused(f"{name}() is refused here: {os.strerror(ctypes.get_errno())}")


def _run(call, result):
    torch.set_num_threads(1)
    gc.freeze()
    try:
        function, args = pickle.loads(call)
        outcome = "returned", function(*args)
    except Refused as refusal:
        outcome = "refused", str(refusal)
    except BaseException:
        outcome = "raised", traceback.format_exc()
    result.send_bytes(pickle.dumps(outcome))


def in_child(function, *args):
    """`function(*args)`, in a new process that must neither hang nor end by a signal."""
    reader, writer = _context.Pipe(duplex=False)
    child = _context.Process(target=_run, args=(pickle.dumps((function, args)), writer))
    child.start()
    writer.close()
    how = value = None
    try:
        assert reader.poll(HANG_SECONDS), "the child hung"
        with suppress(EOFError):
            how, value = pickle.loads(reader.recv_bytes())
        child.join(HANG_SECONDS)
        assert child.exitcode == 0, f"the child ended with {child.exitcode}"
    finally:
        reader.close()
        child.kill()
        child.join()
    if how == "refused":
        pytest.skip(value)
    assert how == "returned", value
    return value


@contextmanager
def open_directory():
    """One that the user of `drop_privileges` can reach and write, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as name:
        if os.geteuid() == 0:
            with suppress(OSError):
                os.chown(name, NOBODY, NOBODY)
        yield Path(name)


def drop_privileges(uid=NOBODY):
    """Import first: that user may be unable to read this Python."""
    if os.geteuid() != 0:
        return
    try:
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    except OSError as error:
        raise Refused(f"root cannot become user {uid} here: {error.strerror}") from error
    _call("prctl", _PR_SET_DUMPABLE, 1, 0, 0, 0)  # As a process that the user had started.


def deny(names, code=errno.EPERM):
    """A seccomp filter, as a container's, on this thread and those that it starts."""
    if platform.machine() != "x86_64":
        raise Refused("the numbers of system calls are known only for x86-64")
    load_number, jump_if_equal, give, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(load_number, 0, 0, 0)]
    for name in names:
        steps += [(jump_if_equal, 0, 1, _X86_64_CALLS[name]), (give, 0, 0, fail | code)]
    steps.append((give, 0, 0, allow))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    header = struct.pack("HP", len(steps), ctypes.addressof(program))
    _call("prctl", _PR_SET_SECCOMP, 2, header, 0, 0)


class Mounts:
    """A mount namespace of this process's own. Nothing mounted here shows outside, or lasts."""

    def __init__(self):
        uid, gid = os.geteuid(), os.getegid()
        _call("unshare", _CLONE_NEWNS | (_CLONE_NEWUSER if uid else 0))
        if uid:
            maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
            try:
                for name, text in maps.items():
                    Path("/proc/self", name).write_text(text)
            except OSError as error:
                raise Refused(f"user namespaces are refused here: {error.strerror}") from error
        _call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)

    def disk(self, path, kind="tmpfs", nbytes=None):
        path.mkdir(exist_ok=True)
        options = "mode=1777" + (f",size={nbytes}" if nbytes else "")
        _call("mount", b"none", bytes(path), kind.encode(), 0, options.encode())
        return path

    def make_read_only(self, path):
        _call("mount", None, bytes(path), None, _MS_REMOUNT | _MS_RDONLY, None)

    def cover(self, path, by):
        _call("mount", bytes(by), bytes(path), None, _MS_BIND, None)


def fill(disk, leaving=0):
    """As another user's job would. Returns the file that does it."""
    path = disk / "filler"
    path.unlink(missing_ok=True)
    status = os.statvfs(disk)
    path.write_bytes(bytes(max(status.f_bavail * status.f_frsize - leaving, 0)))
    return path
