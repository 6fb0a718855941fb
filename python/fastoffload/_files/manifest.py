"""The list of a checkpoint's files, with their sizes and checksums, and the format's version."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastoffload._files import jobs, paths
from fastoffload._files.files import InputFile, damaged, inside, sync, writing
from fastoffload._sizes import MIB
from fastoffload.errors import ConfigError

NAME = "fastoffload.json"
VERSION = 2
BLOCK_NBYTES = 4 * MIB  # Part of the format: each block of a file has its own CRC-32.

_LARGEST_JSON_NBYTES = 128 * MIB
_SUM_DIGITS = 8


class Record(NamedTuple):
    nbytes: int
    crc32: str  # Of each block in turn, in hexadecimal.


def block_count(nbytes: int) -> int:
    return -(-nbytes // BLOCK_NBYTES)


def checksum(block: torch.Tensor) -> int:
    return zlib.crc32(block.numpy().data)


def _record(nbytes: int, sums: Sequence[int]) -> Record:
    return Record(nbytes, "".join(f"{each:0{_SUM_DIGITS}x}" for each in sums))


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


# Sums taken while writing. The weights are written from deep inside save_pretrained.
_remembered: dict[Path, tuple[tuple[int, int, int], Record]] = {}


def remember(path: Path, sums: Sequence[int]) -> None:
    _remembered[path.resolve()] = _stamp(path), _record(path.stat().st_size, sums)


def take_remembered(directory: Path) -> dict[str, Record]:
    """For the files that this process wrote in `directory` and that have not changed since."""
    directory = directory.resolve()
    taken = {path: _remembered.pop(path) for path in [*_remembered] if directory in path.parents}
    return {
        path.relative_to(directory).as_posix(): record
        for path, (stamp, record) in taken.items()
        if paths.exists(path) and _stamp(path) == stamp
    }


def _block_jobs(file: InputFile, found: Callable[[int, int], None]) -> Iterator[jobs.Job]:
    def work(index: int, nbytes: int) -> None:
        found(index, checksum(file.read(index * BLOCK_NBYTES, nbytes)))

    for index in range(block_count(file.nbytes)):
        nbytes = min(BLOCK_NBYTES, file.nbytes - index * BLOCK_NBYTES)
        yield jobs.Job(partial(work, index, nbytes), nbytes)


def _measure(path: Path) -> Record:
    sync(path)
    file = InputFile(path)
    sums = [0] * block_count(file.nbytes)
    jobs.run(_block_jobs(file, sums.__setitem__), f"summing {path.name}", file.nbytes)
    file.close()
    return _record(file.nbytes, sums)


def files_in(directory: Path) -> list[str]:
    return sorted(n for n in paths.leaves(directory) if n != NAME and paths.is_file(directory / n))


def write(directory: Path, names: Sequence[str], known: Mapping[str, Record]) -> None:
    """Once this returns, the files and the list of them survive a power cut."""
    path = directory / NAME
    with writing(path):
        records = {name: known.get(name) or _measure(directory / name) for name in names}
        files = {name: record._asdict() for name, record in records.items()}
        path.write_text(json.dumps({"version": VERSION, "files": files}, indent=2) + "\n")
        for each in (path, directory, *{(directory / name).parent for name in names}):
            sync(each)


def parse_object(text: bytes | str, path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is not valid JSON where it should be ({error})") from error
    if not isinstance(fields, dict):
        raise damaged(path, "has no JSON object where it should")
    return fields


def read_object(path: Path) -> dict[str, Any]:
    file = InputFile(path)
    if file.nbytes > _LARGEST_JSON_NBYTES:
        raise damaged(path, f"has {file.nbytes:,} bytes, far more than such a file ever has")
    return parse_object(file.read_start(file.nbytes), path)


def exists(directory: Path) -> bool:
    return paths.exists(directory / NAME)


def read(directory: Path) -> dict[str, Record]:
    path = directory / NAME
    fields = read_object(path)
    version, files = fields.get("version"), fields.get("files")
    if type(version) is int and version > VERSION:
        raise ConfigError(
            f"{str(path)!r} has format version {version}, and this fastoffload reads up to "
            f"{VERSION}. Upgrade fastoffload."
        )
    if type(version) is not int or version != VERSION or not isinstance(files, dict):
        raise damaged(path, "has no valid version and list of files")
    records = {}
    for name, each in files.items():
        inside(directory, name, path)
        nbytes, sums = (each.get(key) if isinstance(each, dict) else None for key in Record._fields)
        if not (
            type(nbytes) is int
            and isinstance(sums, str)
            and len(sums) == _SUM_DIGITS * block_count(nbytes)
        ):
            raise damaged(path, f"has no valid size and checksums for {name!r}")
        records[name] = Record(nbytes, sums)
    return records


def _differs(path: Path, cause: str) -> ConfigError:
    return ConfigError(
        f"{damaged(path, cause)} If you changed it on purpose, delete its entry from {NAME}."
    )


def _nbytes_before(block: int, records: Mapping[str, Record]) -> int:
    """Blocks are counted through all the files."""
    nbytes = 0
    for record in records.values():
        nbytes += min(record.nbytes, max(block, 0) * BLOCK_NBYTES)
        block -= block_count(record.nbytes)
    return nbytes


def verify(directory: Path, records: Mapping[str, Record], part: int, part_count: int) -> None:
    """Check every size, and of the blocks this caller's `part`."""

    def compare(name: str, index: int, found: int) -> None:
        saved = records[name].crc32[index * _SUM_DIGITS : (index + 1) * _SUM_DIGITS]
        if _record(0, [found]).crc32 != saved:
            where = f"in the {BLOCK_NBYTES // MIB} MiB from byte {index * BLOCK_NBYTES:,}"
            raise _differs(directory / name, f"does not match its checksum {where}")

    work: list[Iterator[jobs.Job]] = []
    for name, record in records.items():
        if not paths.exists(directory / name):
            raise _differs(directory / name, "is missing")
        file = InputFile(directory / name)
        if file.nbytes != record.nbytes:
            cause = f"has {file.nbytes:,} bytes, and was saved with {record.nbytes:,}"
            raise _differs(file.path, cause)
        work.append(_block_jobs(file, partial(compare, name)))
    count = sum(block_count(record.nbytes) for record in records.values())
    first, end = (count * each // part_count for each in (part, part + 1))
    nbytes = _nbytes_before(end, records) - _nbytes_before(first, records)
    jobs.run(islice(chain(*work), first, end), f"checking {directory.name}", nbytes)
