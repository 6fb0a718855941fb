"""Whether a checkpoint is whole, and whether the disk has room for those to come."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from fastoffload._checkpoint import state_files
from fastoffload._files import manifest, paths, staging
from fastoffload._files.files import damaged, reading
from fastoffload._ranks.world import Ranks
from fastoffload._sizes import format_size
from fastoffload.errors import BudgetError, ConfigError

_WEIGHT_FILE = re.compile(r"(.*/)?(pytorch_|adapter_)?model[^/]*\.(safetensors|bin|index\.json)")


def missing_file(directory: Path) -> str | None:
    """One that shows that a copy or a deletion of the checkpoint stopped half-way."""
    if not manifest.exists(directory):
        return manifest.NAME if paths.is_directory(directory / state_files.FOLDER) else None
    return next((n for n in manifest.read(directory) if not paths.exists(directory / n)), None)


def verify(directory: Path, ranks: Ranks, *, only_weights: bool) -> None:
    """Collective. Reads all that will be loaded, so that a bad file changes nothing."""
    with ranks.together(), reading(directory):
        staging.recover(directory)
        if not paths.is_directory(directory):
            raise ConfigError(f"{str(directory)!r} is not a directory. Name a checkpoint's own.")
        if manifest.exists(directory):
            records = manifest.read(directory)
            part = ranks.rank, ranks.size
            if only_weights:
                part = ranks.local_rank, ranks.local_size  # Each machine may have its own copy.
                records = {
                    name: record for name, record in records.items() if _WEIGHT_FILE.fullmatch(name)
                }
            manifest.verify(directory, records, *part)
        elif not only_weights and missing_file(directory):
            raise damaged(directory / manifest.NAME, "is missing, so the checkpoint is not whole")


def disk_nbytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def peak_growth(existing: Sequence[int], nbytes: int, save_count: int, kept: int | None) -> int:
    """The most that is added to the disk. `existing` has the sizes there now, oldest first."""
    if kept is None:
        return save_count * nbytes
    on_disk, peak = list(existing), 0
    for _ in range(min(save_count, kept + 1)):
        on_disk.append(nbytes)  # The oldest goes only once the new one is whole.
        peak = max(peak, sum(on_disk) - sum(existing))
        on_disk = on_disk[-kept:]
    return peak


def check_room(
    directory: Path, needed: int, why: str, swap_dirs: Sequence[Path], swap_to_come: int
) -> None:
    """What swap has reserved already is not free. The rest is striped evenly over `swap_dirs`."""
    nearest = next(each for each in (directory, *directory.absolute().parents) if each.exists())
    shares = [each.exists() and each.stat().st_dev == nearest.stat().st_dev for each in swap_dirs]
    disk = os.statvfs(nearest)
    free = max(disk.f_bavail * disk.f_frsize - swap_to_come * sum(shares) // (len(shares) or 1), 0)
    if disk.f_blocks and needed > free:  # A file system with no size of its own reports none.
        raise BudgetError(
            f"output_dir={str(directory)!r} needs {format_size(needed, round_up=True)} for {why}, "
            f"and has {format_size(free)} free{' beside swap' if any(shares) else ''}. Choose a "
            "larger disk, set a lower save_total_limit, or set save_only_model=True or "
            "save_strategy='no'."
        )
