"""Gradients: their sums, their scale and their norm."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._grads.reducer import Reducer
from fastoffload._planning.arrays import Array
from fastoffload._store import masters
from fastoffload._store.publish import EDITING
from fastoffload._store.record import Record
from fastoffload._store.store import Store
from fastoffload._system.autograd import in_backward
from fastoffload.errors import UnsupportedError

# How many gradients a sum of each dtype takes before it needs a carry to stay within 0.5%.
PLAIN_SUM_LIMITS = {
    dtype: _native.plain_sum_limit(code) or math.inf for dtype, code in masters.DTYPE_CODES.items()
}


class GradientSink(Protocol):
    def put(self, grads: Mapping[Record, Tensor]) -> None:
        """Take what a backward pass has found for some neighbours: dense, and on the device."""


@dataclass(slots=True)
class _Sum:
    count: int = 0  # Of the gradients in it. 0: `.grad` is None.
    factor: float = 1.0  # Clipping that the update will apply.


class Gradients:
    """Every rank knows which gradients exist and how they were clipped. Owners have the values.

    A gradient's true value is what is stored, times its factor, times `unscale`.
    """

    def __init__(self, store: Store, make_room: Callable[[Record, int], None]) -> None:
        """`make_room` allocates what a record lacks for the sum of that many gradients."""
        self.unscale = 1.0
        self.arrival_count = 0  # Ever.
        self._store = store
        self._make_room = make_room
        self._sums = {record: _Sum() for record in store.records}
        self._has_read_ahead = False
        self._lock = threading.RLock()  # Autograd has a thread for the GPU and one for the CPU.
        # A bucket of one layer's size has as much going out as coming in, wherever it starts.
        self._reducer = store.transport and Reducer(
            store.records,
            store.ranks,
            store.transport,
            store.pipeline.stalls,
            store.plan.grad_queue_nbytes,
            self._add,
        )

    def close(self) -> None:
        """The reducer refers back to this, and would keep the pipeline until a collection."""
        self._reducer = None

    def put(self, grads: Mapping[Record, Tensor]) -> None:
        with self._lock:
            self.arrival_count += len(grads)
            if self._reducer:
                for record in reversed(list(grads)):
                    self._reducer.add(record, grads[record])
            else:
                self._add(grads)

    def _add(self, grads: Mapping[Record, Tensor | None]) -> None:
        """None stands for a gradient that another rank owns."""
        tensors, values, counts = [], [], []
        for record, grad in grads.items():
            total = self._sums[record]
            needs_carry = total.count >= PLAIN_SUM_LIMITS[record.dtype]
            if not record.spec.has_grad or (needs_carry and not record.spec.has_carry):
                self._make_room(record, total.count + 1)
            if total.factor != 1:
                self._apply_factor(record)
            if grad is not None and Array.GRAD in record.places:
                tensors.append(record.index)
                values.append(grad)
                counts.append(total.count)
        pipeline = self._store.pipeline
        if not self._has_read_ahead and pipeline.uses_swap:
            self._has_read_ahead = True
            pipeline.read_ahead(self._store.forward_order())
        _native.put_grads(pipeline.handle, tensors, values, counts, pipeline.submitting())
        for record in grads:
            self._sums[record].count += 1
        self.wait(self._store.plan.grad_queue_nbytes)

    def wait(self, room: int = -1) -> None:
        """Until the gradients that wait to leave the device fit in `room`. By default, for all."""
        pipeline = self._store.pipeline
        with pipeline.stalls.on("gradients"):
            _native.drain_grads(pipeline.handle, room)

    def as_one_pass(self) -> AbstractContextManager[None]:
        """The gradients that are put in this block count as those of one backward pass."""
        return self._reducer.as_one_pass() if self._reducer else nullcontext()

    def settle(self) -> None:
        """On every rank: wait for those that have more backward passes to run."""
        if self._reducer:
            self._reducer.settle()

    def exists(self, record: Record) -> bool:
        with self._lock:
            return bool(self._sums[record].count or (self._reducer and self._reducer.holds(record)))

    def scales(self, records: Iterable[Record]) -> dict[Record, float]:
        """Once settled: for each that has a gradient, what its stored values are multiplied by."""
        sums, unscale = self._sums, self.unscale
        return {record: sums[record].factor * unscale for record in records if sums[record].count}

    def clear(self, records: Sequence[Record]) -> None:
        with self._lock:
            if self._reducer:
                self._reducer.drop(records)
            for record in records:
                total = self._sums[record]
                total.count, total.factor = 0, 1.0

    def end_step(self) -> None:
        self._has_read_ahead = False

    def sum_squares(self, records: Iterable[Record]) -> float:
        """On every rank. Of the gradients as they are stored, and as clipped so far.

        It is not finite if any element is not.
        """
        self.settle()
        pipeline, sums = self._store.pipeline, self._sums
        mine = [record for record in records if sums[record].count and Array.GRAD in record.places]
        self.wait()
        with pipeline.stalls.on("gradients"):
            stored = zip(mine, pipeline.grad_sum_squares(mine), strict=True)
        terms = [total * sums[record].factor ** 2 for record, total in stored]
        with pipeline.stalls.on("reduction") if self._reducer else nullcontext():
            return math.fsum([term for each in self._store.ranks.gather(terms) for term in each])

    def multiply(self, records: Iterable[Record], factor: float) -> None:
        """This costs nothing and rounds nothing: the update applies it."""
        for record in records:
            if (total := self._sums[record]).count:
                total.factor *= factor

    def _apply_factor(self, record: Record) -> None:
        total = self._sums[record]
        if Array.GRAD in record.places and total.factor != 1:
            self._store.pipeline.claim(record, Array.GRAD, write=True).mul_(total.factor)
        total.factor = 1.0
        total.count = int(min(total.count, PLAIN_SUM_LIMITS[record.dtype]))  # Drops the carry.

    def check_reduced(self, record: Record) -> None:
        if self._reducer and (in_backward() or self._reducer.holds(record)):
            raise UnsupportedError(
                f"The gradient of {record.name} is used before the ranks have averaged it. Use it "
                "after backward(), or use register_hook(), which sees this rank's own."
            )

    def read(self, record: Record, span: slice, device: torch.device | str) -> Tensor:
        """The true values, as a flat fp32 copy."""
        self.check_reduced(record)
        values = self._store.read(record, Array.GRAD, span).to(device, torch.float32, copy=True)
        return values.mul_(self._sums[record].factor * self.unscale)

    def norm(self, record: Record) -> float:
        """The true L2 norm, which the core took as the gradient arrived."""
        self.check_reduced(record)
        if Array.GRAD in record.places:
            (total,) = self._store.pipeline.grad_sum_squares([record])
        else:
            total = self._store.remote.grad_sum_squares(record)
        return math.sqrt(total) * abs(self._sums[record].factor * self.unscale)

    @contextmanager
    def editing(self, record: Record) -> Iterator[None]:
        """On every rank. The owner may `write` in this block, and the gradient exists after it."""
        self.check_reduced(record)
        if not record.spec.has_grad:
            self._make_room(record, 1)
        with self._store.changing(f"{EDITING} the gradient of {record.name}"):
            self._apply_factor(record)
            try:
                yield
                self._sums[record].count = max(self._sums[record].count, 1)
            finally:
                if Array.GRAD in record.places:
                    self._store.pipeline.measure_grads([record])

    def write(self, record: Record, span: slice, values: Tensor) -> None:
        self._store.write(record, Array.GRAD, span, values.float() / self.unscale)
