"""Real parameters, outside forward and backward.

A parameter's storage is its home, so it always has its true shape, dtype and values. What is added
here is timing and notice: an operation on it, or on any tensor that shares its memory, first waits
for the update in flight, and a write is made known to the engine.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves, tree_map_only

from fastoffload._engine import scope
from fastoffload._engine.engine import Engine
from fastoffload._engine.entry import Entry
from fastoffload._planning.layout import Array
from fastoffload.errors import UnsupportedError

_LINK = "_fastoffload"

# Operations that never look at the values, by name. A property counts under its own name.
_METADATA = frozenset(
    """
    shape dtype layout ndim itemsize nbytes names requires_grad is_leaf grad_fn is_sparse is_meta
    is_quantized is_nested is_mps is_xpu is_xla _version _backward_hooks _post_accumulate_grad_hooks
    size dim numel nelement element_size stride storage_offset is_contiguous is_floating_point
    is_complex __len__ requires_grad_ register_hook register_post_accumulate_grad_hook
    _has_compatible_shallow_copy_type
    """.split()  # noqa: SIM905
)
_PLACE = frozenset(("device", "is_cuda", "is_cpu", "get_device"))
_WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow")
)


@dataclass(eq=False, slots=True)
class Link:
    """From a guarded tensor to the array whose memory it shares."""

    engine: Engine
    entry: Entry
    array: Array
    aliases: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)


def link_of(tensor: object) -> Link | None:
    link: Link | None = vars(tensor).get(_LINK) if isinstance(tensor, _Guarded) else None
    return link if link and link.entry.homes else None


def _name_of(func: Callable[..., Any]) -> str:
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
    return name.partition(".")[0]  # An overload such as add_.Tensor.


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _written(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    in_place = name.endswith("_") and not name.endswith("__")
    if in_place or name in _WRITING_OPERATORS or kwargs.get("inplace"):
        return _tensors(args[0] if args else kwargs.get("tensor", kwargs.get("input")))
    return _tensors(kwargs.get("out"))


def _wrap(tensor: Tensor, link: Link) -> Tensor:
    wrapped = tensor.as_subclass(_Alias)
    vars(wrapped)[_LINK] = link
    link.aliases[id(wrapped)] = wrapped
    return wrapped


def alias(engine: Engine, entry: Entry, array: Array) -> Tensor:
    """A guarded view of a whole array."""
    return _wrap(entry.homes[array].tensor.detach(), Link(engine, entry, array))


def _meeting_place(tensors: list[Tensor], written: list[Tensor], link: Link) -> torch.device | None:
    """Homes are on different devices, which the user's code has no reason to expect."""
    if written:
        return written[0].device
    there = link.engine.device
    return there if scope.computing() or any(t.device == there for t in tensors) else None


