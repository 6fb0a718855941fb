"""Where autograd leaves a parameter's gradient, since it never reaches the parameter itself."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from fastoffload._compute import microbatch_threads
from fastoffload._sizes import MIB
from fastoffload._store.record import Record

_BUNDLE_NBYTES = 64 * MIB  # Of gradients that may wait on the device for a neighbour's.


def bundles(records: Iterable[Record]) -> dict[Record, list[Record]]:
    """For each entry, the neighbours in its block whose gradients may arrive with its own."""
    found: dict[Record, list[Record]] = {}
    bundle: list[Record] = []
    nbytes = largest = 0
    for record in records:
        size = record.nbytes
        nbytes, largest = nbytes + size, max(largest, size)
        if not bundle or bundle[0].block != record.block or nbytes - largest > _BUNDLE_NBYTES:
            bundle, nbytes, largest = [], size, size
        bundle.append(record)
        found[record] = bundle
    return found


class Receiver(Protocol):
    def take_from_sink(self, index: int, grad: Tensor, is_last: bool) -> None:
        """Unless it `is_last`, a neighbour's gradient will probably follow at once."""

    def take_from_parameter(self, index: int, grad: Tensor) -> None: ...


class _Due(threading.local):
    count = 0  # Of the gradients that the last graft passed on, those that no sink has had yet.


_due = _Due()


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: tuple[Tensor, ...], *sinks: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return weights  # Wrapped, or autograd would return views that forbid in-place edits.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # Autograd fills the sinks next, but for those that another use of the weight has to reach.
        _due.count = len([None for grad in grads if grad is not None])
        return None, *grads


def _filled(receiver: "weakref.ref[Receiver]", index: int, sink: Tensor) -> None:
    grad, sink.grad = sink.grad, None
    if grad is not None and (alive := receiver()):
        _due.count -= 1
        alive.take_from_sink(index, grad, _due.count <= 0)


class _Bypass:
    """A hook on the parameter, which autograd does reach if it was used outside a forward pass."""

    def __init__(self, receiver: "weakref.ref[Receiver]", index: int) -> None:
        self._receiver, self._index = receiver, index

    def __call__(self, param: Tensor) -> None:
        with DisableTorchFunctionSubclass():
            grad = Tensor.grad.__get__(param)  # type: ignore[union-attr]
            Tensor.grad.__set__(param, None)  # type: ignore[union-attr]
        if grad is not None and (alive := self._receiver()):
            alive.take_from_parameter(self._index, grad)


class Sinks:
    """`receiver` is held weakly, since the collector cannot see through autograd's graph."""

    def __init__(self, device: torch.device, receiver: Receiver) -> None:
        self._device = device
        self._receiver = weakref.ref(receiver)
        self._sinks: defaultdict[int, dict[Record, Tensor]] = defaultdict(dict)  # By micro-batch.

    def of(self, record: Record) -> Tensor:
        """A leaf of the parameter's shape, in one element of memory.

        Autograd sums all uses of a weight into it, in the order it would for the parameter itself.
        Each micro-batch of a group has its own, since autograd holds a lock while one gives way.
        """
        return self._of_each([record])[0]

    def _of_each(self, records: Sequence[Record]) -> list[Tensor]:
        sinks = self._sinks[turn.index if (turn := microbatch_threads.current()) else 0]
        for record in records:
            if record not in sinks:
                with torch.inference_mode(False):
                    element = torch.zeros((), dtype=record.dtype, device=self._device)
                    sink = element.expand(record.shape).detach().requires_grad_()
                hook = partial(_filled, self._receiver, record.index)
                with microbatch_threads.aside():
                    sink.register_post_accumulate_grad_hook(hook)
                sinks[record] = sink
        return [sinks[record] for record in records]

    def graft(
        self, records: Sequence[Record], weights: Mapping[Record, Tensor]
    ) -> Sequence[Tensor]:
        """An alias of each weight, whose gradient goes to its sink once all are complete."""
        aliases = tuple([weights[record].detach() for record in records])
        return _Graft.apply(aliases, *self._of_each(records))  # type: ignore[no-untyped-call,no-any-return]

    def catch_bypass(self, record: Record) -> Callable[[], None]:
        """Returns what undoes it."""
        hook = _Bypass(self._receiver, record.index)
        return record.param.register_post_accumulate_grad_hook(hook).remove  # type: ignore[no-any-return]

    def drop_stray(self, record: Record) -> None:
        """A gradient that autograd delivered, where an interrupt came before the hook took it."""
        for sinks in self._sinks.values():
            if record in sinks:
                sinks[record].grad = None
        with DisableTorchFunctionSubclass():
            Tensor.grad.__set__(record.param, None)  # type: ignore[union-attr]

    def clear(self) -> None:
        self._sinks.clear()


def run_hooks_before(record: Record, grad: Tensor) -> Tensor:
    with DisableTorchFunctionSubclass():
        hooks = record.param._backward_hooks
    for hook in list(hooks.values()) if hooks else ():
        replaced = hook(grad)
        grad = grad if replaced is None else replaced
    return grad


def run_hooks_after(record: Record) -> None:
    with DisableTorchFunctionSubclass():
        hooks = list((record.param._post_accumulate_grad_hooks or {}).values())
    for hook in hooks:
        if type(hook) is not _Bypass:  # From here it would race with autograd's CPU thread.
            hook(record.param)
