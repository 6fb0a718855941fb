"""Where autograd leaves a parameter's gradient, since it never reaches the parameter itself."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from fastoffload._engine import turns
from fastoffload._engine.entry import Entry
from fastoffload._sizes import MIB

Take = Callable[[int, Tensor], None]
# The engine's own hooks on a parameter. From a sink, they would race with autograd's CPU thread.
ONLY_FOR_AUTOGRAD: list[Callable[..., None]] = []
_BUNDLE_NBYTES = 64 * MIB  # Of gradients that may wait on the device for a neighbour's.


def bundles(entries: Iterable[Entry]) -> dict[Entry, list[Entry]]:
    """For each entry, the neighbours in its block whose gradients may arrive with its own."""
    found: dict[Entry, list[Entry]] = {}
    bundle: list[Entry] = []
    nbytes = largest = 0
    for entry in entries:
        size = entry.weight.nbytes
        nbytes, largest = nbytes + size, max(largest, size)
        if not bundle or bundle[0].block != entry.block or nbytes - largest > _BUNDLE_NBYTES:
            bundle, nbytes, largest = [], size, size
        bundle.append(entry)
        found[entry] = bundle
    return found


def _filled(take: "weakref.WeakMethod[Take]", index: int, sink: Tensor) -> None:
    grad, sink.grad = sink.grad, None
    if grad is not None and (alive := take()):
        alive(index, grad)


class Sinks:
    """`take` is a method, held weakly, that gets an entry's index and each of its gradients."""

    def __init__(self, device: torch.device, take: Take) -> None:
        self._device = device
        self._take = weakref.WeakMethod(take)
        self._sinks: defaultdict[Entry, dict[int, Tensor]] = defaultdict(dict)

    def of(self, entry: Entry) -> Tensor:
        """A leaf of the parameter's shape, in one element of memory.

        Autograd sums all uses of a weight into it, in the order it would for the parameter itself.
        Each micro-batch of a group has its own, since autograd holds a lock while one gives way.
        """
        sinks, index = self._sinks[entry], (turn.index if (turn := turns.current()) else 0)
        if index not in sinks:
            with torch.inference_mode(False):
                element = torch.zeros((), dtype=entry.dtype, device=self._device)
                sink = element.expand(entry.shape).detach().requires_grad_()
            sink.register_post_accumulate_grad_hook(partial(_filled, self._take, entry.index))
            sinks[index] = sink
        return sinks[index]

    def drop_stray(self, entry: Entry) -> None:
        """A gradient that autograd delivered, where an interrupt came before the hook took it."""
        for sink in self._sinks[entry].values():
            sink.grad = None
        with DisableTorchFunctionSubclass():
            Tensor.grad.__set__(entry.param, None)  # type: ignore[union-attr]

    def clear(self) -> None:
        self._sinks.clear()


def run_hooks_before(entry: Entry, grad: Tensor) -> Tensor:
    with DisableTorchFunctionSubclass():
        hooks = entry.param._backward_hooks
    for hook in list(hooks.values()) if hooks else ():
        replaced = hook(grad)
        grad = grad if replaced is None else replaced
    return grad


def run_hooks_after(entry: Entry) -> None:
    with DisableTorchFunctionSubclass():
        hooks = list((entry.param._post_accumulate_grad_hooks or {}).values())
    for hook in hooks:
        if hook not in ONLY_FOR_AUTOGRAD:
            hook(entry.param)
