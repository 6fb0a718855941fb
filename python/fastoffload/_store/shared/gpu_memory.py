"""GPU memory that all ranks of a machine map, so that each weight is stored on one GPU alone.

The driver counts its users, as the kernel does those of a memfd. So it outlives a rank that has
ended, and a rank may let go of it at any time.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

import torch

from fastoffload import _native
from fastoffload._planning.layout import Tier
from fastoffload._ranks.descriptors import from_local_rank
from fastoffload._ranks.world import Ranks
from fastoffload._store.allocate import Extent, storage_at
from fastoffload._system import limits
from fastoffload.errors import EngineError, _warn_fallbacks

_PATTERN_COUNT = 1 << 16


def _extent(handle: _native.Device, device: torch.device, file: IO[bytes], nbytes: int) -> Extent:
    mapping, address = _native.map_device_memory(handle, file, nbytes)
    if device.type == "cpu":
        return Extent(storage_at(address, nbytes, mapping), Tier.DEVICE, address)
    # It counts as this rank's GPU, or torch would make a context on the other.
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    storage.mapping = mapping  # type: ignore[attr-defined]
    return Extent(storage, Tier.DEVICE, address)  # type: ignore[arg-type]


def share(
    sizes: Sequence[int], handle: _native.Device, device: torch.device, ranks: Ranks
) -> list[Extent]:
    """On every rank of a job on one machine. Returns that many bytes on each rank's GPU."""
    with ExitStack() as stack:
        with ranks.together():
            if device.type == "cuda":
                torch.cuda.empty_cache()
            descriptor = _native.share_device_memory(handle, sizes[ranks.rank])
            mine = stack.enter_context(os.fdopen(descriptor, "r+b", buffering=0))
        files = [
            stack.enter_context(from_local_rank(rank, [mine] * (rank == ranks.rank), ranks)[0])
            for rank in range(ranks.size)
        ]
        with ranks.together():
            pairs = zip(files, sizes, strict=True)
            extents = [_extent(handle, device, file, max(n, 1)) for file, n in pairs]
    limits.outside_torch[device] += sizes[ranks.rank]
    forget = {device: sizes[ranks.rank]}
    weakref.finalize(extents[ranks.rank].storage, limits.outside_torch.subtract, forget)
    return extents


def _exchange_patterns(
    nbytes: int, handle: _native.Device, device: torch.device, ranks: Ranks
) -> None:
    """Each rank writes a row on every GPU, and reads all of them."""
    rows = torch.arange(ranks.size * _PATTERN_COUNT, dtype=torch.int32, device="cpu")
    rows = rows.view(ranks.size, -1)
    extents = share([max(rows.nbytes, nbytes)] * ranks.size, handle, device, ranks)
    seen = [extent.as_tensor(rows.dtype, rows.numel()).view(rows.shape) for extent in extents]
    with ranks.together():
        for gpu, tensor in enumerate(seen):
            tensor[ranks.rank] = rows[ranks.rank] + gpu
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    with ranks.together():
        for gpu, tensor in enumerate(seen):
            by_copy, by_kernel = tensor.clone().cpu() - gpu, (tensor - gpu).cpu()
            if not (torch.equal(by_copy, rows) and torch.equal(by_kernel, rows)):
                raise EngineError(f"a copy from the GPU of rank {gpu} gave wrong values")


def works(handle: _native.Device, device: torch.device, ranks: Ranks, nbytes: int = 0) -> bool:
    """On every rank. An IOMMU can spoil copies between cards that claim to have peer access."""
    try:
        _exchange_patterns(nbytes, handle, device, ranks)
    except RuntimeError as error:
        _warn_fallbacks(
            "the weights stay in RAM, which is slower, because the GPUs cannot read each other's "
            f"memory ({error})"
        )
        return False
    return True
