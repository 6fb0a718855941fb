"""What this process really holds: freed memory and the pages of mapped files count as well."""

import ctypes
import mmap
import os
import tempfile
import threading
import time
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from fastoffload._sizes import MIB, format_size
from fastoffload._system.threads import starting_thread
from fastoffload.errors import BudgetError

_MADV_PAGEOUT = 21  # Linux 5.4. Unlike MADV_DONTNEED it never discards data, so races are harmless.
_CHECKPOINT_SUFFIXES = (".safetensors", ".bin")
_SLACK_NBYTES = 64 * MIB
_POLL_SECONDS = 0.02
_SCAN_PAGES = 1 << 16
_FAULT_NBYTES = 2 * MIB  # One fault may map this much around the page that was touched.
# The top three bits of a /proc/self/pagemap entry: present, swapped, and a file's own page.
_PAGE_KIND_SHIFT = 61
_PAGE_IS_FILE = 1

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def resident_nbytes(kind: str) -> int:
    """`kind` is RssAnon, RssFile or RssShmem."""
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


def _is_checkpoint(path: str) -> bool:
    # The hub's cache keeps checkpoints under their hashes, in a folder named blobs.
    return path.removesuffix(" (deleted)").endswith(_CHECKPOINT_SUFFIXES) or "/blobs/" in path


def _private_pages(pages: range) -> list[int]:
    """Those that exist in no file: a checkpoint is mapped copy-on-write, and may be edited."""
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        entries = os.pread(pagemap.fileno(), 8 * len(pages), 8 * pages.start)
    if len(entries) != 8 * len(pages):
        raise OSError("the page map is cut short")
    kinds = np.frombuffer(entries, np.uint64) >> _PAGE_KIND_SHIFT
    private = np.flatnonzero((kinds != 0) & (kinds & _PAGE_IS_FILE == 0))
    return list((private + pages.start).tolist())


