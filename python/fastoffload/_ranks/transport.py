"""Bulk transfers between the ranks' devices, through torch.distributed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fastoffload._planning.layout import BUFFER_ALIGNMENT, round_up
from fastoffload._ranks.connection import TRANSPORT_TAG, job_timeout
from fastoffload._ranks.world import Ranks

Parcel = tuple[torch.Tensor, int]  # A contiguous tensor, and the rank at the other end.
Form = tuple[int, torch.dtype]  # Of a flat tensor.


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
        self._device = device
        self._connection = Ranks.current().connection
        self._purpose = f"exchanging tensors of {self.model}"
        self._group = self._connection.group
        self._waiting_stream = None
        if device.type == "cuda":
            self._waiting_stream = torch.cuda.Stream(device)
            with self._connection.talking(self._purpose):
                # A second NCCL communicator would cost memory on the GPU and in RAM.
                self._group = None
                if "cuda:nccl" not in dist.get_backend_config():
                    self._group = dist.new_group(backend="nccl", timeout=job_timeout())
                # NCCL connects on first use, which must involve every rank.
                dist.all_reduce(torch.zeros(1, device=device), group=self._group)

    def buffer(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device=self._device)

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
