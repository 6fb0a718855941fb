"""Bulk transfers between the ranks' devices, through torch.distributed."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fastoffload._engine.ranks import job_timeout

Parcel = tuple[torch.Tensor, int]  # A contiguous tensor, and the rank at the other end.


class Transfer(NamedTuple):
    works: Sequence[Any]
    parcels: Sequence[Parcel]  # Kept until they have arrived.


class Wire:
    """Made by all ranks together. Two ranks must list what passes between them in one order."""

    def __init__(self, device: torch.device) -> None:
        self.sent_nbytes = 0
        self._device = device
        on_gpu = device.type == "cuda"
        backend = "nccl" if on_gpu else "gloo"
        # A second NCCL communicator would cost memory on the GPU and in RAM.
        self._group = None
        if f"{device.type}:{backend}" not in dist.get_backend_config():
            self._group = dist.new_group(backend=backend, timeout=job_timeout())
        self._waiting_stream = torch.cuda.Stream(device) if on_gpu else None  # type: ignore[no-untyped-call]
        # NCCL connects on first use, which must involve every rank.
        dist.all_reduce(torch.zeros(1, device=device), group=self._group)

    def buffer(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device=self._device)

    def start(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> Transfer:
        """After all that is now queued on the current stream."""
        operations = [
            dist.P2POp(operation, tensor.view(-1).view(torch.uint8), peer, self._group)
            for operation, parcels in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in parcels
            if tensor.numel()
        ]
        self.sent_nbytes += sum(tensor.nbytes for tensor, _ in sends)
        works = dist.batch_isend_irecv(operations) if operations else []
        return Transfer(works, [*sends, *receives])

    def finish(self, transfer: Transfer) -> None:
        """The host waits, which bounds the memory in flight. Queued compute runs on meanwhile."""
        stream = self._waiting_stream
        with torch.cuda.stream(stream) if stream else nullcontext():
            for work in transfer.works:
                work.wait()
        if stream:
            stream.synchronize()
