"""Gradients: from autograd to their homes, and their norm."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from fastoffload._grads.outbox import Outbox
from fastoffload._grads.reducer import Reducer
from fastoffload._planning.layout import Array, Tier
from fastoffload._ranks.transport import Transport
from fastoffload._ranks.world import Ranks
from fastoffload._store.pipeline import Pipeline
from fastoffload._store.record import Record
from fastoffload.errors import UnsupportedError


@dataclass(slots=True)
class _Gradient:
    arrivals: int = 0  # Since it was last cleared. 0: the gradient is None.
    usual_arrivals: int = 1
    measured: bool = False
    factor: float = 1.0  # Clipping that the update will apply.


class Gradients:
    """Every rank knows which gradients exist and how they were clipped. Owners have the values."""

    def __init__(
        self,
        records: Sequence[Record],
        pipeline: Pipeline,
        grad_queue_nbytes: int,
        ranks: Ranks,
        transport: Transport | None,
    ) -> None:
        self._pipeline = pipeline
        self._ranks = ranks
        # A bucket of one layer's size has as much going out as coming in, wherever it starts.
        self._reducer = transport and Reducer(
            records, ranks, transport, pipeline.stalls, grad_queue_nbytes, self._arrive
        )
        self._of = {record: _Gradient() for record in records}
        self._gathered: dict[Record, torch.Tensor] = {}  # Of one block. They have not arrived yet.
        self._outbox = Outbox(pipeline, grad_queue_nbytes)
        self._lock = threading.RLock()  # Autograd has a thread for the GPU and one for the CPU.

    def close(self) -> None:
        """The reducer refers back to this, and would keep the pipeline until a collection."""
        self._reducer = None
        self._gathered.clear()

    def exists(self, record: Record) -> bool:
        with self._lock:  # One that another thread is sending is in none of these places.
            if self._of[record].arrivals or record in self._gathered:
                return True
            return bool(self._reducer and self._reducer.holds(record))

    def factor(self, record: Record) -> float:
        return self._of[record].factor

    def drop_unreduced(self, record: Record) -> None:
        if self._reducer:
            self._reducer.drop(record)

    def clear(self, record: Record) -> None:
        with self._lock:
            self.drop_unreduced(record)
            self._gathered.pop(record, None)
            if self.exists(record):
                self._of[record] = _Gradient(usual_arrivals=self._of[record].arrivals)

    def add(
        self, record: Record, grad: torch.Tensor, *, assigned: bool = False, gather: bool = False
    ) -> None:
        """Autograd's are averaged over the ranks. Of `assigned` ones, only the owner's counts.

        With `gather` it waits for its neighbours, until `send_gathered` or until it is looked at.
        """
        if not record.has_grad:
            raise UnsupportedError(
                f"{record.name} has a gradient, but was not being trained when the model was "
                "prepared. Set requires_grad first, then prepare the model with its optimizer."
            )
        device = self._pipeline.device
        if grad.layout is not torch.strided or grad.device != device:
            grad = grad.detach().to_dense().to(device)
        grad = grad.detach().contiguous()
        with self._lock:
            if self._reducer and not assigned:
                self._reducer.add(record, grad)
                return
            first = next(iter(self._gathered), record)
            if record in self._gathered or (gather and first.block != record.block):
                self.send_gathered()
            if gather:
                self._gathered[record] = grad
            else:
                self._arrive({record: grad})

    def send_gathered(self) -> None:
        """A call to the core costs as much as several kernel launches, whatever it carries."""
        with self._lock:
            if gathered := self._gathered:
                self._gathered = {}
                self._arrive(gathered)

    def _arrive(self, grads: Mapping[Record, torch.Tensor | None]) -> None:
        """Sums are rounded to the gradient's dtype wherever they are made, as `.grad += ` does."""
        staying: dict[Record, torch.Tensor] = {}
        leaving: defaultdict[bool, dict[Record, torch.Tensor]] = defaultdict(dict)
        for record, grad in grads.items():
            state, place = self._of[record], record.places.get(Array.GRAD)
            self._apply_factor(record)
            if grad is None or place is None:
                state.arrivals += 1
            elif place.tier is Tier.DEVICE:
                staying[record] = grad
            else:
                leaving[state.arrivals > 0][record] = grad
        if staying:
            self._add_in_place(staying)
        for accumulate, each in leaving.items():
            self._outbox.send(each, accumulate=accumulate)
            for state in map(self._of.__getitem__, each):
                state.measured = True
                state.arrivals += 1
            self._outbox.make_room()

    def as_one_pass(self) -> AbstractContextManager[None]:
        """The gradients that are added in this block count as those of one backward pass."""
        return self._reducer.as_one_pass() if self._reducer else nullcontext()

    def settle(self) -> None:
        """On every rank: wait for those that have more backward passes to run."""
        self.send_gathered()
        if self._reducer:
            self._reducer.settle()

    def sum_squares(self, records: Iterable[Record]) -> float:
        """Of the gradients as clipped so far. Not finite if any element is not."""
        self.settle()
        present = [
            record for record in records if self.exists(record) and Array.GRAD in record.places
        ]
        self._measure(present)
        with self._pipeline.stalls.on("gradients"):
            sums = self._pipeline.grad_sum_squares(present)
        terms = [s * self.factor(e) ** 2 for s, e in zip(sums, present, strict=True)]
        self.flush()
        with self._pipeline.stalls.on("reduction") if self._reducer else nullcontext():
            return math.fsum(term for each in self._ranks.gather(terms) for term in each)

    def scale(self, records: Iterable[Record], factor: float) -> None:
        self.send_gathered()
        for record in records:
            if self.exists(record):
                self._of[record].factor *= factor

    def flush(self) -> None:
        """Wait for the outbox, and give its memory back."""
        self.send_gathered()
        self._outbox.flush()

    @contextmanager
    def edit(self, record: Record) -> Iterator[None]:
        self.apply_factor(record)
        self._of[record].measured = False
        with self._pipeline.edit(record, Array.GRAD):
            yield

    def _add_in_place(self, grads: Mapping[Record, torch.Tensor]) -> None:
        self._pipeline.wait([record.index for record in grads])
        for record, grad in grads.items():
            state, place = self._of[record], record.places[Array.GRAD].tensor
            state.measured = False
            if state.arrivals:
                place.add_(grad)
            else:
                place.copy_(grad)
            state.arrivals += 1
        # The core takes every norm, so that its bits do not depend on the tier. That is a trip
        # over the link, worth making only for what is probably the last micro-batch.
        self._measure(e for e in grads if self._of[e].arrivals == self._of[e].usual_arrivals)

    def _measure(self, records: Iterable[Record]) -> None:
        if due := [record for record in dict.fromkeys(records) if not self._of[record].measured]:
            self._pipeline.measure_grads(due)
            for record in due:
                self._of[record].measured = True

    def apply_factor(self, record: Record) -> None:
        """Clipping is left to the update, unless the gradient is touched before that."""
        self.send_gathered()
        self._apply_factor(record)

    def _apply_factor(self, record: Record) -> None:
        state = self._of[record]
        if state.factor != 1:
            if Array.GRAD in record.places:
                self._pipeline.claim(record, Array.GRAD).mul_(state.factor)
            state.factor, state.measured = 1.0, False
