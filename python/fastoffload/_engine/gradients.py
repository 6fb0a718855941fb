"""Gradients: from autograd to their homes, and their norm."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from fastoffload._engine.entry import Entry
from fastoffload._engine.outbox import Outbox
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
        self._gathered: dict[Entry, torch.Tensor] = {}  # Of one block. They have not arrived yet.
        self._outbox = Outbox(pipeline, outbox_nbytes)
        self._lock = threading.RLock()  # Autograd has a thread for the GPU and one for the CPU.

    def close(self) -> None:
        """The reducer refers back to this, and would keep the pipeline until a collection."""
        self._reducer = None
        self._gathered.clear()

    def exists(self, entry: Entry) -> bool:
        with self._lock:  # One that another thread is sending is in none of these places.
            if self._of[entry].arrivals or entry in self._gathered:
                return True
            return bool(self._reducer and self._reducer.holds(entry))

    def factor(self, entry: Entry) -> float:
        return self._of[entry].factor

    def drop_unreduced(self, entry: Entry) -> None:
        if self._reducer:
            self._reducer.drop(entry)

    def clear(self, entry: Entry) -> None:
        with self._lock:
            self.drop_unreduced(entry)
            self._gathered.pop(entry, None)
            if self.exists(entry):
                self._of[entry] = _Gradient(usual_arrivals=self._of[entry].arrivals)

    def add(
        self, entry: Entry, grad: torch.Tensor, *, assigned: bool = False, gather: bool = False
    ) -> None:
        """Autograd's are averaged over the ranks. Of `assigned` ones, only the owner's counts.

        With `gather` it waits for its neighbours, until `send_gathered` or until it is looked at.
        """
        if not entry.has_grad:
            raise UnsupportedError(
                f"{entry.name} has a gradient, but was not being trained when the model was "
                "prepared. Set requires_grad first, then prepare the model with its optimizer."
            )
        device = self._pipeline.device
        if grad.layout is not torch.strided or grad.device != device:
            grad = grad.detach().to_dense().to(device)
        grad = grad.detach().contiguous()
        with self._lock:
            if self._reducer and not assigned:
                self._reducer.add(entry, grad)
                return
            first = next(iter(self._gathered), entry)
            if entry in self._gathered or (gather and first.block != entry.block):
                self.send_gathered()
            if gather:
                self._gathered[entry] = grad
            else:
                self._arrive({entry: grad})

    def send_gathered(self) -> None:
        """A call to the core costs as much as several kernel launches, whatever it carries."""
        with self._lock:
            if gathered := self._gathered:
                self._gathered = {}
                self._arrive(gathered)

    def _arrive(self, grads: Mapping[Entry, torch.Tensor | None]) -> None:
        """Sums are rounded to the gradient's dtype wherever they are made, as `.grad += ` does."""
        staying: dict[Entry, torch.Tensor] = {}
        leaving: defaultdict[bool, dict[Entry, torch.Tensor]] = defaultdict(dict)
        for entry, grad in grads.items():
            state, home = self._of[entry], entry.homes.get(Array.GRAD)
            self._apply_factor(entry)
            if grad is None or home is None:
                state.arrivals += 1
            elif home.tier is Tier.DEVICE:
                staying[entry] = grad
            else:
                leaving[state.arrivals > 0][entry] = grad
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

    def sum_squares(self, entries: Iterable[Entry]) -> float:
        """Of the gradients as clipped so far. Not finite if any element is not."""
        self.settle()
        present = [entry for entry in entries if self.exists(entry) and Array.GRAD in entry.homes]
        self._measure(present)
        with self._pipeline.stalls.on("gradients"):
            terms = [self._pipeline.grad_sum_squares(e) * self.factor(e) ** 2 for e in present]
        self.flush()
        with self._pipeline.stalls.on("reduction") if self._reducer else nullcontext():
            return math.fsum(term for each in self._ranks.gather(terms) for term in each)

    def scale(self, entries: Iterable[Entry], factor: float) -> None:
        self.send_gathered()
        for entry in entries:
            if self.exists(entry):
                self._of[entry].factor *= factor

    def flush(self) -> None:
        """Wait for the outbox, and give its memory back."""
        self.send_gathered()
        self._outbox.flush()

    @contextmanager
    def edit(self, entry: Entry) -> Iterator[None]:
        self.apply_factor(entry)
        self._of[entry].measured = False
        with self._pipeline.edit(entry, Array.GRAD):
            yield

    def _add_in_place(self, grads: Mapping[Entry, torch.Tensor]) -> None:
        self._pipeline.wait([entry.index for entry in grads])
        for entry, grad in grads.items():
            state, home = self._of[entry], entry.homes[Array.GRAD].tensor
            state.measured = False
            if state.arrivals:
                home.add_(grad)
            else:
                home.copy_(grad)
            state.arrivals += 1
        # The core takes every norm, so that its bits do not depend on the tier. That is a trip
        # over the link, worth making only for what is probably the last micro-batch.
        self._measure(e for e in grads if self._of[e].arrivals == self._of[e].usual_arrivals)

    def _measure(self, entries: Iterable[Entry]) -> None:
        if due := [entry for entry in dict.fromkeys(entries) if not self._of[entry].measured]:
            self._pipeline.measure_grads(due)
            for entry in due:
                self._of[entry].measured = True

    def apply_factor(self, entry: Entry) -> None:
        """Clipping is left to the update, unless the gradient is touched before that."""
        self.send_gathered()
        self._apply_factor(entry)

    def _apply_factor(self, entry: Entry) -> None:
        state = self._of[entry]
        if state.factor != 1:
            if Array.GRAD in entry.homes:
                self._pipeline.claim(entry, Array.GRAD).mul_(state.factor)
            state.factor, state.measured = 1.0, False
