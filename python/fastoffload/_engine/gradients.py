"""Gradients: from autograd to their homes, and their norm."""

import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from fastoffload._engine.entry import Entry
from fastoffload._engine.pipeline import Pipeline
from fastoffload._engine.ranks import Ranks
from fastoffload._engine.reduction import Reducer
from fastoffload._engine.wire import Wire
from fastoffload._planning.layout import Array, Tier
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
        entries: Sequence[Entry],
        pipeline: Pipeline,
        outbox_nbytes: int,
        ranks: Ranks,
        wire: Wire | None,
    ) -> None:
        self._pipeline = pipeline
        self._ranks = ranks
        # A bucket of one layer's size has as much going out as coming in, wherever it starts.
        self._reducer = wire and Reducer(
            entries, ranks, wire, pipeline.stalls, outbox_nbytes, self._arrive
        )
        self._of = {entry: _Gradient() for entry in entries}
        self._outbox: deque[tuple[int, int]] = deque()  # Index and size, while the core reads it.
        self._outbox_room = outbox_nbytes
        self._lock = threading.RLock()  # Autograd has a thread for the GPU and one for the CPU.

    def close(self) -> None:
        """The reducer refers back to this, and would keep the pipeline until a collection."""
        self._reducer = None

    def exists(self, entry: Entry) -> bool:
        return self._of[entry].arrivals > 0 or bool(self._reducer and self._reducer.holds(entry))

    def factor(self, entry: Entry) -> float:
        return self._of[entry].factor

    def drop_unreduced(self, entry: Entry) -> None:
        if self._reducer:
            self._reducer.drop(entry)

    def clear(self, entry: Entry) -> None:
        self.drop_unreduced(entry)
        if self.exists(entry):
            self._of[entry] = _Gradient(usual_arrivals=self._of[entry].arrivals)

    def add(self, entry: Entry, grad: torch.Tensor, *, assigned: bool = False) -> None:
        """Autograd's are averaged over the ranks. Of `assigned` ones, only the owner's counts."""
        if not entry.has_grad:
            raise UnsupportedError(
                f"{entry.name} has a gradient, but was not being trained when the model was "
                "prepared. Set requires_grad first, then prepare the model with its optimizer."
            )
        grad = grad.detach().to_dense().to(self._pipeline.device).contiguous()
        with self._lock:
            if self._reducer and not assigned:
                self._reducer.add(entry, grad)
            else:
                self._arrive(entry, grad if Array.GRAD in entry.homes else None)

    def _arrive(self, entry: Entry, grad: torch.Tensor | None) -> None:
        """Sums are rounded to the gradient's dtype wherever they are made, as `.grad += ` does."""
        state = self._of[entry]
        self.apply_factor(entry)
        if grad is not None and entry.homes[Array.GRAD].tier is Tier.DEVICE:
            self._add_in_place(entry, state, grad)
        elif grad is not None:
            self._drain(grad.nbytes)
            self._outbox.append((entry.index, grad.nbytes))
            self._outbox_room -= grad.nbytes
            self._pipeline.put_grad(entry, grad, accumulate=state.arrivals > 0)
            state.measured = True
        state.arrivals += 1

    def as_one_pass(self) -> AbstractContextManager[None]:
        """The gradients that are added in this block count as those of one backward pass."""
        return self._reducer.as_one_pass() if self._reducer else nullcontext()

    def settle(self) -> None:
        """On every rank: wait for those that have more backward passes to run."""
        if self._reducer:
            self._reducer.settle()

    def sum_squares(self, entries: Iterable[Entry]) -> float:
        """Of the gradients as clipped so far. Not finite if any element is not."""
        self.settle()
        present = [entry for entry in entries if self.exists(entry) and Array.GRAD in entry.homes]
        for entry in present:
            self._measure(entry)
        with self._pipeline.stalls.on("gradients"):
            terms = [self._pipeline.grad_sum_squares(e) * self.factor(e) ** 2 for e in present]
        self.flush()
        with self._pipeline.stalls.on("reduction") if self._reducer else nullcontext():
            return math.fsum(term for each in self._ranks.gather(terms) for term in each)

    def scale(self, entries: Iterable[Entry], factor: float) -> None:
        for entry in entries:
            if self.exists(entry):
                self._of[entry].factor *= factor

    def flush(self) -> None:
        """Wait for the outbox, and give its memory back."""
        self._drain(math.inf)

    @contextmanager
    def edit(self, entry: Entry) -> Iterator[None]:
        self.apply_factor(entry)
        self._of[entry].measured = False
        with self._pipeline.edit(entry, Array.GRAD):
            yield

    def _add_in_place(self, entry: Entry, state: _Gradient, grad: torch.Tensor) -> None:
        home = self._pipeline.claim(entry, Array.GRAD)
        if state.arrivals:
            home.add_(grad)
        else:
            home.copy_(grad)
        # The core takes every norm, so that its bits do not depend on the tier. That is a trip
        # over the link, worth making only for what is probably the last micro-batch.
        state.measured = False
        if state.arrivals + 1 == state.usual_arrivals:
            self._measure(entry)

    def _measure(self, entry: Entry) -> None:
        if not self._of[entry].measured:
            self._pipeline.measure_grad(entry)
            self._of[entry].measured = True

    def apply_factor(self, entry: Entry) -> None:
        """Clipping is left to the update, unless the gradient is touched before that."""
        state = self._of[entry]
        if state.factor != 1:
            if Array.GRAD in entry.homes:
                self._pipeline.claim(entry, Array.GRAD).mul_(state.factor)
            state.factor, state.measured = 1.0, False

    def _drain(self, wanted: float) -> None:
        while self._outbox:
            index, nbytes = self._outbox[0]
            if self._outbox_room >= wanted and self._pipeline.is_busy(index):
                return
            with self._pipeline.stalls.on("gradients"):
                self._pipeline.wait([index])
            self._outbox.popleft()
            self._outbox_room += nbytes
