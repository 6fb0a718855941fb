"""What autograd saves for backward.

It must not keep a prefetch buffer alive, so for a weight it saves a note of where that came from,
and fetches it again.
"""

import threading
import weakref
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastoffload._compute.activations import ActivationOffload, Offloaded
from fastoffload.errors import UnsupportedError

RELEASED = -1  # As a generation.
_ORIGIN = "_fastoffload_origin"
_NO_DISPATCH = torch._C._disabled_torch_dispatch_impl


class _ThreadState(threading.local):
    offload: ActivationOffload | None = None  # Of the model whose forward pass is running.


thread = _ThreadState()


class BufferSource(Protocol):
    generation: int  # Counts the updates of the weights.

    def refetch(self, block: int, offset: int) -> Tensor: ...


def released_error() -> UnsupportedError:
    return UnsupportedError(
        "backward() has reached a model that was released, or prepared again, after its forward "
        "pass. Call backward() first, or run the forward pass again."
    )


def mark_buffer(buffer: Tensor, source: BufferSource, block: int) -> None:
    # Weakly: the collector cannot see a cycle that runs through a storage.
    setattr(buffer.untyped_storage(), _ORIGIN, (weakref.ref(source), block))


class _SavedWeight(NamedTuple):
    source: BufferSource
    block: int
    generation: int
    dtype: torch.dtype
    geometry: tuple[torch.Size, tuple[int, ...], int]


class _SavedTensor(NamedTuple):
    tensor: Tensor
    version: int


def pack(tensor: Tensor) -> _SavedWeight | _SavedTensor | Offloaded:
    is_plain = type(tensor) is Tensor or not (
        torch.overrides.has_torch_function_unary(tensor)
        or type(tensor).__torch_dispatch__ is not _NO_DISPATCH
        or isinstance(tensor, torch.nn.Parameter)
    )
    if is_plain and tensor.layout is torch.strided:
        reference, block = getattr(tensor.untyped_storage(), _ORIGIN, (None, 0))
        if source := reference and reference():
            geometry = tensor.shape, tensor.stride(), int(tensor.storage_offset())
            return _SavedWeight(source, block, source.generation, tensor.dtype, geometry)
        offload = thread.offload
        is_on = offload and (offload.wanted or offload.is_counting)
        if offload and is_on and (offloaded := offload.take(tensor)):
            return offloaded
    # Detached, or an output would keep its own graph alive.
    return _SavedTensor(tensor.detach(), tensor._version)


def unpack(saved: _SavedWeight | _SavedTensor | Offloaded) -> Tensor:
    if isinstance(saved, _SavedTensor):
        if saved.tensor._version == saved.version:
            return saved.tensor
    elif isinstance(saved, Offloaded):
        if (tensor := saved.restore()) is not None:
            return tensor
    elif saved.source.generation == RELEASED:
        raise released_error()
    elif saved.source.generation == saved.generation:
        buffer = saved.source.refetch(saved.block, saved.geometry[2] * saved.dtype.itemsize)
        return buffer.view(saved.dtype).as_strided(*saved.geometry)
    # Autograd leaves this check to the hooks.
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        "operation or an optimizer step. Call backward() before changing it."
    )
