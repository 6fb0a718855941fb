"""The parameters of a prepared model. Each keeps its identity and changes its class, so that ties
and optimizers stay valid.

It has no memory of its own. Some of torch, such as `torch.tensor()`, asks no `__torch_function__`,
and would read there a weight that is rounded, or that a step is still updating.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch._guards import CompileContext
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_map_only

from fastoffload._compute import scope
from fastoffload._compute.bundles import Bundles
from fastoffload._params.view import (
    LikePlainTensor,
    View,
    edits_stored,
    name_of,
    set_data,
    without_memory,
)
from fastoffload._store.record import Record
from fastoffload._store.store import Store
from fastoffload._system.signals import uninterrupted
from fastoffload.errors import UnsupportedError

LINK = "_fastoffload"
COMPILE_REFUSAL = (
    "torch.compile has reached a weight of fastoffload's, and cannot follow weights that move. "
    "Call the plain module."
)

# Operations by name. A property counts under its own.
_METADATA = frozenset(
    """
    shape layout ndim names requires_grad is_leaf grad_fn is_sparse is_meta is_quantized is_nested
    is_mps is_xpu is_xla _version _backward_hooks _post_accumulate_grad_hooks size dim numel
    nelement stride storage_offset is_contiguous is_floating_point is_complex __len__
    register_hook register_post_accumulate_grad_hook _has_compatible_shallow_copy_type retain_grad
    retains_grad _base _is_view is_inference
    """.split()  # noqa: SIM905
)
_PLACE = frozenset(("device", "is_cuda", "is_cpu", "get_device"))
_PRECISION = frozenset(("dtype", "itemsize", "element_size", "nbytes"))
_RESHAPING = frozenset(
    ("set_", "resize_", "resize_as_", "as_strided_", "t_", "transpose_", "squeeze_", "unsqueeze_")
)


class Owner(Protocol):
    """What a parameter asks of its model's `Parameters`, which has the details."""

    store: Store
    bundles: Bundles

    def view(self, record: Record, *, in_pass: bool = False) -> View: ...
    def tracked_view(self, record: Record) -> Tensor: ...
    def on_device(self, record: Record) -> Tensor: ...
    def set_requires_grad(self, record: Record, requires_grad: bool = True) -> None: ...
    def assign(self, record: Record, value: Tensor) -> None: ...
    def gradient(self, record: Record) -> Tensor | None: ...
    def set_gradient(self, record: Record, value: Tensor | None) -> None: ...


class Link(NamedTuple):
    owner: Owner
    record: Record

    def sink(self) -> Tensor:
        return self.owner.bundles.sink_of(self.record)


def _link(param: Tensor) -> Link:
    link: Link = vars(param)[LINK]
    return link


@cache
def _empty_on(device: torch.device) -> Tensor:
    return torch.empty(0, device=device)


def _on_device(param: Tensor) -> Tensor:
    owner, record = _link(param)
    return owner.on_device(record)


def link_of(tensor: object) -> Link | None:
    return _link(tensor) if isinstance(tensor, OffloadedParameter) else None


def _call(func: Callable[..., Any], arguments: Any, substitute: Callable[[Link], Any]) -> Any:
    """A result that is the substitute itself, as that of an edit, becomes the parameter again."""
    made: dict[Tensor, Any] = {}

    def replace(param: Tensor) -> Any:
        if param not in made:
            made[param] = substitute(_link(param))
        return made[param]

    args, kwargs = tree_map_only(OffloadedParameter, replace, arguments)
    result = func(*args, **kwargs)
    return next((param for param, each in made.items() if each is result), result)


