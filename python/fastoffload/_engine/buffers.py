"""Keeping the ranks' buffers, such as batch norm's statistics, as DistributedDataParallel does.

DDP sends rank 0's as the first forward pass after a step begins. A pass here needs no other rank,
so they are sent with the step, and take effect as that pass begins.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastoffload._compute.blocks import Inputs, PassObserver
from fastoffload._ranks.transport import Transport
from fastoffload._ranks.world import Ranks

_Form = tuple[int, str, str, tuple[int, ...]]  # Of a module's buffer.


def _as_bytes(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.detach().reshape(-1).view(torch.uint8) for buffer in buffers])


class BufferBroadcast(PassObserver):
    def __init__(self, model: nn.Module, ranks: Ranks, transport: Transport) -> None:
        self.is_on = True
        self._modules = [module for module in model.modules() if module._buffers]
        self._ranks = ranks
        self._transport = transport
        self._is_paused = False
        self._agreed: tuple[list[_Form], list[_Form]] = [], []  # All forms here, and the common.
        self._own: Tensor | None = None  # Their bytes at the last step.
        self._due: Tensor | None = None  # Rank 0's, then.

    def _buffers(self) -> dict[_Form, Tensor]:
        return {
            (index, name, str(buffer.dtype), tuple(buffer.shape)): buffer
            for index, module in enumerate(self._modules)
            for name, buffer in module._buffers.items()
            if buffer is not None and buffer.layout == torch.strided and buffer.numel()
            if buffer.device == self._transport.device
        }

    def _common(self, buffers: dict[_Form, Tensor]) -> list[Tensor]:
        return [buffers[form] for form in self._agreed[1]]

    def send(self) -> None:
        """On every rank. Constants cost a comparison, and a cache that grew on one rank is left."""
        buffers = self._buffers()
        is_known = list(buffers) == self._agreed[0]
        has_changed = not is_known or (
            self._own is not None and not self._own.equal(_as_bytes(self._common(buffers)))
        )
        purpose = f"sharing the buffers of {self._transport.model}"
        if not any(row[0] for row in self._ranks.meet(purpose, has_changed)):
            return
        common = sorted(set.intersection(*self._ranks.gather(set(buffers))))
        self._agreed, self._own, self._due = (list(buffers), common), None, None
        if not common:
            return
        self._own = _as_bytes(self._common(buffers))
        if self._ranks.rank:
            self._due = torch.empty_like(self._own)
            transfer = self._transport.start([], [(self._due, 0)])
        else:
            transfer = self._transport.start(
                [(self._own, r) for r in range(1, self._ranks.size)], []
            )
        self._transport.finish(transfer)

    def apply(self) -> None:
        """To each that the user has not set since, as a load does."""
        due, self._due, buffers = self._due, None, self._buffers()
        if due is None or self._own is None or list(buffers) != self._agreed[0]:
            return
        common = self._common(buffers)
        sizes = [buffer.nbytes for buffer in common]
        for buffer, own, theirs in zip(
            common, self._own.split(sizes), due.split(sizes), strict=True
        ):
            now = _as_bytes([buffer])
            chosen = torch.where((now == own).all(), theirs, now)
            buffer.data.copy_(chosen.view(buffer.dtype).view(buffer.shape))
        self._own = due

    def begin_pass(self, inputs: Inputs) -> None:
        if self._due is not None and not self._is_paused:
            self.apply()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For passes that would not go through DDP's wrapper, as Trainer's evaluation does not."""
        try:
            self._is_paused = True
            yield
        finally:
            self._is_paused = False
