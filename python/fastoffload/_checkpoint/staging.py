"""A directory that is written aside, by all ranks, and then appears whole under its name."""

import ctypes
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastoffload._checkpoint import manifest
from fastoffload._checkpoint.files import sync, writing
from fastoffload._engine.ranks import Ranks
from fastoffload.errors import ConfigError, UnsupportedError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# What an older checkpoint of any format has, and would contradict the new one.
_STATE_FILE = re.compile(
    r"optimizer/state-.*|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth"
    r"|(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_libc = ctypes.CDLL(None)


def aside(final: Path) -> Path:
    """Trainer takes no such name for a checkpoint, and pushes none to the Hub."""
    return final.with_name(f"_incomplete-{final.name}")


def _displaced(final: Path) -> Path:
    return final.with_name(f"_replaced-{final.name}")


def recover(final: Path) -> None:
    """Undo a replacement that was killed between its two renames."""
    if not final.exists():
        with suppress(FileNotFoundError):
            _displaced(final).rename(final)


def clear(final: Path) -> None:
    """Remove what a save that was killed left behind."""
    recover(final)
    for folder in (aside(final), _displaced(final)):
        shutil.rmtree(folder, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(_libc, "renameat2", None)
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0


def _keep_additions(old: Path, new: Path) -> None:
    """Files that someone else put there, as a subclass of Trainer may before a save, stay."""
    try:
        saved = manifest.read(old)
    except ConfigError:
        saved = {}
    for name in manifest.files_in(old):
        if not (name in saved or _STATE_FILE.fullmatch(name) or (new / name).exists()):
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(old / name, new / name)
            except OSError:
                shutil.copy2(old / name, new / name)


def _publish(written: Path, final: Path) -> None:
    shutil.rmtree(_displaced(final), ignore_errors=True)
    if not final.exists():
        written.rename(final)
    else:
        _keep_additions(final, written)
        if not _exchange(written, final):  # NFS cannot.
            final.rename(_displaced(final))
            written.rename(final)
    sync(final.parent)
    shutil.rmtree(_displaced(final), ignore_errors=True)


def _ranks_that_see(folder: Path, ranks: Ranks) -> list[int]:
    """`folder` is left empty."""
    with ranks.together(), writing(folder):
        if ranks.local_rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
    token = folder / f"rank-{ranks.rank}"
    with ranks.together(), writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        token.touch()
    seen = [rank for rank in range(ranks.size) if (folder / f"rank-{rank}").exists()]
    ranks.barrier()
    token.unlink()
    return seen


def _require_shared(folder: Path, seen: list[int], ranks: Ranks) -> None:
    if min(ranks.gather(len(seen))) < ranks.size:
        raise UnsupportedError(
            f"{str(folder)!r} is not the same directory on every machine, and each rank saves a "
            "part of the optimizer's state. Choose one on a shared file system, or save only the "
            "model."
        )


def check_shared(directory: Path, ranks: Ranks) -> None:
    folder = aside(directory / "probe")
    try:
        _require_shared(directory, _ranks_that_see(folder, ranks), ranks)
    finally:
        with suppress(OSError):
            folder.rmdir()


def seal(directory: Path, ranks: Ranks, *, is_leader: bool, within: str = "") -> None:
    """Collective: list the files whose names start with `within`."""
    known = ranks.gather(manifest.take_remembered(directory))
    with ranks.together():
        if is_leader:
            names = [name for name in manifest.files_in(directory) if name.startswith(within)]
            # Its own come last: machines that share no disk may each have written one name.
            records = {n: r for each in (*known, known[ranks.rank]) for n, r in each.items()}
            manifest.write(directory, names, records)


@contextmanager
def staged(final: Path, ranks: Ranks, *, must_be_shared: bool) -> Iterator[Path]:
    """Collective. Gives the directory to fill, which has `final`'s name in another folder."""
    final = final.resolve() if final.is_symlink() else Path(os.path.abspath(final))
    folder = aside(final)
    written = folder / final.name
    seen = _ranks_that_see(folder, ranks)
    is_leader = ranks.rank == seen[0]
    try:
        if must_be_shared:
            _require_shared(final.parent, seen, ranks)
        with ranks.together(), writing(final):
            recover(final)
            written.mkdir(exist_ok=True)
        with ranks.together(), writing(final):
            yield written
        has_files = is_leader and bool(manifest.files_in(written))
        seal(written, ranks, is_leader=has_files)
        with ranks.together(), writing(final):
            if has_files:
                _publish(written, final)
    finally:
        if is_leader:
            shutil.rmtree(folder, ignore_errors=True)
    ranks.barrier()
