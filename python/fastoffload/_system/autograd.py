"""What the engine needs to know of autograd, which torch offers only through private calls."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.utils._python_dispatch import _disable_current_modes

_Given = TypeVar("_Given")
_Result = TypeVar("_Result")

backward_id = torch._C._current_graph_task_id  # -1 outside a backward pass.


def in_backward() -> bool:
    """True for the recomputation of a checkpoint too, on whichever thread autograd runs it."""
    return backward_id() != -1


def is_given_to_recomputation(tensor: torch.Tensor) -> bool:
    """Whether a checkpoint is being recomputed, and did not make this tensor itself."""
    if not (in_backward() and tensor.requires_grad):
        return False
    return tensor.grad_fn is None or torch._C._will_engine_execute_node(tensor.grad_fn)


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


def call_unseen(function: Callable[[_Given], _Result], given: _Given) -> _Result:
    """Hidden from torch.func and from dispatch modes. A selective checkpoint's mode expects forward
    and its recomputation to run the same operations, though only one may have to fetch."""
    if not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()):
        return function(given)
    with _disable_current_modes(), temporarily_clear_interpreter_stack():
        return function(given)


def run_as_soon_as_ready(node: torch.autograd.graph.Node) -> None:
    """As autograd runs the nodes that fill `.grad`. Otherwise the oldest node goes last."""
    node._set_sequence_nr(2**64 - 1)  # type: ignore[attr-defined]


def innermost_hooks() -> object:
    """The pack hook in force, if any. Before torch 2.8, which cannot tell them apart, True."""
    if top := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return (top(True) or [None])[0]
    return hooks_are_set() or None


def hooks_are_set() -> bool:
    if top := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return top(True) is not None
    try:  # Before torch 2.8 the only way to ask is this slow one.
        with disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True
