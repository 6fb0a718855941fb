"""Updating each tensor as backward finishes its gradient, which is then never stored.

That is the same step only if nothing depends on the whole gradient, and if no pass reads the weight
again before the step. The first is refused at the start, and the second when it happens.
"""

import threading
from collections import deque
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fastoffload._grads.gradients import GradientSink
from fastoffload._optim.rules import Group
from fastoffload._optim.update import Update
from fastoffload._params.parameters import Parameters
from fastoffload._planning.arrays import Array
from fastoffload._planning.layout import Tier
from fastoffload._store.allocate import ANY_NODE
from fastoffload._store.record import Place, Record
from fastoffload._system.autograd import at_end_of_backward, in_backward
from fastoffload._system.signals import uninterrupted
from fastoffload.errors import UnsupportedError


def refusal(cause: str, remedy: str = "Set update_in_backward=False") -> UnsupportedError:
    return UnsupportedError(f"update_in_backward=True cannot be used here: {cause}. {remedy}.")


class UpdateInBackward:
    """It stands in front of `sink`, which gets the gradients of what is not trained."""

    def __init__(
        self, parameters: Parameters, update: Update, groups: Sequence[Group], sink: GradientSink
    ) -> None:
        self._store = parameters.store
        self._update = update
        self._groups = groups
        self._sink = sink
        self._norms: dict[Record, Tensor] = {}  # Of the gradients applied since the last step.
        self._group_of: dict[int, Group] = {}  # By a parameter's id, when the first was applied.
        self._settings: list[object] = []  # Of the groups, at that time.
        self._borrowed: deque[Record] = deque()  # The core still reads their gradients.
        self._borrowed_nbytes = 0
        self._lock = threading.Lock()  # Autograd has a thread for the GPU and one for the CPU.

    def check_unused(self, record: Record) -> None:
        if record in self._norms:
            self._store.integrity.check_updated()
            raise refusal(
                f"{record.name} is used again after its update and before optimizer.step(), as in "
                "gradient accumulation or under a reentrant checkpoint that shares it"
            )

    def check_gradient_unapplied(self, record: Record) -> None:
        # After a pass that broke off, a handler may call zero_grad().
        if record in self._norms and not self._store.integrity.backward_broke_off():
            raise refusal(
                f"the gradient of {record.name} is read or set after its update, as in clipping or "
                "zero_grad()",
                "If an interrupt came after backward(), finish that step with optimizer.step(). "
                "Otherwise set update_in_backward=False",
            )

    def _current_settings(self) -> list[object]:
        return [(self._update.settings(g), g.get("maximize")) for g in self._groups]

    def put(self, grads: Mapping[Record, Tensor]) -> None:
        with self._lock:
            if not self._norms:
                self._group_of = {id(p): group for group in self._groups for p in group["params"]}
                self._settings = self._current_settings()
            for record in reversed(list(grads)):
                if record.spec.rule:
                    self._apply(record, grads[record])
                else:
                    self._sink.put({record: grads[record]})

    def _apply(self, record: Record, grad: Tensor) -> None:
        if not in_backward():
            raise refusal(f"the gradient of {record.name} does not come from backward()")
        self.check_unused(record)
        if (group := self._group_of.get(id(record.param))) is None:
            return
        store, pipeline = self._store, self._store.pipeline
        steps, (counter,) = self._update.plan(group, {record: 1.0})
        self._give_back(store.plan.grad_queue_nbytes - grad.nbytes)
        store.flush(record)
        pipeline.wait([record])
        if not store.integrity.is_updating_in_backward:
            store.integrity.is_updating_in_backward = True
            at_end_of_backward(self._end_backward)
        self._norms[record] = torch.linalg.vector_norm(grad, dtype=torch.float32)
        with uninterrupted(), pipeline.indivisible("an optimizer step"):
            record.places[Array.GRAD] = Place(grad, Tier.DEVICE, ANY_NODE, grad.data_ptr())
            self._borrowed.append(record)
            self._borrowed_nbytes += grad.nbytes
            pipeline.relocate([record])
            pipeline.update([record], [steps[record]])
            counter.add_(1)
            store.outdate_graphs([record])

    def _give_back(self, allowed: int) -> None:
        pipeline = self._store.pipeline
        while self._borrowed and self._borrowed_nbytes > allowed:
            with pipeline.stalls.on("gradients"):
                pipeline.wait([self._borrowed[0]])
            with uninterrupted():
                record = self._borrowed.popleft()
                self._borrowed_nbytes -= record.places.pop(Array.GRAD).tensor.nbytes
                pipeline.relocate([record])

    def _end_backward(self) -> None:
        self._give_back(-1)
        self._store.integrity.is_updating_in_backward = False

    def norm(self, records: Sequence[Record]) -> float:
        """It is summed by torch, and nothing but the logs depends on it."""
        norms = [self._norms[record] for record in records if record in self._norms]
        return float(torch.stack(norms).double().norm()) if norms else 0.0

    def end_step(self) -> list[Record]:
        """Returns those that were updated."""
        self._store.integrity.check_updated()
        updated, self._norms = list(self._norms), {}
        if updated and self._current_settings() != self._settings:
            raise refusal("a rate or a group changed between backward and step()")
        return updated