def _unmap_file_pages(addresses: range) -> None:
    """They stay in the page cache, where the other ranks of the machine find them."""
    size = mmap.PAGESIZE
    end = -(-addresses.stop // size)
    for first in range(addresses.start // size, end, _SCAN_PAGES):
        pages = range(first, min(first + _SCAN_PAGES, end))
        try:
            kept = _private_pages(pages)
        except OSError:  # Slower, and it skips the pages that another process maps.
            _libc.madvise(first * size, len(pages) * size, _MADV_PAGEOUT)
            continue
        start = first
        for stop in (*kept, pages.stop):
            if start < stop:
                _libc.madvise(start * size, (stop - start) * size, mmap.MADV_DONTNEED)
            start = stop + 1


_mapping_of: weakref.WeakKeyDictionary[torch.UntypedStorage, range] = weakref.WeakKeyDictionary()


def _containing(address: int, mappings: Sequence[range]) -> range:
    """`mappings` are in order. Empty if none has it."""
    index = bisect_right(mappings, address, key=lambda each: each.start) - 1
    return mappings[index] if index >= 0 and address in mappings[index] else range(0)


def map_file(path: str, nbytes: int, *, shared: bool) -> torch.Tensor:
    """Its place is noted, which spares a search through a list that grows with each of these."""
    mapped = torch.from_file(path, shared, nbytes, dtype=torch.uint8, device="cpu")
    _mapping_of[mapped.untyped_storage()] = range(mapped.data_ptr(), mapped.data_ptr() + nbytes)
    return mapped


def file_memory(directory: Path, nbytes: int) -> torch.Tensor:
    """Bytes that a nameless file backs, so that they can leave RAM."""
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            # Reserved now: a full disk under a mapping is a SIGBUS, not an error.
            os.posix_fallocate(file.fileno(), 0, nbytes)
            return map_file(f"/proc/self/fd/{file.fileno()}", nbytes, shared=True)
    except OSError as error:
        raise BudgetError(
            f"swap_dir={str(directory)!r} cannot take {format_size(nbytes)} more of the model "
            f"({error.strerror}). Free some space, add a directory or raise host_memory."
        ) from error


def drop_file_pages(tensor: torch.Tensor) -> None:
    """If `tensor` maps a file, stop holding its pages. No other thread may be writing near it."""
    if not tensor.is_cpu or not tensor.numel() or tensor.untyped_storage().resizable():
        return
    storage, start = tensor.untyped_storage(), tensor.data_ptr()
    if storage in made_here:
        return
    if storage not in _mapping_of:
        found = (addresses for addresses, _ in _file_mappings() if start in addresses)
        _mapping_of[storage] = next(found, range(0))
    if mapping := _mapping_of[storage]:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        stop = start + (last + 1) * tensor.itemsize + _FAULT_NBYTES
        start -= _FAULT_NBYTES
        _unmap_file_pages(range(max(start, mapping.start), min(stop, mapping.stop)))


def punch_hole(tensor: torch.Tensor) -> None:
    """Give back the disk space under a contiguous view of a swap file, where the disk can."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    stop = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < stop:
        _libc.madvise(start, stop - start, mmap.MADV_REMOVE)


class CheckpointPages:
    """Drops the pages of mapped checkpoints whenever more than a few have been read."""

    def __init__(self) -> None:
        self._floor = resident_nbytes("RssFile")

    def trim(self) -> None:
        resident = resident_nbytes("RssFile")
        if resident <= self._floor + _SLACK_NBYTES // 4:
            self._floor = min(self._floor, resident)
            return
        for addresses, path in _file_mappings():
            if _is_checkpoint(path):
                _unmap_file_pages(addresses)
        self._floor = resident_nbytes("RssFile")


# Mappings of a file that is itself RAM, and that this process answers for.
made_here: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class MappedFiles:
    """Reads the list of mappings as seldom as it can: that takes longer the more tensors there are.

    Unless `for_later_tensors`, it answers only for tensors that are older than its first answer.
    """

    def __init__(self, *, for_later_tensors: bool = False) -> None:
        self._for_later_tensors = for_later_tensors
        self._ranges: list[range] = []

    def back(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        if not tensor.is_cpu or storage.resizable():  # Then torch's own allocator made it.
            return False
        if storage in made_here:
            return False
        if storage in _mapping_of:
            return bool(_mapping_of[storage])
        mapping = _containing(storage.data_ptr(), self._ranges)
        if not mapping and (self._for_later_tensors or not self._ranges):
            self._ranges = [addresses for addresses, _ in _file_mappings()]
            mapping = _containing(storage.data_ptr(), self._ranges)
        if not self._for_later_tensors:  # Or the list may be out of date.
            _mapping_of[storage] = mapping
        return bool(mapping)


class Trimmer:
    """While this object lives, pages of checkpoints and swap files leave RAM soon after use.

    The kernel would reclaim them under pressure, but until then they count as the job's memory.
    """

    def __init__(self, swap_dirs: Sequence[Path]) -> None:
        prefixes = tuple(f"{path.resolve()}/" for path in swap_dirs)
        arguments = weakref.ref(self), prefixes
        thread = threading.Thread(None, _trim_while_alive, "fo-trim", arguments, daemon=True)
        with starting_thread("dropping the pages of files"):
            thread.start()


def _trim_while_alive(owner: weakref.ref[Trimmer], swap_prefixes: tuple[str, ...]) -> None:
    floor = None
    while owner() is not None:
        with suppress(OSError):  # Out of descriptors, perhaps only for now.
            floor = resident_nbytes("RssFile") if floor is None else _trim(floor, swap_prefixes)
        time.sleep(_POLL_SECONDS)


def _trim(floor: int, swap_prefixes: tuple[str, ...]) -> int:
    """Returns the next floor: what files take of RAM when none of their pages is due to leave."""
    resident = resident_nbytes("RssFile")
    if resident <= floor + _SLACK_NBYTES:
        return min(floor, resident)
    for addresses, path in _file_mappings():
        is_swap = path.startswith(swap_prefixes) and path.endswith("(deleted)")
        if is_swap or _is_checkpoint(path):
            _libc.madvise(addresses.start, len(addresses), _MADV_PAGEOUT)
    # What was touched meanwhile is not the new floor, or the floor would creep upwards.
    return min(floor + MIB, resident_nbytes("RssFile"))
