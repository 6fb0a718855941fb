"""The one copy of the weights that a machine's ranks hold between them.

The first rank makes files without names: memfds, since containers give /dev/shm 64 MB, and swap
files. It passes them to the others, and to nobody else. Nothing outlives the job. Weights on a GPU
are in memory of their owner's.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from fastoffload import _native
from fastoffload._planning.layout import ALIGNMENT, Plan, Tier, checksums_nbytes, round_up
from fastoffload._ranks.descriptors import from_local_rank
from fastoffload._ranks.world import Ranks
from fastoffload._sizes import GIB
from fastoffload._store.allocate import Allocator, Extent, Wanted, pack, sizes_in
from fastoffload._store.record import Place
from fastoffload._store.shared import gpu_memory
from fastoffload.errors import EngineError

_POOLS_WANTED = 16  # Each takes a descriptor for a while.


def _memory_file(nbytes: int) -> IO[bytes]:
    file = os.fdopen(_native.create_memfd("fastoffload"), "r+b", buffering=0)
    file.truncate(nbytes)
    return file


def _create(sizes: Sequence[int], dirs: Sequence[Path]) -> list[IO[bytes]]:
    try:
        return [*map(_memory_file, sizes), *(tempfile.TemporaryFile(dir=path) for path in dirs)]
    except OSError as error:
        raise EngineError(
            f"Cannot create the files that the ranks share ({error}). Check that swap_dir is "
            "writable and that `ulimit -n` is not used up."
        ) from error


def _on_gpus(
    allocator: Allocator, plan: Plan, wanted: Sequence[Wanted], ranks: Ranks
) -> list[Iterator[Extent]]:
    """By owner."""
    owned = ([each for each in wanted if each[0].spec.owner == rank] for rank in range(ranks.size))
    sizes = [sizes_in(Tier.DEVICE, each, plan) for each in owned]
    if not any(sizes):
        return []
    totals = list(map(sum, sizes))
    extents = gpu_memory.share(totals, allocator.device, allocator.torch_device, ranks)
    return [extent.cut(each) for extent, each in zip(extents, sizes, strict=True)]


class SharedMemory:
    """Made by all ranks together, each with the same arrays `wanted`, in one order."""

    def __init__(
        self, allocator: Allocator, plan: Plan, wanted: Sequence[Wanted], ranks: Ranks
    ) -> None:
        self._allocator = allocator
        self._plan = plan
        self._wanted = wanted
        self._on_gpus = _on_gpus(allocator, plan, wanted, ranks)
        self._is_first = ranks.local_rank == 0
        self._pools: list[_native.Pool] = []
        in_ram = sizes_in(Tier.HOST, wanted, plan)
        self._pool_sizes = list(pack(in_ram, min(sum(in_ram) // _POOLS_WANTED, GIB)))
        swapped = sizes_in(Tier.SWAP, wanted, plan)

        files: list[IO[bytes]] = []
        dirs = allocator.swap_dirs if swapped else ()
        with ranks.together():
            if self._is_first:
                sums = round_up(checksums_nbytes(sum(swapped)), ALIGNMENT)
                files = _create([plan.commons_nbytes, sums, *map(sum, self._pool_sizes)], dirs)
                self._map(files, dirs, swapped)
        files = from_local_rank(0, files, ranks)
        dirs = ranks.gather(dirs)[ranks.neighbours[0]]
        with ranks.together():
            if not self._is_first:
                self._map(files, dirs, swapped)
        for file in files[:2]:
            file.close()

    def _map(self, files: Sequence[IO[bytes]], dirs: Sequence[Path], swapped: list[int]) -> None:
        self._memory_files = files[2 : 2 + len(self._pool_sizes)]
        self.commons, _ = self._share(self._plan.commons_nbytes, files[0])
        self._swapped: Iterator[Extent] = iter(())
        if swapped:
            nbytes = sum(swapped)
            sums, _ = self._allocator.in_ram(
                checksums_nbytes(nbytes), files[1].fileno(), populate=self._is_first
            )
            extent = self._allocator.in_swap(nbytes, sums, dirs, files[-len(dirs) :])
            self._swapped = extent.cut(swapped)

    def _share(self, nbytes: int, file: IO[bytes]) -> tuple[_native.Pool, Extent]:
        pool, extent = self._allocator.in_ram(nbytes, file.fileno(), populate=self._is_first)
        self._pools.append(pool)
        return pool, extent

    def _in_ram(self) -> Iterator[Extent]:
        for sizes, file in zip(self._pool_sizes, self._memory_files, strict=True):
            with file:  # Or a forked worker would keep the memory alive.
                _, extent = self._share(sum(sizes), file)
            yield from extent.cut(sizes)

    def supply(self) -> Iterator[Place]:
        """Each array's place in turn. RAM is taken as the first rank asks for it."""
        sources = {Tier.HOST: self._in_ram(), Tier.SWAP: self._swapped}
        for record, array in self._wanted:
            tier = self._plan.tiers[record.index][array]
            source = self._on_gpus[record.spec.owner] if tier is Tier.DEVICE else sources[tier]
            yield next(source).as_place(record, array, self._plan)

    def pin(self) -> None:
        """Once the first rank has filled them: pinning would fault in what it has not."""
        while self._pools:
            self._allocator.pinner.pin(self._pools.pop())
