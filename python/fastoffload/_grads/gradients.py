"""Gradients: their sums, their scale and their norm."""

import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._dtypes import PLAIN_SUM_LIMITS
from fastoffload._grads import scaled_pass
from fastoffload._grads.reducer import Reducer
from fastoffload._planning.arrays import Array
from fastoffload._store import masters
from fastoffload._store.record import Record
from fastoffload._store.shared.publish import EDITING
from fastoffload._store.store import Store
from fastoffload._system.autograd import in_backward
from fastoffload.errors import UnsupportedError

_FP16_HIGH = 2.0**14  # Where an edit that would overflow puts its largest value.


class GradientSink(Protocol):
    def put(self, grads: Mapping[Record, Tensor]) -> None:
        """Take what a backward pass has found for some neighbours: dense, and on the device."""


@dataclass(slots=True)
class _Sum:
    exists: bool = False  # Otherwise `.grad` is None.
    count: int = 0  # Of the gradients in it.
    scale: float = 1.0  # Its true values are the stored ones times this, which the update applies.
    is_unchecked: bool = False  # A backward pass has added to it since the last look for overflow.
    has_overflowed: bool = False  # Even if an edit has hidden that since.


class Gradients:
    """Every rank knows which gradients exist and how they are scaled. Owners have the values."""

    def __init__(self, store: Store, make_room: Callable[[Record, int], None]) -> None:
        """`make_room` allocates what a record lacks for the sum of that many gradients."""
        self.unscale = 1.0  # For those that arrive.
        self.arrival_count = 0  # Ever.
        self._is_announced = False  # That this step's loss is scaled.
        self._store = store
        self._make_room = make_room
        self._sums = {record: _Sum() for record in store.records}
        self._has_read_ahead = False
        self._lock = threading.RLock()  # Autograd has a thread for the GPU and one for the CPU.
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

    def expect(self, loss_scale: float) -> None:
        """As with GradScaler, all that arrives until the step is taken to be scaled."""
        self.unscale, self._is_announced = 1 / loss_scale, True

    def put(self, grads: Mapping[Record, Tensor]) -> None:
        with self._lock:
            self.arrival_count += len(grads)
            if not self._is_announced:
                self.unscale = 1 / scaled_pass.loss_scale()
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
            if total.scale != self.unscale:
                self._rescale(record, self.unscale)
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
            total = self._sums[record]
            total.count += 1
            total.exists = total.is_unchecked = True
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
            return self._sums[record].exists or bool(self._reducer and self._reducer.holds(record))

    def scales(self, records: Iterable[Record]) -> dict[Record, float]:
        """Once settled: for each that has a gradient, what its stored values are multiplied by."""
        return {record: self._sums[record].scale for record in records if self._sums[record].exists}

    def clear(self, records: Sequence[Record], *, to_replace: bool = False) -> None:
        with self._lock:
            if self._reducer:
                self._reducer.drop(records)
            for record in records:
                overflow = to_replace and self._check_overflow(record)
                self._sums[record] = _Sum(scale=self.unscale, has_overflowed=overflow)

    def zero(self, record: Record) -> None:
        """On every rank. It also drops whatever a failed pass has left on the way."""
        self.clear([record])
        with self.editing(record):
            if Array.GRAD in record.places:
                self._store.pipeline.claim(record, Array.GRAD, write=True).zero_()
        self._sums[record].count = 0

    def end_step(self, loss_scale: float, waiting: Collection[Record]) -> None:
        """A rank that runs no backward pass in the next step takes the others' as it did these.

        Another optimizer has yet to step the gradients of `waiting`.
        """
        self._has_read_ahead = self._is_announced = False
        if self.unscale != 1:
            self.unscale = 1 / loss_scale
            for record, total in self._sums.items():
                if record not in waiting:
                    total.is_unchecked = total.has_overflowed = False

    def _check_overflow(self, record: Record) -> bool:
        total = self._sums[record]
        if total.is_unchecked and self.unscale != 1 and Array.GRAD in record.places:
            total.has_overflowed |= not math.isfinite(self.norm(record))
        total.is_unchecked = False
        return total.has_overflowed

    def sum_squares(self, records: Iterable[Record]) -> float:
        """On every rank. It is not finite if any element is not, or has overflowed."""
        self.settle()
        pipeline, sums = self._store.pipeline, self._sums
        mine = [record for record in records if sums[record].exists and Array.GRAD in record.places]
        self.wait()
        with pipeline.stalls.on("gradients"):
            stored = zip(map(sums.__getitem__, mine), pipeline.grad_sum_squares(mine), strict=True)
        terms = [math.inf if s.has_overflowed else total * s.scale**2 for s, total in stored]
        with pipeline.stalls.on("reduction") if self._reducer else nullcontext():
            return math.fsum([term for each in self._store.ranks.gather(terms) for term in each])

    def multiply(self, records: Iterable[Record], factor: float) -> None:
        """This costs nothing and rounds nothing: the update applies it."""
        for record in records:
            if (total := self._sums[record]).exists:
                total.scale *= factor

    def _has_carry(self, record: Record) -> bool:
        return self._sums[record].count > PLAIN_SUM_LIMITS[record.dtype]

    def _stored(self, record: Record, span: slice, device: torch.device | str) -> Tensor:
        store = self._store
        carry = store.read(record, Array.CARRY, span) if self._has_carry(record) else None
        values = store.read(record, Array.GRAD, span)
        return masters.join(values, carry, device, store.allocator.device)

    def _store_as(self, record: Record, span: slice, values: Tensor) -> None:
        claim = partial(self._store.pipeline.claim, record, span=span, write=True)
        if self._has_carry(record):
            grad, carry = claim(Array.GRAD), claim(Array.CARRY)
            masters.split(values, grad, carry, self._store.allocator.device)
        else:
            claim(Array.GRAD).copy_(values)

    def _rescale(self, record: Record, scale: float) -> None:
        """Store the same true values under another scale."""
        total = self._sums[record]
        if total.count and total.scale != scale and (place := record.places.get(Array.GRAD)):
            for span in masters.spans(record.spec.count):
                values = self._stored(record, span, place.tensor.device)
                self._store_as(record, span, values.mul_(total.scale / scale))
        total.scale = scale

    def check_reduced(self, record: Record) -> None:
        if self._reducer and (in_backward() or self._reducer.holds(record)):
            raise UnsupportedError(
                f"The gradient of {record.name} is used before the ranks have averaged it. Use it "
                "after backward(), or use register_hook(), which sees this rank's own."
            )

    def read(self, record: Record, span: slice, device: torch.device | str) -> Tensor:
        """The true values, as a flat fp32 copy."""
        self.check_reduced(record)
        return self._stored(record, span, device).mul_(self._sums[record].scale)

    def norm(self, record: Record) -> float:
        """The true L2 norm, which the core took as the gradient arrived."""
        self.check_reduced(record)
        if Array.GRAD in record.places:
            (total,) = self._store.pipeline.grad_sum_squares([record])
        else:
            total = self._store.remote.grad_sum_squares(record)
        return math.sqrt(total) * abs(self._sums[record].scale)

    @contextmanager
    def editing(self, record: Record) -> Iterator[None]:
        """On every rank. The owner may `write` in this block, and the gradient exists after it."""
        self.check_reduced(record)
        if not record.spec.has_grad:
            self._make_room(record, 1)
        total, purpose = self._sums[record], f"{EDITING} the gradient of {record.name}"
        is_fp16 = record.dtype == torch.float16
        with self._store.changing(purpose):
            self._check_overflow(record)
            # fp16 keeps the scale's power of two, or small values would be lost.
            self._rescale(record, _power_of_two(total.scale) if is_fp16 else 1.0)
            try:
                yield
                total.exists, total.count = True, max(total.count, 1)
            finally:
                if Array.GRAD in record.places:
                    self._store.pipeline.measure_grads([record])
        if is_fp16:  # The owner may have had to change it.
            total.scale = self._store.ranks.gather(total.scale)[record.spec.owner]

    def write(self, record: Record, span: slice, values: Tensor) -> None:
        total, values = self._sums[record], values.float()
        if record.dtype == torch.float16 and values.numel():
            largest = float(values.abs().max())
            if math.inf > largest > total.scale * torch.finfo(torch.float16).max:
                total.count = max(total.count, 1)  # An earlier piece may be in it.
                self._rescale(record, _power_of_two(largest) / _FP16_HIGH)
        self._store_as(record, span, values / total.scale)


def _power_of_two(value: float) -> float:
    """The largest that is not above its magnitude. 1 if there is none."""
    return math.ldexp(0.5, math.frexp(value)[1]) if value and math.isfinite(value) else 1.0
