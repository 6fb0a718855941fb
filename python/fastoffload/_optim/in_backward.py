"""Updating each tensor as backward finishes its gradient, which then needs no home.

That is Adam only if nothing depends on the whole gradient, and if no pass reads the weight again
before the step. The first is refused at the start, and the second when it happens.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch._C import DisableTorchFunctionSubclass

from fastoffload._compute import scope
from fastoffload._planning.layout import Array, Tier
from fastoffload._store.allocate import ANY_NODE
from fastoffload._store.pipeline import AdamStep
from fastoffload._store.record import Place, Record
from fastoffload._system.signals import uninterrupted
from fastoffload.errors import EngineError, UnsupportedError

if TYPE_CHECKING:
    from fastoffload._engine.engine import Engine

# An entry's step, and the counter that then gains 1. None if the optimizer has dropped the entry.
Planner = Callable[[Record], tuple[AdamStep, torch.Tensor] | None]


def refusal(cause: str, remedy: str = "Set update_in_backward=False") -> UnsupportedError:
    return UnsupportedError(f"update_in_backward=True cannot be used here: {cause}. {remedy}.")


class UpdateInBackward:
    def __init__(self, engine: Engine, planner: Planner) -> None:
        self.norms: dict[Record, torch.Tensor] = {}  # Of the gradients applied since the last step.
        self._engine = engine
        self._planner = weakref.WeakMethod(planner)
        self._borrowed: deque[Record] = deque()  # The core still reads their gradients.
        self._borrowed_nbytes = 0
        self.is_open = False  # A backward pass has updated some tensors, and has not ended.
        self._lock = threading.Lock()  # Autograd has a thread for the GPU and one for the CPU.

    def check_unused(self, record: Record) -> None:
        if record in self.norms:
            self.check_finished()
            raise refusal(
                f"{record.name} is used again after its update and before optimizer.step(), as in "
                "gradient accumulation or under a reentrant checkpoint that shares it"
            )

    def check_gradient_unapplied(self, record: Record) -> None:
        if record in self.norms and not self._broke_off():  # A handler may call zero_grad().
            raise refusal(
                f"the gradient of {record.name} is read or set after its update, as in clipping or "
                "zero_grad()",
                "If an interrupt came after backward(), finish that step with optimizer.step(). "
                "Otherwise set update_in_backward=False",
            )

    def _broke_off(self) -> bool:
        return self.is_open and not scope.in_backward()

    def check_finished(self) -> None:
        if self._broke_off():
            raise EngineError(
                "A backward pass broke off under update_in_backward=True, so the model is half "
                "updated and can be neither trained nor saved. Load it again, and resume from the "
                "last checkpoint."
            )

    def take(self, record: Record, grad: torch.Tensor) -> None:
        if not scope.in_backward():
            raise refusal(f"the gradient of {record.name} does not come from backward()")
        with self._lock:
            self._apply(record, grad)

    def _apply(self, record: Record, grad: torch.Tensor) -> None:
        self.check_unused(record)
        planner = self._planner()
        if not (planned := planner and planner(record)):
            return
        engine, (adam, counter) = self._engine, planned
        grad = grad.detach().to_dense().to(engine.device).contiguous()
        self._give_back(engine.plan.grad_queue_nbytes - grad.nbytes)
        engine.weights.flush(record)
        engine.edits.settle(record)
        engine.pipeline.wait([record.index])
        if not self.is_open:
            self.is_open = True
            scope.at_end_of_backward(self._end_backward)
        self.norms[record] = torch.linalg.vector_norm(grad, dtype=torch.float32)
        with uninterrupted(), engine.pipeline.indivisible("an optimizer step"):
            record.places[Array.GRAD] = Place(grad, Tier.DEVICE, ANY_NODE, grad.data_ptr())
            self._borrowed.append(record)
            self._borrowed_nbytes += grad.nbytes
            engine.pipeline.rehome([record])
            engine.pipeline.update({record: adam})
            counter.add_(1)
            with DisableTorchFunctionSubclass():
                torch.autograd.graph.increment_version([record.param, record.weight])

    def _give_back(self, allowed: int) -> None:
        pipeline = self._engine.pipeline
        while self._borrowed and self._borrowed_nbytes > allowed:
            with pipeline.stalls.on("gradients"):
                pipeline.wait([self._borrowed[0].index])
            with uninterrupted():
                record = self._borrowed.popleft()
                self._borrowed_nbytes -= record.places.pop(Array.GRAD).tensor.nbytes
                pipeline.rehome([record])

    def _end_backward(self) -> None:
        self._give_back(-1)
        self.is_open = False

    def norm(self, records: list[Record]) -> float:
        """It is summed by torch, and nothing but the logs depends on it."""
        norms = [self.norms[record] for record in records if record in self.norms]
        return float(torch.stack(norms).double().norm()) if norms else 0.0

    def end_step(self) -> None:
        self.check_finished()
        self.norms.clear()
