"""Allocating what a plan asks for."""

from __future__ import annotations

import ctypes
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import torch

from fastoffload import _native
from fastoffload._planning.arrays import STATE, Array
from fastoffload._planning.layout import Plan, Tier, checksums_nbytes
from fastoffload._sizes import GIB, MIB, format_size, parse_size
from fastoffload._store.record import Place, Record
from fastoffload._system.limits import spared_nbytes
from fastoffload._system.numa import Nodes
from fastoffload._system.pages import file_memory
from fastoffload._system.pinning import Pinner
from fastoffload.config import _IO_BACKENDS, Config, _swap_dirs
from fastoffload.errors import BudgetError

ANY_NODE = -1
_HOST_DEVICE = -1

# A pool is the unit of NUMA placement, of pinning (which fails for very large ranges on some
# systems) and of freeing. Arrays share one only with their like, so that a bias that stays cannot
# hold the memory of a matrix that moves. On a GPU torch would give the middle class 20 MiB each.
_SIZE_CLASSES = {MIB: 2 * MIB, 16 * MIB: 32 * MIB}  # Below the key, a pool is filled to the value.
_MOST_POOLS = 4096  # Of one class. Each is a mapping, and a process may have about 65,000.

Wanted = tuple[Record, Array]


class _Kind(NamedTuple):
    tier: Tier
    array: Array
    pool_nbytes: int
    node: int | None = None  # By default the GPU's.
    block: int | None = None


