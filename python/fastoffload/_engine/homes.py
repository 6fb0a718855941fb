"""Allocating what a plan asks for, and moving the model's weights in."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from fastoffload import _native
from fastoffload._engine import masters
from fastoffload._engine.entry import Entry, Home
from fastoffload._engine.machine import worker_count
from fastoffload._engine.paging import MappedFiles, Trimmer, return_freed_memory
from fastoffload._planning.layout import MOMENTS, STATE, Array, Plan, TensorSpec, Tier, scale_count
from fastoffload._sizes import GIB, MIB, parse_size
from fastoffload.config import _IO_BACKENDS, Config, _swap_dirs

_ANY_NODE = -1
_HOST_DEVICE = -1

# A pool is the unit of NUMA placement, of pinning (which fails for very large ranges on some
# systems) and of freeing.
_POOL_NBYTES_RANGE = (4 * MIB, GIB)
_POOLS_WANTED = 16
_WORTH_RETURNING_NBYTES = MIB // 4


def _storage_at(address: int, nbytes: int, owner: object) -> torch.UntypedStorage:
    buffer = (ctypes.c_char * nbytes).from_address(address)
    buffer.owner = owner  # type: ignore[attr-defined]
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _pack(sizes: Sequence[int]) -> Iterator[list[int]]:
    least, most = _POOL_NBYTES_RANGE
    limit = min(max(sum(sizes) // _POOLS_WANTED, least), most)
    pool: list[int] = []
    used = 0
    for nbytes in sizes:
        if pool and used + nbytes > limit:
            yield pool
            pool, used = [], 0
        pool.append(nbytes)
        used += nbytes
    yield pool


def _form(entry: Entry, spec: TensorSpec, array: Array) -> tuple[torch.dtype, torch.Size]:
    if array is Array.SCALES:
        return torch.int32, torch.Size([scale_count(spec.count)])
    if array in MOMENTS:
        return torch.uint8 if spec.is_8bit else torch.float32, entry.shape
    return torch.int16 if array is Array.LOW else entry.dtype, entry.shape


def _copy_in(entry: Entry, old_low: torch.Tensor | None) -> None:
    source = entry.param.data
    # A weight that stays as it is must not be rounded again: ties could go the other way.
    if old_low is not None and (entry.low is not None or source.dtype != entry.dtype):
        source = masters.join(source, old_low)
    if entry.low is not None and source.dtype != entry.dtype:
        masters.split(source, entry.weight, entry.low)
    else:
        for weight, piece in masters.pieces(entry.weight, source):
            weight.copy_(piece)
    entry.param.data = entry.weight


class Homes:
    """The core's resources for one plan. Making them changes nothing of the model."""

    def __init__(
        self, plan: Plan, config: Config, device: torch.device, topology: _native.Topology
    ) -> None:
        self._plan = plan
        self._swap_dirs = _swap_dirs(config)
        self._torch_device = device
        self._topology = topology
        self.workers = _native.create_workers(topology, worker_count(config, topology))
        self.device = _native.open_device(device.index if device.type == "cuda" else _HOST_DEVICE)
        self.staging, _ = self._create_pool(plan.staging_nbytes, pinned=True)
        self.swap: _native.Swap | None = None
        self._swap_used = 0
        if swap_nbytes := plan.total_nbytes(Tier.SWAP):
            self.swap = _native.open_swap(
                tuple(map(os.fsencode, self._swap_dirs)),
                swap_nbytes,
                int(parse_size("swap_block_size", config.swap_block_size)),
                config.swap_queue_depth,
                _IO_BACKENDS.index(config.io_backend),
                self.staging,
            )

    def move_in(self, entries: Sequence[Entry], lows: dict[nn.Parameter, torch.Tensor]) -> None:
        """Give each entry its homes and make its parameter a view of its weight's.

        `lows` has the low halves that parameters had under an earlier engine, and is emptied.
        Weights come first and each frees its source, those that hold memory before those that map
        a file, so the model is never held twice.
        """
        files = MappedFiles()
        order = sorted(entries, key=lambda entry: (entry.param.is_cpu, files.back(entry.param)))
        trimmer = Trimmer(self._swap_dirs) if self.swap else None
        housed = zip(self._house(order, Array.WEIGHT), self._house(order, Array.LOW), strict=True)
        for entry, _ in housed:
            _copy_in(entry, lows.pop(entry.param, None))
            if entry.weight.nbytes >= _WORTH_RETURNING_NBYTES:
                return_freed_memory()
        lows.clear()
        del trimmer
        for arrays in ([Array.GRAD], MOMENTS):
            list(self._house(entries, *arrays))

    def _create_pool(self, nbytes: int, *, pinned: bool) -> tuple[_native.Pool, int]:
        node = _native.place(self._topology, _native.device_node(self.device), nbytes)
        return _native.create_pool(
            nbytes, node, self.workers, self.device if pinned else None
        ), node

    def _allocate(
        self, tier: Tier, nbytes: int, pinned: bool
    ) -> tuple[torch.UntypedStorage, int, int]:
        """Zeros, their node, and their address for the core."""
        if tier is Tier.DEVICE:
            memory = torch.zeros(nbytes, dtype=torch.uint8, device=self._torch_device)
            return memory.untyped_storage(), _ANY_NODE, memory.data_ptr()
        if tier is Tier.HOST:
            pool, node = self._create_pool(nbytes, pinned=pinned)
            return _storage_at(_native.pool_base(pool), nbytes, pool), node, _native.pool_base(pool)
        assert self.swap is not None
        offset = self._swap_used
        self._swap_used += nbytes
        return (
            _storage_at(_native.swap_view(self.swap) + offset, nbytes, self.swap),
            _ANY_NODE,
            offset,
        )

    def _carve(
        self, tier: Tier, sizes: Sequence[int], pinned: bool
    ) -> Iterator[tuple[torch.UntypedStorage, int, int]]:
        """As `_allocate` for each size, making a pool only when its first piece is asked for."""
        for pool_sizes in _pack(sizes):
            storage, node, address = self._allocate(tier, sum(pool_sizes), pinned)
            start = 0
            for nbytes in pool_sizes:
                yield storage[start : start + nbytes], node, address + start
                start += nbytes

    def _house(self, entries: Sequence[Entry], *arrays: Array) -> Iterator[Entry]:
        """Give each entry in turn a home for those of `arrays` that it has."""
        plan = self._plan
        sizes: Mapping[Tier, list[int]] = {tier: [] for tier in Tier}
        for entry in entries:
            for array in arrays:
                if tier := plan.tiers[entry.index].get(array):
                    sizes[tier].append(plan.tensors[entry.index].nbytes(array))
        # State in RAM never crosses the link, and pinning it would only slow the start.
        pinned = arrays[0] not in STATE
        supply = {tier: self._carve(tier, sizes[tier], pinned) for tier in Tier}
        for entry in entries:
            for array in arrays:
                if tier := plan.tiers[entry.index].get(array):
                    storage, node, address = next(supply[tier])
                    dtype, shape = _form(entry, plan.tensors[entry.index], array)
                    # Without the padding, which savers would take for a shared buffer.
                    exact = storage[: shape.numel() * dtype.itemsize]
                    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(exact)
                    entry.homes[array] = Home(tensor.view(shape).detach(), tier, node, address)
            yield entry
