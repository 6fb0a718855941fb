"""The weights' place in autograd, since a gradient never reaches the parameter itself.

Each weight has a sink: a tensor of its shape in one element of memory, where autograd sums all of
its uses in the order that it would for the parameter. A call into autograd costs more than a kernel
launch, so the sinks of a bundle of neighbours are the outputs of one node, which gets all of their
gradients at once.

A pass computes with tensors that have a weight's memory and its sink's place in the graph. Autograd
makes just such a tensor when it unpacks a saved one, so a second node saves the sinks, with a hook
that gives back the weights. A pass then adds no node of ours to the graph.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.autograd.graph import saved_tensors_hooks

from fastoffload._compute import microbatch_threads
from fastoffload._compute.blocks import Blocks
from fastoffload._compute.saved_tensors import released_error
from fastoffload._grads.gradients import GradientSink
from fastoffload._sizes import MIB
from fastoffload._store.record import Record
from fastoffload._system.autograd import run_as_soon_as_ready
from fastoffload.errors import UnsupportedError

_BUNDLE_NBYTES = 128 * MIB  # Of gradients that may wait on the device for a neighbour's.

Bundle = tuple[Record, ...]


def find_bundles(records: Iterable[Record]) -> list[Bundle]:
    found: list[list[Record]] = []
    nbytes = largest = 0
    for record in records:
        size = record.nbytes
        nbytes, largest = nbytes + size, max(largest, size)
        is_neighbour = found and found[-1][0].spec.block == record.spec.block
        if not is_neighbour or nbytes - largest > _BUNDLE_NBYTES:
            found.append([])
            nbytes = largest = size
        found[-1].append(record)
    return list(map(tuple, found))


class _Sinks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, bundle: Bundle, owner: "Bundles") -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        # Weakly, since the collector cannot see through autograd's graph.
        ctx.first, ctx.owner, ctx.is_released = bundle[0].index, weakref.ref(owner), False
        return tuple([anchor.new_zeros((), dtype=r.dtype).expand(r.shape).data for r in bundle])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None, None]:
        if ctx.is_released:
            raise released_error()
        if owner := ctx.owner():
            owner.receive(ctx.first, grads)
        return None, None, None


_AS_MADE = {type(None), _Sinks._backward_cls}


def have_history(weights: Iterable[Tensor]) -> bool:
    """Whether autograd has recorded an edit in place of any, which a later pass must not see."""
    return not _AS_MADE.issuperset([type(weight.grad_fn) for weight in weights])


class _Save(torch.autograd.Function):
    """It never runs backward, which would free what it has saved."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *sinks: Tensor) -> Tensor:
        ctx.save_for_backward(*sinks)
        return anchor.new_zeros(())


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: tuple[Tensor], sink: Tensor) -> Tensor:
        ctx.device = sink.device
        return weight[0]  # Wrapped, or autograd would return a view that forbids in-place edits.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad.to(ctx.device)


class _Joint(NamedTuple):
    """A bundle's place in autograd."""

    sinks: tuple[Tensor, ...]
    saver: Any  # The result of `_Save`.


def _hooked(record: Record, given: Tensor, hooks: Iterable[Callable[[Tensor], Any]]) -> Tensor:
    """They see it in the dtype that the parameter shows."""
    grad = given.to(record.user_dtype)
    for hook in list(hooks):
        grad = replaced if (replaced := hook(grad)) is not None else grad
    if grad.shape != given.shape:
        raise RuntimeError(f"A hook has changed the gradient of {record.name} to {grad.shape}.")
    return grad.detach().to(given)


class Bundles:
    def __init__(self, blocks: Blocks, device: torch.device, sink: GradientSink) -> None:
        self.sink = sink
        self._blocks = blocks
        self._device = device
        self._records = [record for block in blocks.all for record in block.records]
        self.of = {record: each for each in find_bundles(self._records) for record in each}
        # Each micro-batch of a group has its own, since one yields in the middle of a node.
        self._joints: dict[tuple[int, Record], _Joint] = {}
        self._wanted: set[Record] | None = None

    def _joint(self, bundle: Bundle) -> _Joint:
        key = microbatch_threads.current_index(), bundle[0]
        if key not in self._joints:
            indices = iter([record.index for record in bundle])
            weights = self._blocks.all[bundle[0].spec.block].weights
            with torch.inference_mode(False), torch.enable_grad():
                anchor = torch.zeros((), device=self._device, requires_grad=True)
                sinks = _Sinks.apply(anchor, bundle, self)  # type: ignore[no-untyped-call]
                with saved_tensors_hooks(lambda _: next(indices), weights.__getitem__):
                    saver = _Save.apply(anchor, *sinks)  # type: ignore[no-untyped-call]
            run_as_soon_as_ready(next(sink.grad_fn for sink in sinks if sink.grad_fn))
            self._joints[key] = _Joint(sinks, saver)
        return self._joints[key]

    def sink_of(self, record: Record) -> Tensor:
        bundle = self.of[record]
        return self._joint(bundle).sinks[bundle.index(record)]

    def tracked(self, bundle: Bundle) -> Sequence[Tensor]:
        """Once its block is on the device: its weights, whose gradients flow to their sinks."""
        weights: Sequence[Tensor] = self._joint(bundle).saver.grad_fn.saved_tensors
        return weights

    def graft(self, record: Record, weight: Tensor) -> Tensor:
        """The same for a weight that is used where it is stored, outside a pass."""
        return _Graft.apply((weight,), self.sink_of(record))  # type: ignore[no-untyped-call,no-any-return]

    @contextmanager
    def only(self, records: Iterable[Record]) -> Iterator[None]:
        """For `backward(inputs=...)`, which would fill their neighbours' gradients too."""
        try:
            self._wanted = set(records)
            yield
        finally:
            self._wanted = None

    def receive(self, first: int, grads: Sequence[Tensor | None]) -> None:
        records, found = self.of[self._records[first]], {}
        self._blocks.reach(self._blocks.all[records[0].spec.block])
        with DisableTorchFunctionSubclass():
            hooks = [record.param._backward_hooks for record in records]
        for record, given, own_hooks in zip(records, grads, hooks, strict=True):
            if given is None or (self._wanted is not None and record not in self._wanted):
                continue
            if given.requires_grad:
                raise UnsupportedError(
                    f"backward(create_graph=True) cannot keep a graph in {record.name}.grad. "
                    "Use torch.autograd.grad(loss, parameters, create_graph=True)."
                )
            grad = _hooked(record, given, own_hooks.values()) if own_hooks else given
            found[record] = (grad if grad.layout is torch.strided else grad.to_dense()).contiguous()
        if found:
            self.sink.put(found)

    def close(self) -> None:
        for sink in (sink for joint in self._joints.values() for sink in joint.sinks):
            if node := sink.grad_fn:
                node.is_released = True  # type: ignore[attr-defined]
        self._joints.clear()
        self._records, self.of = [], {}
        del self.sink, self._blocks
