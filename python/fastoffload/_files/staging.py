"""A directory that is written aside, by all ranks, and then appears whole under its name."""

import ctypes
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastoffload._files import manifest, paths
from fastoffload._files.files import sync, writing
from fastoffload._ranks.world import Ranks
from fastoffload.errors import ConfigError, EngineError, UnsupportedError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# What an older checkpoint of any format has, and would contradict the new one.
_STATE_FILE = re.compile(
    r"optimizer/state-.*|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth|extra\.json"
    r"|(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_libc = ctypes.CDLL(None)
_latest_saves: dict[Path, object] = {}


def aside(final: Path) -> Path:
    """Trainer takes no such name for a checkpoint, and pushes none to the Hub."""
    return final.with_name(f"_incomplete-{final.name}")


def _displaced(final: Path) -> Path:
    return final.with_name(f"_replaced-{final.name}")


def _remove(folder: Path) -> None:
    """As much as can be. The next save tries again."""
    with suppress(OSError):  # ignore_errors does not cover all of its calls.
        shutil.rmtree(folder, ignore_errors=True)


def recover(final: Path) -> None:
    """Undo a replacement that was killed between its two renames."""
    if not paths.exists(final) and paths.exists(_displaced(final)):
        with suppress(FileNotFoundError):
            _displaced(final).rename(final)


def clear(final: Path) -> None:
    """Remove what a save that was killed left behind."""
    recover(final)
    for folder in (aside(final), _displaced(final)):
        _remove(folder)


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
    for name in paths.leaves(old):
        if not (name in saved or _STATE_FILE.fullmatch(name) or paths.exists(new / name)):
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            try:  # A link stays a link: what it leads to is no part of the checkpoint.
                os.link(old / name, new / name, follow_symlinks=False)
            except OSError:
                _copy(old / name, new / name)


def _copy(source: Path, target: Path) -> None:
    if stat.S_ISLNK(source.lstat().st_mode):
        target.symlink_to(source.readlink())
    else:
        shutil.copy2(source, target)


def _publish(written: Path, final: Path) -> None:
    _remove(_displaced(final))
    if not paths.exists(final):
        written.rename(final)
    else:
        _keep_additions(final, written)
        if not _exchange(written, final):  # NFS cannot.
            final.rename(_displaced(final))
            try:
                written.rename(final)
            except OSError:
                recover(final)
                raise
    sync(final.parent)
    _remove(_displaced(final))


def _ranks_that_see(folder: Path, ranks: Ranks) -> list[int]:
    """`folder` is left empty."""
    with ranks.together(), writing(folder):
        if ranks.local_rank == 0:
            _remove(folder)
    token = folder / f"rank-{ranks.rank}"
    with ranks.together(), writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        token.touch()
    with ranks.together(), writing(folder):
        seen = [rank for rank in range(ranks.size) if paths.exists(folder / f"rank-{rank}")]
    with suppress(OSError):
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
    with ranks.together(), writing(directory):
        own = manifest.take_remembered(directory)
    known = ranks.gather(own)
    with ranks.together(), writing(directory):
        if is_leader:
            names = [name for name in manifest.files_in(directory) if name.startswith(within)]
            # Its own come last: machines that share no disk may each have written one name.
            records = {n: r for each in (*known, known[ranks.rank]) for n, r in each.items()}
            manifest.write(directory, names, records)


@contextmanager
def staged(final: Path, ranks: Ranks, *, must_be_shared: bool) -> Iterator[Path]:
    """Collective. Gives the directory to fill, which has `final`'s name in another folder."""
    with ranks.together(), writing(final):
        final = final.resolve() if final.is_symlink() else Path(os.path.abspath(final))
    folder = aside(final)
    written = folder / final.name
    is_leader = ranks.rank == 0
    this_save = _latest_saves[final] = object()
    try:
        seen = _ranks_that_see(folder, ranks)
        is_leader = ranks.rank == seen[0]
        if must_be_shared:
            _require_shared(final.parent, seen, ranks)
        with ranks.together(), writing(final):
            recover(final)
            written.mkdir(exist_ok=True)
            if os.listdir(written):
                raise EngineError(
                    f"Cannot clear {str(folder)!r}, which an earlier save left. Delete it, or save "
                    "elsewhere."
                )
        with ranks.together(), writing(final):
            yield written
        with ranks.together(), writing(final):
            has_files = is_leader and bool(manifest.files_in(written))
        seal(written, ranks, is_leader=has_files)
        with ranks.together(), writing(final):
            if _latest_saves.get(final) is not this_save:  # It has cleared what this one wrote.
                raise UnsupportedError(
                    f"Another save to {str(final)!r} began in the middle of this one, which is "
                    "given up. Let a signal handler only set a flag, and save after "
                    "optimizer.step()."
                )
            if has_files:
                _publish(written, final)
    finally:
        _latest_saves.pop(final, None)
        if is_leader:
            _remove(folder)
    ranks.barrier()
