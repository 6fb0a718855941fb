"""Gradients that stay on the device until the core has copied them out."""

from collections import deque
from collections.abc import Mapping
from itertools import islice

import torch

from fastoffload._store.pipeline import Pipeline
from fastoffload._store.record import Record


class Outbox:
    def __init__(self, pipeline: Pipeline, room: int) -> None:
        self._pipeline = pipeline
        self._room = room
        self._sent: deque[tuple[int, int]] = deque()  # Index and size, the oldest first.

    def send(self, grads: Mapping[Record, torch.Tensor], *, accumulate: bool) -> None:
        self._sent += [(record.index, grad.nbytes) for record, grad in grads.items()]
        self._pipeline.put_grads(grads, accumulate=accumulate)

    def make_room(self) -> None:
        """Wait until it is within its room, or holds one gradient. After `send`, not before: those
        are on the device already, and keep the link busy meanwhile."""
        excess = sum(nbytes for _, nbytes in self._sent) - self._room
        count = 0
        for index, nbytes in islice(self._sent, len(self._sent) - 1):
            if excess <= 0 and self._pipeline.is_busy(index):
                break
            excess -= nbytes
            count += 1
        self._retire(count)

    def flush(self) -> None:
        self._retire(len(self._sent))

    def _retire(self, count: int) -> None:
        if count:
            with self._pipeline.stalls.on("gradients"):
                self._pipeline.wait([index for index, _ in islice(self._sent, count)])
            for _ in range(count):
                self._sent.popleft()
