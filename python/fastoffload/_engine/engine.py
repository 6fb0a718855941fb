"""One prepared model: its weights and gradients in motion, and their place in autograd."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch._C import DisableTorchFunctionSubclass

from fastoffload._engine.entry import Entry
from fastoffload._engine.gradients import Gradients
from fastoffload._engine.pipeline import AdamStep, Pipeline
from fastoffload._engine.stand_in import stand_in
from fastoffload._engine.weights import Weights
from fastoffload._planning.layout import Array, Plan


def _sink_filled(engine: "weakref.ref[Engine]", index: int, sink: torch.Tensor) -> None:
    grad, sink.grad = sink.grad, None
    if grad is not None and (alive := engine()):
        alive._take_from_sink(alive.entries[index], grad)


class Engine:
    def __init__(self, entries: Sequence[Entry], plan: Plan, pipeline: Pipeline) -> None:
        self.entries = entries
        self.plan = plan
        self.pipeline = pipeline
        self.device = pipeline.device
        self.weights = Weights(entries, pipeline, plan.slot_nbytes)
        self.gradients = Gradients(entries, pipeline, plan.outbox_nbytes)
        self.on_release: list[Callable[[], object]] = []
        self._sinks: dict[Entry, torch.Tensor] = {}
        self._reading_ahead = False

    @property
    def is_training(self) -> bool:
        return any(entry.has_state for entry in self.entries)

    def sink(self, entry: Entry) -> torch.Tensor:
        """The leaf that takes the parameter's gradient: its shape, in one element of memory.

        Autograd sums all uses of a weight into it, in the order it would for the parameter itself.
        """
        if entry not in self._sinks:
            with torch.inference_mode(False):
                element = torch.zeros((), dtype=entry.dtype, device=self.device)
                sink = element.expand(entry.shape).detach().requires_grad_()
            sink.register_post_accumulate_grad_hook(
                partial(_sink_filled, weakref.ref(self), entry.index)
            )
            self._sinks[entry] = sink
        return self._sinks[entry]

    def for_compute(self, entry: Entry) -> torch.Tensor:
        """What stands for the parameter in forward and backward."""
        weight = self.weights.on_device(entry)
        with DisableTorchFunctionSubclass():
            tracked = torch.is_grad_enabled() and entry.param.requires_grad
        sink = self.sink(entry) if tracked else None
        return stand_in(entry.param, weight, sink, partial(self.weights.assume_edited, entry))

    def take_gradient(self, entry: Entry, grad: torch.Tensor) -> None:
        if not self._reading_ahead:
            self._reading_ahead = True
            self.pipeline.read_ahead(self.weights.forward_order())
        self.gradients.add(entry, grad)

    def _take_from_sink(self, entry: Entry, grad: torch.Tensor) -> None:
        """The parameter's own hooks are run here, since autograd never reaches it."""
        with DisableTorchFunctionSubclass():
            before = list((entry.param._backward_hooks or {}).values())
            after = list((entry.param._post_accumulate_grad_hooks or {}).values())
        for hook in before:
            replaced = hook(grad)
            grad = grad if replaced is None else replaced
        self.take_gradient(entry, grad)
        for hook in after:
            hook(entry.param)

    def update(self, steps: Mapping[Entry, AdamStep]) -> None:
        """Start the update and return. Whatever needs a weight waits for that weight."""
        self.gradients.flush()
        self.weights.forget_all()
        order = [entry for entry in self.weights.forward_order() if entry in steps]
        self.pipeline.update(order, [steps[entry] for entry in order])
        self._reading_ahead = False
        with DisableTorchFunctionSubclass():  # So that autograd notices a graph from before it.
            torch.autograd.graph.increment_version([t for e in order for t in (e.param, e.weight)])
        self.weights.follow_update()

    def read(self, entry: Entry, array: Array) -> torch.Tensor:
        """The home's tensor, up to date."""
        if array is Array.WEIGHT:
            self.weights.flush(entry)
        elif array is Array.GRAD:
            self.gradients.apply_factor(entry)
        return self.pipeline.claim(entry, array)

    @contextmanager
    def edit(self, entry: Entry, array: Array) -> Iterator[None]:
        """Write to the home's tensor within this block."""
        if array is Array.WEIGHT:
            self.weights.forget(entry)
        with (
            self.gradients.edit(entry) if array is Array.GRAD else self.pipeline.edit(entry, array)
        ):
            yield

    def release(self) -> None:
        """Leave the model with plain parameters, wherever their homes are, and free all else."""
        self.weights.forget_all()
        self.pipeline.wait()
        for undo in self.on_release:
            undo()
        for entry in self.entries:
            entry.homes.clear()
        self.entries = ()
        del self.pipeline, self.weights, self.gradients
        self.on_release.clear()
        self._sinks.clear()
