"""What this process really holds: freed memory and the pages of mapped files count as well."""

import ctypes
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from fastoffload._sizes import MIB

_MADV_PAGEOUT = 21  # Linux 5.4. Unlike MADV_DONTNEED it never discards data, so races are harmless.
_CHECKPOINT_SUFFIXES = (".safetensors", ".bin")
_SLACK_NBYTES = 64 * MIB
_POLL_SECONDS = 0.02

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def resident_nbytes(kind: str) -> int:
    """`kind` is RssAnon or RssFile."""
    for line in Path("/proc/self/status").read_text(errors="replace").splitlines():
        if line.startswith(f"{kind}:"):
            return int(line.split()[1]) << 10
    return 0


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which can add up to a whole model."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def _file_mappings() -> Iterator[tuple[range, str]]:
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        addresses, _, _, _, inode, *path = line.split(maxsplit=5)
        if inode != "0":
            start, end = addresses.split("-")
            yield range(int(start, 16), int(end, 16)), "".join(path)


class MappedFiles:
    """Remembers what it has found, since one checkpoint mapping backs hundreds of tensors."""

    def __init__(self) -> None:
        self._ranges: list[range] = []

    def back(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        if not tensor.is_cpu or storage.resizable():  # Then torch's own allocator made it.
            return False
        address = storage.data_ptr()
        if not any(address in known for known in self._ranges):
            self._ranges = [addresses for addresses, _ in _file_mappings()]
        return any(address in known for known in self._ranges)


class Trimmer:
    """While this object lives, pages of checkpoints and swap files leave RAM soon after use.

    The kernel would reclaim them under pressure, but until then they count as the job's memory.
    """

    def __init__(self, swap_dirs: Sequence[Path]) -> None:
        prefixes = tuple(f"{path.resolve()}/" for path in swap_dirs)
        threading.Thread(
            target=_trim_while_alive,
            args=(weakref.ref(self), prefixes),
            name="fo-trim",
            daemon=True,
        ).start()


def _trim_while_alive(owner: weakref.ref[Trimmer], swap_prefixes: tuple[str, ...]) -> None:
    floor = resident_nbytes("RssFile")
    while owner() is not None:
        resident = resident_nbytes("RssFile")
        if resident <= floor + _SLACK_NBYTES:
            floor = min(floor, resident)
            time.sleep(_POLL_SECONDS)
            continue
        for addresses, path in _file_mappings():
            is_swap = path.startswith(swap_prefixes) and path.endswith("(deleted)")
            # The hub's cache keeps checkpoints under their hashes, in a folder named blobs.
            if is_swap or path.endswith(_CHECKPOINT_SUFFIXES) or "/blobs/" in path:
                _libc.madvise(addresses.start, len(addresses), _MADV_PAGEOUT)
        # What was touched meanwhile is not the new floor, or the floor would creep upwards.
        floor = min(floor + MIB, resident_nbytes("RssFile"))
        time.sleep(_POLL_SECONDS)
