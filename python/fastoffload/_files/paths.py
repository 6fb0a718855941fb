"""What a directory holds. pathlib's own tests take a disk that fails for a file that is absent."""

import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def _mode(path: Path, *, follow_symlinks: bool) -> int:
    try:
        return os.stat(path, follow_symlinks=follow_symlinks).st_mode
    except OSError as error:
        if error.errno in NO_SUCH_FILE:
            return 0
        raise


def exists(path: Path) -> bool:
    """A link that leads nowhere does, so that opening it gives an error with its name."""
    return _mode(path, follow_symlinks=False) != 0


def is_directory(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path, follow_symlinks=True))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path, follow_symlinks=True))


def leaves(directory: Path) -> Iterator[str]:
    """The relative names of its files and links, at any depth. No link is entered."""
    pending = os.listdir(directory)
    while pending:
        name = pending.pop()
        mode = _mode(directory / name, follow_symlinks=False)
        if stat.S_ISDIR(mode):
            pending += (f"{name}/{each}" for each in os.listdir(directory / name))
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            yield name
