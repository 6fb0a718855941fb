"""A job's weights and state, in swap and in shared memory, are closed to other users."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from fastoffload._load import loading, shared_load
from fastoffload._store.shared import memory as shared_memory
from support import CPU, Net, offload
from support.conditions import NOBODY, drop_privileges, in_child, open_directory


def files_held(swap):
    """This process's memfds and swap files, by the only names that they have."""
    found = {}
    for path in Path(f"/proc/{os.getpid()}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(path).startswith((str(swap), "/memfd:fastoffload")):
                found[path] = path.stat()
    return found


def make_one_of_each(swap):
    """The ranks hold their memfds only while they start, so those are made directly."""
    data = torch.ones(4096, dtype=torch.uint8)
    return [
        offload(Net(depth=1), CPU, swap, "all-swap"),
        shared_memory._create([4096], [swap]),
        [
            shared_load.SharedLoad(2)._offer("fastoffload-loaded", 0, data, at)
            for at in (None, swap)
        ],
        loading.file_memory(swap, 4096),
    ]


class Neighbour:
    """A process of user `uid`, which tries to open the paths that it is given."""

    def __init__(self, uid):
        asked, self._ask = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            opened = 255
            try:
                drop_privileges(uid)
                opened = sum(map(self._opens, os.read(asked, 4096).split()))
            finally:
                os._exit(opened)

    @staticmethod
    def _opens(path):
        with suppress(PermissionError), open(path, "rb"):
            return True
        return False

    def count_opened(self, paths):
        os.write(self._ask, b" ".join(map(bytes, paths)) + b" ")
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def is_tried_by_its_neighbours(swap):
    same_user, other_user = Neighbour(NOBODY), Neighbour(NOBODY - 1)
    paths = []
    try:
        make_one_of_each(swap)  # For the imports.
        drop_privileges()
        kept = make_one_of_each(swap)
        paths = [path for path, status in files_held(swap).items() if status.st_uid == NOBODY]
    finally:
        opened = [each.count_opened(paths) for each in (same_user, other_user)]
    del kept
    return len(paths), opened


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start processes of two other users")
def test_another_user_can_open_none_of_the_files_that_the_same_user_can():
    with open_directory() as swap:
        swap.chmod(0o1777)
        assert in_child(is_tried_by_its_neighbours, swap) == (5, [5, 0])


def test_every_file_is_nameless_and_its_owners_alone_whatever_the_umask(tmp_path):
    before, umask = files_held(tmp_path), os.umask(0)
    try:
        kept = make_one_of_each(tmp_path)
    finally:
        os.umask(umask)
    old = {status.st_ino for status in before.values()}
    made = [status for status in files_held(tmp_path).values() if status.st_ino not in old]
    assert [(stat.S_IMODE(each.st_mode), each.st_nlink) for each in made] == [(0o600, 0)] * 5
    for file in kept[1]:
        file.close()