def _grad(outputs: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    links = [link_of(each) for each in inputs]
    sinks = [link.sink() if link else x for x, link in zip(inputs, links, strict=True)]
    grads = torch.autograd.grad(outputs, sinks, *args, **kwargs)
    return tuple(
        grad.to(link.record.user_dtype) if link and grad is not None else grad
        for grad, link in zip(grads, links, strict=True)
    )


def _backward(tensors: Any, *args: Any, inputs: Iterable[Any], **kwargs: Any) -> None:
    links = [link for each in inputs if (link := link_of(each))]
    edges = [get_gradient_edge(k.sink()) for k in links]
    with ExitStack() as stack:
        for owner in {link.owner for link in links}:
            stack.enter_context(owner.bundles.only(k.record for k in links if k.owner is owner))
        others = [each for each in inputs if not link_of(each)]
        kwargs["inputs"] = [*edges, *others]
        torch.autograd.backward(tensors, *args, **kwargs)


@cache
def _watch_inputs_of_backward() -> None:
    """torch does not dispatch on a weight of a pass in `inputs=`, nor the oldest on a parameter."""
    backward = torch.autograd.backward

    @wraps(backward)
    def dispatch(*args: Any, **kwargs: Any) -> None:
        given = kwargs.get("inputs")
        given = [given] if isinstance(given, Tensor | GradientEdge) else given
        if isinstance(given, Iterable) and not isinstance(given, Mapping):
            kwargs["inputs"] = list(map(_parameter_for, given))
            if any(map(link_of, kwargs["inputs"])):
                return _backward(*args, **kwargs)
        return backward(*args, **kwargs)

    torch.autograd.backward = dispatch


def _parameter_for(value: object) -> object:
    link = getattr(value, LINK, None)
    return link.record.param if link else value


def _outline(record: Record) -> Tensor:
    device = _link(record.param).owner.store.shown_device(record)
    outline: Tensor = without_memory(OffloadedParameter, record.shape, record.user_dtype, device)
    return outline


def _become(param: Tensor, other: Tensor) -> None:
    """`param.data = other` would not change whether torch calls `__torch_dispatch__`."""
    with uninterrupted(), DisableTorchFunctionSubclass():
        other.requires_grad = param.requires_grad
        classes = other.__class__, param.__class__
        param.__class__ = OffloadedParameter  # It works with either memory, should this break off.
        torch._C._swap_tensor_impl(param, other)
        param.__class__, other.__class__ = classes
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            setattr(param, name, getattr(param, name))  # Which hands them to autograd again.
        if not isinstance(other, OffloadedParameter):
            other.data = other.new_empty(0)  # An earlier graph must not keep the weight's memory.


def attach(link: Link) -> None:
    _watch_inputs_of_backward()
    torch.clear_autocast_cache()  # torch swaps no tensor that it refers to.
    vars(link.record.param)[LINK] = link
    _become(link.record.param, _outline(link.record))


def detach(record: Record) -> None:
    """It is a plain parameter again, whose memory is the stored weight."""
    if isinstance(record.param, OffloadedParameter):  # Unless `prepare` failed before it.
        with torch.inference_mode(False):
            _become(record.param, nn.Parameter(record.weight.data, requires_grad=False))
    # A module may still hold a weight of a pass, which shares the old table.
    record.param.__dict__ = {key: each for key, each in vars(record.param).items() if key != LINK}


def follow(record: Record) -> None:
    """After its weight has moved, or shows another dtype."""
    with DisableTorchFunctionSubclass():
        set_data(record.param, _outline(record))


class OffloadedParameter(LikePlainTensor, nn.Parameter):
    """Every operation gets a view of its values, or in a pass the weight on the device."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]  # For type(p)(...).

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        is_computing = scope.computing()
        if name == "requires_grad_" or (name == "requires_grad" and len(args) > 1):
            owner, record = _link(args[0])
            owner.set_requires_grad(record, *args[1:], **kwargs)
            return args[0]
        if name in _METADATA:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in _PLACE and not is_computing:
            owner, record = _link(args[0])
            return func(_empty_on(owner.store.shown_device(record)))
        if name in _PRECISION:
            record = _link(args[0]).record
            dtype = record.dtype if is_computing else record.user_dtype
            return func(torch.empty(record.shape, dtype=dtype, device="meta"))
        if CompileContext.try_get():
            raise UnsupportedError(COMPILE_REFUSAL)
        if name in _RESHAPING and (link := link_of(args[0])):
            raise UnsupportedError(
                f"{name}() would part {link.record.name} from its memory. Use copy_(), or call "
                "fastoffload.release(model) first."
            )
        if func is torch.autograd.grad:
            return _grad(*args, **kwargs)
        if func is torch.autograd.backward and any(map(link_of, kwargs.get("inputs") or ())):
            return _backward(*args, **kwargs)
        if name in _PLACE:
            return _call(func, (args, kwargs), Link.sink)
        # A reference from before the forward pass gets what the module itself would hand out.
        if is_computing and not edits_stored(name, args, kwargs):
            args, kwargs = tree_map_only(cls, _on_device, (args, kwargs))
            return func(*args, **kwargs)
        return _call(func, (args, kwargs), lambda link: link.owner.tracked_view(link.record))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(func, (args, kwargs or {}), lambda link: link.owner.view(link.record))

    def as_view(self) -> View:
        owner, record = _link(self)
        return owner.view(record)

    def take_memory(self) -> None:
        view = self.as_view()
        with DisableTorchFunctionSubclass():
            set_data(self, view.exported())
        view.exports.borrowers[view.source.record] = follow

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """torch does not dispatch this one by itself."""
        return self.__torch_function__(Tensor.set_, (), (self, *args), kwargs)

    def data_ptr(self) -> int:
        if scope.computing():
            return super().data_ptr()
        view = self.as_view()
        return (view if view.source.is_stored_as_shown else view.exported(keep=True)).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        if torch._C._is_torch_function_enabled():
            is_computing = scope.computing()
            return super().untyped_storage() if is_computing else self.as_view().untyped_storage()
        return _link(self).record.weight.untyped_storage()  # The next engine asks where it lies.

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = nn.Parameter(self.plain(), self.requires_grad)
        vars(plain).update(item for item in vars(self).items() if item[0] != LINK)
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.as_view().clone(), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.__deepcopy__({}))

    @property
    def data(self) -> Tensor:
        owner, record = _link(self)
        return owner.view(record)

    @data.setter
    def data(self, value: Tensor) -> None:
        owner, record = _link(self)
        owner.assign(record, value)

    @property
    def grad(self) -> Tensor | None:
        owner, record = _link(self)
        return owner.gradient(record)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        owner, record = _link(self)
        owner.set_gradient(record, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None
