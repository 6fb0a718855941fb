"""Telling forward and backward from everything else.

Inside them a module hands out device copies of its weights, and outside the real parameters.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.autograd.graph import saved_tensors_hooks

from fastoffload._compute import saved_tensors
from fastoffload._system.autograd import backward_id, hooks_are_set


class _ThreadState(threading.local):
    in_forward = False
    autocast: torch.dtype | None = None


thread = _ThreadState()


def computing() -> bool:
    return thread.in_forward or backward_id() != -1


@contextmanager
def forward() -> Iterator[None]:
    """Mark a forward pass, or the recomputation of one."""
    outer = thread.in_forward
    try:
        thread.in_forward = True
        # Only the innermost hooks apply, and ours inside a non-reentrant checkpoint would silently
        # turn its recomputation off. It saves nothing anyway.
        if outer or hooks_are_set():
            yield
        else:
            with saved_tensors_hooks(saved_tensors.pack, saved_tensors.unpack):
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
