"""Bulk transfers between the ranks' devices, through torch.distributed."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fastoffload._planning.layout import BUFFER_ALIGNMENT, round_up
from fastoffload._ranks.connection import TRANSPORT_TAG, job_timeout
from fastoffload._ranks.world import Ranks
from fastoffload._system.gpu_buffers import allocate_buffer
from fastoffload.errors import ConfigError, EngineError

Parcel = tuple[torch.Tensor, int]  # A contiguous tensor, and the rank at the other end.
Form = tuple[int, torch.dtype]  # Of a flat tensor.

_WARM_UP_NBYTES = 4 << 20  # Enough that NCCL uses the protocol and the channels of real traffic.


class Transfer(NamedTuple):
    works: Sequence[Any]
    tensors: Sequence[torch.Tensor]  # Kept until it has finished.


class Transport:
    """Made by all ranks together. Two ranks must list what passes between them in one order."""

    def __init__(self, device: torch.device, serial: int) -> None:
        self.model = f"prepared model {serial}"  # What ranks that meet must agree on.
        self.sent_nbytes = 0
        self.started_count = 0  # Of transfers. The same on all ranks, whenever they meet.
        self.has_reduce_scatter = device.type == "cuda"  # gloo makes it of an all-reduce.
        self.device = device
        self._connection = Ranks.current().connection
        self._purpose = f"exchanging tensors of {self.model}"
        self._group = self._connection.group
        self._waiting_stream = None
        if device.type == "cuda":
            self._waiting_stream = torch.cuda.Stream(device)
            self._group = self._connection.gpu_group

    def buffer(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return allocate_buffer(count * dtype.itemsize, self.device).view(dtype)

    def start(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> Transfer:
        """After all that is now queued on the current stream."""
        operations = [
            dist.P2POp(
                operation, tensor.view(-1).view(torch.uint8), peer, self._group, TRANSPORT_TAG
            )
            for operation, parcels in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in parcels
            if tensor.numel()
        ]
        self.sent_nbytes += sum(tensor.nbytes for tensor, _ in sends)
        with self._connection.talking(self._purpose):
            works = dist.batch_isend_irecv(operations) if operations else []
            self.started_count += 1
        return Transfer(works, [tensor for tensor, _ in (*sends, *receives)])

    def start_reduce_scatter(self, rows: torch.Tensor, total: torch.Tensor) -> Transfer:
        """On every rank. `total` gets the sum over the ranks of this one's row."""
        self.sent_nbytes += rows.nbytes - total.nbytes
        with self._connection.talking(self._purpose):
            flat = rows.view(-1)
            work = dist.reduce_scatter_tensor(total, flat, group=self._group, async_op=True)
            self.started_count += 1
        return Transfer([work], [rows, total])

    def start_packed(
        self, sends: Mapping[int, Sequence[torch.Tensor]], receives: Mapping[int, Sequence[Form]]
    ) -> tuple[Transfer, dict[int, Iterator[torch.Tensor]]]:
        """As one message to and from each rank. Returns, by rank, the tensors that will arrive.

        NCCL runs a peer's messages in pairs, one each way, so unequal ones leave a direction idle
        and every bias would cost a round trip.
        """
        outgoing: list[Parcel] = []
        for peer, tensors in sends.items():
            message = tensors[0]
            if len(tensors) > 1:
                message, places = self._message([(len(t), t.dtype) for t in tensors])
                for place, tensor in zip(places, tensors, strict=True):
                    place.copy_(tensor)
            outgoing.append((message, peer))
        incoming = {peer: self._message(forms) for peer, forms in receives.items()}
        transfer = self.start(outgoing, [(whole, peer) for peer, (whole, _) in incoming.items()])
        return transfer, {peer: iter(places) for peer, (_, places) in incoming.items()}

    def _message(self, forms: Sequence[Form]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        spans = []
        end = 0
        for count, dtype in forms:
            start = round_up(end, BUFFER_ALIGNMENT)
            end = start + count * dtype.itemsize
            spans.append((slice(start, end), dtype))
        whole = self.buffer(end, torch.uint8)
        return whole, [whole[span].view(dtype) for span, dtype in spans]

    def finish(self, transfer: Transfer) -> None:
        """The host waits, which bounds the memory in flight. Queued compute runs on meanwhile."""
        with self._connection.talking(self._purpose):
            if self._waiting_stream is None:
                self._connection.finish_messages(transfer.works)
                return
            with torch.cuda.stream(self._waiting_stream):
                for work in transfer.works:
                    work.wait()
            self._connection.poll(self._waiting_stream.query)


def exercise(transport: Transport, ranks: Ranks) -> bool:
    """Each kind of transfer, between every two ranks. Returns whether the right values came."""
    count = _WARM_UP_NBYTES // torch.float32.itemsize
    peers = [rank for rank in range(ranks.size) if rank != ranks.rank]
    mine = transport.buffer(count, torch.float32).fill_(ranks.rank + 1)
    rows = transport.buffer(ranks.size * count, torch.float32).view(ranks.size, count)
    rows[ranks.rank] = mine
    sends, receives = [(mine, peer) for peer in peers], [(rows[peer], peer) for peer in peers]
    transport.finish(transport.start(sends, receives))
    is_right = all(bool((row == rank + 1).all()) for rank, row in enumerate(rows))
    if transport.has_reduce_scatter:
        transport.finish(transport.start_reduce_scatter(rows, mine))
        is_right &= bool((mine == ranks.size * (ranks.rank + 1)).all())
    return is_right


def _check_cards_differ(ranks: Ranks, device: torch.device) -> None:
    """NCCL would refuse two ranks of what it takes for one host, unless it is told to allow it."""
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    cards = ranks.gather((uuid, ranks.rank if may_share else os.environ.get("NCCL_HOSTID")))
    for first, second in (pair for each in ranks.machines for pair in combinations(each, 2)):
        if cards[first] == cards[second]:
            raise ConfigError(
                f"Ranks {first} and {second} have the same GPU ({cards[first][0]}). Start one rank "
                "for each GPU in CUDA_VISIBLE_DEVICES, leave that variable alone in the script, "
                "and call torch.cuda.set_device() with the local rank."
            )


def connect_gpus(ranks: Ranks, device: torch.device) -> None:
    """On every rank. NCCL allocates at the first use of each kind of transfer, outside torch."""
    connection = ranks.connection
    if connection.gpu_group is not None:
        return
    _check_cards_differ(ranks, device)
    with connection.talking("connecting the GPUs"):
        group = dist.group.WORLD  # A second communicator would cost memory on the GPU and in RAM.
        if "cuda:nccl" not in dist.get_backend_config():
            group = dist.new_group(backend="nccl", timeout=job_timeout())
        dist.all_reduce(torch.zeros(1, device=device), group=group)  # It must involve every rank.
    connection.gpu_group = group
    with connection.committed():
        is_right = exercise(Transport(device, 0), ranks)
    if not all(ranks.gather(is_right)):
        raise EngineError(
            "NCCL delivered wrong values between the GPUs, as it can where the IOMMU or ACS is in "
            "the way of peer access. Set NCCL_P2P_DISABLE=1, or turn those off in the BIOS."
        )
