"""Sharing an update between the CPU and the GPU. Either gives the same bits.

RAM's bandwidth bounds the one and the link the other, and both vary with what else runs. So no
share is fixed beforehand: each takes the next tensor in forward order when it has room for one.
"""

import time
from collections import deque
from collections.abc import Iterable, Mapping

from fastoffload._store.pipeline import AdamStep, Pipeline
from fastoffload._store.record import Record

BACKLOG_COUNT = 1 << 27  # Elements queued for the CPU: tens of milliseconds, so it never starves.
# The pieces of one tensor go one after another, at about this fraction of the CPU's rate.
_LONE_TENSOR_SHARE = 8


class Split:
    """The GPU gets `for_gpu`. The core at once gets what is neither that nor `for_either`."""

    def __init__(
        self,
        pipeline: Pipeline,
        steps: Mapping[Record, AdamStep],
        for_gpu: Iterable[Record],
        for_either: Iterable[Record],
        lead: float,
    ) -> None:
        self._pipeline = pipeline
        self._steps = steps
        self._lead = lead
        self._for_gpu = deque(for_gpu)
        taken = set(self._for_gpu)
        self._open = deque(record for record in for_either if record not in taken)
        self._queued: deque[Record] = deque()
        self._open_count = sum(record.shape.numel() for record in self._open)
        self._queued_count = self._done_count = 0
        self._start = time.monotonic()
        self._stream = pipeline.stream_at_present()  # The core need not wait for the GPU's part.
        taken.update(self._open)
        self._submit([record for record in steps if record not in taken])

    def _submit(self, records: list[Record]) -> None:
        if records:
            self._pipeline.update(records, [self._steps[e] for e in records], self._stream)

    def _pop(self) -> Record:
        self._open_count -= self._open[0].shape.numel()
        return self._open.popleft()

    def _is_cpus_turn(self) -> bool:
        left = self._open_count + self._queued_count
        under_way = self._queued[0].shape.numel() if self._queued else 0
        return (
            self._queued_count - under_way < BACKLOG_COUNT
            or self._open[0].shape.numel() * _LONE_TENSOR_SHARE > left
            # What the CPU can do during the next forward pass costs no time.
            or left * (time.monotonic() - self._start) < self._lead * self._done_count
        )

    def feed_cpu(self) -> None:
        while self._queued and not self._pipeline.is_busy(self._queued[0].index):
            count = self._queued.popleft().shape.numel()
            self._queued_count -= count
            self._done_count += count
        batch = []
        while self._open and self._is_cpus_turn():
            batch.append(self._pop())
            self._queued.append(batch[-1])
            self._queued_count += batch[-1].shape.numel()
        self._submit(batch)

    def leave_rest_to_cpu(self) -> None:
        self._submit([self._pop() for _ in range(len(self._open))])

    def take_for_gpu(self) -> Record | None:
        """None: every tensor has been given to one or the other."""
        if self._for_gpu:
            return self._for_gpu.popleft()
        self.feed_cpu()
        return self._pop() if self._open else None