def _run_on_homes(
    func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    tensors = _tensors((args, kwargs))
    links = {t: link for t in tensors if (link := link_of(t))}
    if not links:
        return func(*args, **kwargs)
    written = _written(name, args, kwargs)
    with ExitStack() as edits:
        for link in {link for t in written if (link := links.get(t))}:
            edits.enter_context(link.engine.edit(link.entry, link.array))
        for link in links.values():
            link.engine.read(link.entry, link.array)

        device = _meeting_place(tensors, written, next(iter(links.values())))
        if device and len(tensors) > 1 and name != "copy_" and not name.startswith("_foreach"):
            movable = set(tensors if written and written[0] in links else links) - set(written)
            args, kwargs = tree_map_only(
                Tensor, lambda t: t.to(device) if t in movable else t, (args, kwargs)
            )
        result = func(*args, **kwargs)

    homes = {t.untyped_storage().data_ptr(): link for t, link in links.items() if t.numel()}

    def guard_alias(out: Tensor) -> Tensor:
        plain = type(out) is Tensor and out.layout is torch.strided
        link = homes.get(out.untyped_storage().data_ptr()) if plain else None
        return _wrap(out, link) if link else out

    if isinstance(result, Tensor):
        return guard_alias(result)
    return tree_map_only(Tensor, guard_alias, result) if type(result) is tuple else result


def _substitute(stand_in: Callable[[Engine, Entry], Tensor], tree: Any) -> Any:
    def replace(param: OffloadedParameter) -> Tensor:
        link = vars(param)[_LINK]
        return stand_in(link.engine, link.entry)

    return tree_map_only(OffloadedParameter, replace, tree)


class _Guarded(Tensor):
    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        if name in _METADATA or (name in _PLACE and not scope.computing()):
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        # A reference from before the forward pass gets what the module itself would hand out.
        if any(isinstance(t, OffloadedParameter) for t in _tensors((args, kwargs))):
            if name in _PLACE or func in (torch.autograd.grad, torch.autograd.backward):
                args, kwargs = _substitute(Engine.sink, (args, kwargs))
                return func(*args, **kwargs)
            if scope.computing() and not any(map(link_of, _written(name, args, kwargs))):
                args, kwargs = _substitute(Engine.for_compute, (args, kwargs))
                return func(*args, **kwargs)
        with DisableTorchFunctionSubclass():
            return _run_on_homes(func, name, args, kwargs)

    def _unguarded(self) -> Tensor:
        """What copies and pickles are made from: they owe nothing to the engine."""
        if link := link_of(self):
            link.engine.read(link.entry, link.array)
        with DisableTorchFunctionSubclass():
            plain = self.detach()
        if isinstance(self, OffloadedParameter):
            plain = nn.Parameter(plain, self.requires_grad)
            vars(plain).update(item for item in vars(self).items() if item[0] != _LINK)
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unguarded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._unguarded(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._unguarded())


class _Alias(_Guarded):
    """A view, a `.data`, a `.grad` or a value of a state dict."""


class OffloadedParameter(_Guarded, nn.Parameter):
    """A parameter keeps its identity and changes its class, so ties and optimizers stay valid."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]  # For type(p)(...).

    @property
    def data(self) -> Tensor:
        link = vars(self)[_LINK]
        with DisableTorchFunctionSubclass():
            return _wrap(link.entry.weight.data, link)

    @data.setter
    def data(self, value: Tensor) -> None:
        link: Link = vars(self)[_LINK]
        weight = link.entry.weight
        if (value.shape, value.dtype) != (weight.shape, weight.dtype):
            if link.engine.is_training:
                raise UnsupportedError(
                    f"{link.entry.name} is being trained as {weight.dtype} {list(weight.shape)} "
                    f"and cannot become {value.dtype} {list(value.shape)}. Make the change before "
                    "training, or save the model and load it again."
                )
            link.engine.release()
            self.data = value
            return
        with DisableTorchFunctionSubclass():
            if value.data_ptr() == weight.data_ptr() and value.stride() == weight.stride():
                return
        _orphan_aliases(link)
        self.data.copy_(value.detach())

    @property
    def grad(self) -> Tensor | None:
        link = vars(self)[_LINK]
        exists = link.engine.gradients.exists(link.entry)
        return alias(link.engine, link.entry, Array.GRAD) if exists else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        link = vars(self)[_LINK]
        source = link_of(value)
        if source and (source.entry, source.array) == (link.entry, Array.GRAD):
            if link.engine.gradients.exists(link.entry):
                return  # The last part of `p.grad *= x`.
        elif value is not None and (value.shape, value.dtype) != (self.shape, self.dtype):
            raise RuntimeError(
                f"{link.entry.name} is {self.dtype} {list(self.shape)}, so its gradient cannot be "
                f"{value.dtype} {list(value.shape)}."
            )
        link.engine.gradients.clear(link.entry)
        if value is not None:
            link.engine.take_gradient(link.entry, value.clone())

    @grad.deleter
    def grad(self) -> None:
        self.grad = None


def _orphan_aliases(link: Link) -> None:
    """`old = p.data; p.data = new` must leave `old` as it was, though the home changes."""
    if not (aliases := list(link.aliases.values())):
        return
    storage = link.engine.read(link.entry, link.array).clone().untyped_storage()
    for view in aliases:
        del vars(view)[_LINK]
        view.__class__ = Tensor
        view.data = view.new_empty(0).set_(
            storage, view.storage_offset(), view.shape, view.stride()
        )
    link.aliases.clear()


def _fold_gradient(param: nn.Parameter) -> None:
    """Autograd does reach the parameter itself when it was used outside the forward pass."""
    with DisableTorchFunctionSubclass():
        grad = Tensor.grad.__get__(param)  # type: ignore[union-attr]
        Tensor.grad.__set__(param, None)  # type: ignore[union-attr]
    if grad is not None and (link := link_of(param)):
        link.engine.take_gradient(link.entry, grad)


def _unguard(param: nn.Parameter) -> None:
    del vars(param)[_LINK]
    param.__class__ = nn.Parameter


def guard_parameters(engine: Engine) -> Iterator[Callable[[], object]]:
    """Yields what undoes it."""
    for entry in engine.entries:
        param = entry.param
        param.grad = None
        if param.requires_grad:
            yield param.register_post_accumulate_grad_hook(_fold_gradient).remove
        vars(param)[_LINK] = Link(engine, entry, Array.WEIGHT)
        param.__class__ = OffloadedParameter
        yield partial(_unguard, param)
