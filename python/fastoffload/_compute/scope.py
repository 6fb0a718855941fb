"""Telling forward and backward from everything else.

Inside them a module hands out device copies of its weights; outside, the real parameters. Autograd
must not keep those copies alive, so it saves a note of where each came from and fetches it again.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

from fastoffload._compute.activations import ActivationOffload, Offloaded
from fastoffload._compute.device_weight import DeviceWeight

_ORIGIN = "_fastoffload_origin"


class _ThreadState(threading.local):
    in_forward = False
    autocast: torch.dtype | None = None
    spill: ActivationOffload | None = None  # Of the model whose forward pass is running.


thread = _ThreadState()


backward_id = torch._C._current_graph_task_id  # -1 outside a backward pass.


def in_backward() -> bool:
    """True for the recomputation of a checkpoint too, on whichever thread autograd runs it."""
    return backward_id() != -1


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Of the outermost one: a reentrant checkpoint runs a backward pass of its own."""

    def ended() -> None:
        if (node := torch._C._current_autograd_node()) is None:
            callback()
            return

        def node_ended(*_: object) -> None:
            hook.remove()
            at_end_of_backward(callback)

        hook = node.register_hook(node_ended)

    torch.autograd.Variable._execution_engine.queue_callback(ended)


def computing() -> bool:
    return thread.in_forward or backward_id() != -1


class SlotSource(Protocol):
    generation: int  # Counts the changes to the weights.

    def refetch(self, block: int, offset: int) -> torch.Tensor: ...


def mark_slot(slot: torch.Tensor, source: SlotSource, block: int) -> None:
    # Weakly: the collector cannot see a cycle that runs through a storage.
    setattr(slot.untyped_storage(), _ORIGIN, (weakref.ref(source), block))


class _SavedWeight(NamedTuple):
    source: SlotSource
    block: int
    generation: int
    dtype: torch.dtype
    geometry: tuple[torch.Size, tuple[int, ...], int]


class _SavedTensor(NamedTuple):
    tensor: torch.Tensor
    version: int


def _pack(tensor: torch.Tensor) -> _SavedWeight | _SavedTensor | Offloaded:
    if type(tensor) in (torch.Tensor, DeviceWeight) and tensor.layout is torch.strided:
        reference, block = getattr(tensor.untyped_storage(), _ORIGIN, (None, 0))
        if source := reference and reference():
            geometry = tensor.shape, tensor.stride(), int(tensor.storage_offset())
            return _SavedWeight(source, block, source.generation, tensor.dtype, geometry)
        if thread.spill and thread.spill.wanted and (spilled := thread.spill.take(tensor)):
            return spilled
    # Detached, or an output would keep its own graph alive.
    return _SavedTensor(tensor.detach(), tensor._version)


def _unpack(saved: _SavedWeight | _SavedTensor | Offloaded) -> torch.Tensor:
    if isinstance(saved, _SavedTensor):
        if saved.tensor._version == saved.version:
            return saved.tensor
    elif isinstance(saved, Offloaded):
        if (tensor := saved.restore()) is not None:
            return tensor
    elif saved.source.generation == saved.generation:
        slot = saved.source.refetch(saved.block, saved.geometry[2] * saved.dtype.itemsize)
        return slot.view(saved.dtype).as_strided(*saved.geometry)
    # Autograd leaves this check to the hooks.
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        "operation or an optimizer step. Call backward() before changing it."
    )


def hooks_are_set() -> bool:
    if top := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return top(True) is not None
    try:  # Before torch 2.8 the only way to ask is this slow one.
        with disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


@contextmanager
def forward() -> Iterator[None]:
    """Mark a forward pass."""
    outer = thread.in_forward
    # Only the innermost hooks apply, and ours inside a non-reentrant checkpoint would silently
    # turn its recomputation off. It saves nothing anyway.
    with nullcontext() if outer or hooks_are_set() else saved_tensors_hooks(_pack, _unpack):
        thread.in_forward = True
        try:
            yield
        finally:
            thread.in_forward = outer


@contextmanager
def autocasting_calls(dtype: torch.dtype | None) -> Iterator[None]:
    """Any part of a model that is called in this block runs under autocast, and nothing else."""
    outer, thread.autocast = thread.autocast, dtype
    try:
        yield
    finally:
        thread.autocast = outer