class Extent(NamedTuple):
    """Zeros in one tier, as torch and as the core see them."""

    storage: torch.UntypedStorage
    tier: Tier
    address: int
    node: int = ANY_NODE
    swap: _native.Swap | None = None
    pool: _native.Pool | None = None

    def cut(self, sizes: Sequence[int]) -> Iterator[Extent]:
        start = 0
        for nbytes in sizes:
            storage = self.storage[start : start + nbytes]
            yield self._replace(storage=storage, address=self.address + start)
            start += nbytes

    def as_tensor(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        exact = self.storage[: count * dtype.itemsize]  # Savers take padding for a shared buffer.
        return torch.empty(0, dtype=dtype, device=exact.device).set_(exact)

    def as_place(self, record: Record, array: Array, plan: Plan) -> Place:
        dtype, shape = record.form(plan.tensors[record.index].arrays[array])
        tensor = self.as_tensor(dtype, shape.numel()).view(shape).detach()
        return Place(tensor, self.tier, self.node, self.address, self.swap, self.pool)


def storage_at(address: int, nbytes: int, owner: object) -> torch.UntypedStorage:
    buffer = (ctypes.c_char * nbytes).from_address(address)
    buffer.owner = owner  # type: ignore[attr-defined]
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def pack(sizes: Sequence[int], enough: int) -> Iterator[list[int]]:
    pool: list[int] = []
    used = 0
    for nbytes in sizes:
        pool.append(nbytes)
        used += nbytes
        if used >= enough:
            yield pool
            pool, used = [], 0
    if pool:
        yield pool


def sizes_in(tier: Tier, wanted: Sequence[Wanted], plan: Plan) -> list[int]:
    return [
        plan.tensors[record.index].nbytes(array)
        for record, array in wanted
        if plan.tiers[record.index][array] is tier
    ]


def open_device(device: torch.device) -> _native.Device:
    return _native.open_device(device.index if device.type == "cuda" else _HOST_DEVICE)


class Allocator:
    """The core's resources, and the places made from them. Nothing here changes the model."""

    def __init__(
        self,
        config: Config,
        device: torch.device,
        handle: _native.Device,
        topology: _native.Topology,
        worker_count: int,
        staging_nbytes: int,
        local_rank_count: int,
    ) -> None:
        self.swap_dirs = _swap_dirs(config)
        self.swap_backend = ""
        self._config = config
        self.torch_device = device
        self.workers = _native.create_workers(topology, worker_count)
        self.device = handle
        self._nodes = Nodes(topology, self.workers, local_rank_count)
        self.pinner = Pinner()
        self.staging, _ = self.in_ram(staging_nbytes)
        self.pinner.pin(self.staging)

    def in_ram(
        self, nbytes: int, shared_fd: int = -1, *, populate: bool = True, near: int | None = None
    ) -> tuple[_native.Pool, Extent]:
        near = _native.device_node(self.device) if near is None else near
        node = self._nodes.take(near, nbytes, is_shared=shared_fd >= 0)
        if not populate:
            node = ANY_NODE  # The rank that touches it first has chosen.
        workers = self.workers if populate else None
        pool = _native.create_pool(nbytes, node, workers, self.device, shared_fd)
        base = _native.pool_base(pool)
        return pool, Extent(storage_at(base, nbytes, pool), Tier.HOST, base, node, pool=pool)

    def in_swap(
        self,
        nbytes: int,
        checksums: _native.Pool | None,
        dirs: Sequence[Path] = (),
        shared_files: Sequence[IO[bytes]] = (),
    ) -> Extent:
        swap = _native.open_swap(
            tuple(map(os.fsencode, dirs or self.swap_dirs)),
            nbytes,
            int(parse_size("swap_block_size", self._config.swap_block_size)),
            self._config.swap_queue_depth,
            _IO_BACKENDS.index(self._config.io_backend),
            self.staging,
            tuple(shared_files),
            checksums,
        )
        self.swap_backend = _native.swap_backend(swap)
        return Extent(storage_at(_native.swap_view(swap), nbytes, swap), Tier.SWAP, 0, swap=swap)

    def scratch(self, count: int, dtype: torch.dtype, purpose: str) -> torch.Tensor:
        """For what user code makes necessary and no plan foresees. It goes to swap if it can."""
        nbytes = count * dtype.itemsize
        if nbytes >= MIB:
            if self.swap_dirs:
                return file_memory(self.swap_dirs[0], nbytes).view(dtype)
            total, available, _ = _native.read_limits()
            if nbytes > available - spared_nbytes(total, is_asked_for=True):
                raise BudgetError(
                    f"There is no room for {purpose}: it takes {format_size(nbytes)}, and "
                    f"{format_size(available)} of RAM is free. Set swap_dir, or lower host_memory."
                )
        return torch.empty(count, dtype=dtype, device="cpu")

    def reserve_swap(self, wanted: Sequence[Wanted], plan: Plan) -> dict[Wanted, Extent]:
        """All at once, so that a disk that is too small is found before anything has moved."""
        swapped = [(e, array) for e, array in wanted if plan.tiers[e.index][array] is Tier.SWAP]
        sizes = sizes_in(Tier.SWAP, swapped, plan)
        if not sizes:
            return {}
        checksums, _ = self.in_ram(checksums_nbytes(sum(sizes)))
        return dict(zip(swapped, self.in_swap(sum(sizes), checksums).cut(sizes), strict=True))

    def supply(
        self, wanted: Sequence[Wanted], plan: Plan, reserved: dict[Wanted, Extent]
    ) -> Iterator[Place]:
        """A place for each of `wanted`. A pool is made only when its first piece is asked for."""
        kinds = []
        sizes = defaultdict(list)
        for record, array in wanted:
            nbytes = plan.tensors[record.index].nbytes(array)
            enough = next((fill for below, fill in _SIZE_CLASSES.items() if nbytes < below), 0)
            kinds.append(_Kind(plan.tiers[record.index][array], array, enough))
            is_for_cpu = record.index not in plan.updated_on_gpu
            if array is Array.WEIGHT:  # These move a block at a time, and not in order.
                kinds[-1] = kinds[-1]._replace(pool_nbytes=GIB, block=record.spec.block)
            elif array in STATE and kinds[-1].tier is Tier.HOST and is_for_cpu:
                node = self._nodes.for_update(record.index, record.shape.numel())
                kinds[-1] = kinds[-1]._replace(node=node)
            sizes[kinds[-1]].append(nbytes)
        sources = {k: self._carve(k, sizes[k], pin=k.array not in STATE) for k in sizes}
        for (record, array), kind in zip(wanted, kinds, strict=True):
            extent = (
                reserved.pop((record, array)) if kind.tier is Tier.SWAP else next(sources[kind])
            )
            yield extent.as_place(record, array, plan)

    def pin_for(self, records: Sequence[Record], plan: Plan) -> None:
        """The state that the GPU updates. Pinning the rest would only slow the start."""
        places = (p for i in sorted(plan.updated_on_gpu) for p in records[i].places.values())
        for pool in dict.fromkeys(place.pool for place in places if place.pool is not None):
            self.pinner.pin(pool)

    def _carve(self, kind: _Kind, sizes: Sequence[int], *, pin: bool) -> Iterator[Extent]:
        tier = kind.tier
        for pool_sizes in pack(sizes, max(kind.pool_nbytes, sum(sizes) // _MOST_POOLS)):
            if tier is Tier.DEVICE:
                memory = torch.zeros(sum(pool_sizes), dtype=torch.uint8, device=self.torch_device)
                extent = Extent(memory.untyped_storage(), tier, memory.data_ptr())
            else:
                pool, extent = self.in_ram(sum(pool_sizes), near=kind.node)
                if pin:
                    self.pinner.pin(pool)
            yield from extent.cut(pool_sizes)
