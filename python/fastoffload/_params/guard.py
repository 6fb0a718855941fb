"""Operations on tensors that share memory with a home.

Each first waits for the update in flight, a write is made known to the engine, and a result that
shares the memory is guarded in turn.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves, tree_map_only

from fastoffload._compute import scope
from fastoffload._engine.engine import Engine
from fastoffload._params.scalar import as_scalar
from fastoffload._planning.layout import Array
from fastoffload._store.record import Record
from fastoffload.errors import UnsupportedError

LINK = "_fastoffload"
COMPILE_REFUSAL = (
    "torch.compile has reached a weight of fastoffload's, and cannot follow weights that move. "
    "Call the plain module."
)

# Operations by name. A property counts under its own.
METADATA = frozenset(
    """
    shape dtype layout ndim itemsize nbytes names requires_grad is_leaf grad_fn is_sparse is_meta
    is_quantized is_nested is_mps is_xpu is_xla _version _backward_hooks _post_accumulate_grad_hooks
    size dim numel nelement element_size stride storage_offset is_contiguous is_floating_point
    is_complex __len__ requires_grad_ register_hook register_post_accumulate_grad_hook
    _has_compatible_shallow_copy_type
    """.split()  # noqa: SIM905
)
PLACE = frozenset(("device", "is_cuda", "is_cpu", "get_device"))
_WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow")
)
_RESHAPING = frozenset(
    ("set_", "resize_", "resize_as_", "as_strided_", "t_", "transpose_", "squeeze_", "unsqueeze_")
)
_SUMMING_COLLECTIVES = frozenset(("all_reduce", "reduce"))
_EXPORTS = frozenset(("numpy", "__array__"))
_ESCAPES = _EXPORTS | {"data_ptr", "untyped_storage", "as_subclass", "batch_norm"}
_READS = frozenset(("norm", "__getitem__"))  # Common, and not built in.


class Link(NamedTuple):
    """From a guarded tensor to the array whose memory it shares."""

    engine: Engine
    record: Record
    array: Array


def link_of(tensor: object) -> Link | None:
    link: Link | None = vars(tensor).get(LINK) if isinstance(tensor, Guarded) else None
    return link if link and link.record.places else None


def name_of(func: Callable[..., Any]) -> str:
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
    return name.partition(".")[0]  # An overload such as add_.Tensor.


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, Guarded) and isinstance(tensor, nn.Parameter)


class _Call(NamedTuple):
    func: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return _tensors((self.args, self.kwargs))

    def written(self) -> list[Tensor]:
        in_place = self.name.endswith("_") and not self.name.endswith("__")
        if in_place or self.name in _WRITING_OPERATORS or self.kwargs.get("inplace"):
            return _tensors(self.args[:1] or self.kwargs.get("tensor", self.kwargs.get("input")))
        return _tensors(self.kwargs.get("out"))

    def may_write_unseen(self) -> bool:
        """Only torch's built-in operations say by their names that they write."""
        is_built_in = isinstance(self.func, BuiltinFunctionType | MethodDescriptorType)
        is_torchs = getattr(self.func, "__module__", None) in (None, "torch")
        is_plain = (is_built_in and is_torchs and self.name not in _ESCAPES) or self.name in _READS
        return not is_plain

    def asks_for_cpu(self) -> bool:
        places = [
            a for a in (*self.args, *self.kwargs.values()) if isinstance(a, str | torch.device)
        ]
        return self.name == "cpu" or (self.name == "to" and "cpu" in map(str, places))

    def run(self, replace: Callable[[Tensor], Tensor] | None = None) -> Any:
        args, kwargs = self.args, self.kwargs
        if replace:
            args, kwargs = tree_map_only(Tensor, replace, (args, kwargs))
        return self.func(*args, **kwargs)

    def run_with(self, substitute: Callable[[Engine, Record], Tensor]) -> Any:
        return self.run(lambda t: substitute(*vars(t)[LINK][:2]) if _is_parameter(t) else t)


def wrap(tensor: Tensor, link: Link) -> Tensor:
    wrapped = tensor.as_subclass(_Alias)
    vars(wrapped)[LINK] = link
    link.record.aliases[link.array][id(wrapped)] = wrapped
    return wrapped


def _unlink(view: Tensor) -> None:
    link = vars(view).pop(LINK)
    del link.record.aliases[link.array][id(view)]
    view.__class__ = Tensor


def orphan_aliases(link: Link) -> None:
    """Before a home gets new contents where torch would bind a new tensor.

    `old = p.data; p.data = new` must leave `old` as it was, and so must zero_grad() a held `.grad`.
    """
    if views := list(link.record.aliases[link.array].values()):
        storage = link.engine.read(link.record, link.array).clone().untyped_storage()
        for view in views:
            _unlink(view)
            geometry = view.storage_offset(), view.shape, view.stride()
            view.data = view.new_empty(0).set_(storage, *geometry)


def _run_on_one_device(call: _Call, links: dict[Tensor, Link], device: torch.device) -> Any:
    """Homes are on different devices, which code written for one GPU has no reason to expect."""
    tensors, written = call.tensors(), call.written()
    meet = written or scope.computing() or any(t.device == device for t in tensors)
    if meet and len(tensors) > 1 and call.name != "copy_" and not call.name.startswith("_foreach"):
        place = written[0].device if written else device
        movable = set(tensors if written and written[0] in links else links) - set(written)
        return call.run(lambda t: t.to(place) if t in movable else t)
    result = call.run()
    if device.type == "cpu" or written or not isinstance(result, Tensor):
        return result
    if call.asks_for_cpu():  # It is how people take a snapshot.
        return result.clone() if result in links else result
    is_reduction = result.ndim == 0 and not result._is_view() and all(t.ndim for t in links)
    return as_scalar(result.to(device)) if is_reduction and result.is_cpu else result


def _run_once(call: _Call, links: dict[Tensor, Link], device: torch.device) -> Any:
    """Every rank makes an edit, and only the owner's lands. The others make theirs on copies, so
    that they draw the same random numbers and raise the same errors."""
    copies = {}
    for tensor in call.written():
        if (link := links.get(tensor)) and not link.engine.writes(link.record):
            blank = call.name == "copy_"
            made = torch.empty_like(tensor) if blank else tensor.detach().clone()
            copies[tensor] = made.requires_grad_(tensor.requires_grad)
    if not copies:
        return _run_on_one_device(call, links, device)
    args, kwargs = tree_map_only(Tensor, lambda t: copies.get(t, t), (call.args, call.kwargs))
    links = links | {made: links[tensor] for tensor, made in copies.items()}
    result = _run_on_one_device(call._replace(args=args, kwargs=kwargs), links, device)
    originals = {made: tensor for tensor, made in copies.items()}
    return tree_map_only(Tensor, lambda t: originals.get(t, t), result)


def _run_on_homes(call: _Call) -> Any:
    links = {t: link for t in call.tensors() if (link := link_of(t))}
    if not links:
        return call.run()
    shared = [link for link in links.values() if link.engine.ranks.size > 1]
    shared = [link for link in shared if link.array is Array.WEIGHT]
    if shared and call.name in _SUMMING_COLLECTIVES:
        raise UnsupportedError(
            f"{call.name}() cannot be applied to {shared[0].record.name}: the ranks share one copy "
            "of it, so it is the same on all. Leave the call out, or apply it to a clone."
        )
    written = call.written()
    may_write = bool(written) or call.may_write_unseen()  # A name tells only of the first argument.
    with ExitStack() as edits:
        for link in dict.fromkeys(link for t in written if (link := links.get(t))):
            edits.enter_context(link.engine.edit(link.record, link.array))
        for link in links.values():
            link.engine.read(link.record, link.array, may_write=may_write)
        result = _run_once(call, links, next(iter(links.values())).engine.device)

    if shared and call.name in _EXPORTS and not result.flags.owndata:
        result.flags.writeable = False  # A write through it would land once for each rank.
    allocator = {t.untyped_storage().data_ptr(): link for t, link in links.items() if t.numel()}

    def guard_alias(out: Tensor) -> Tensor:
        plain = type(out) is Tensor and out.layout is torch.strided
        link = allocator.get(out.untyped_storage().data_ptr()) if plain else None
        return wrap(out, link) if link else out

    may_alias = isinstance(result, Tensor) or type(result) is tuple
    return tree_map_only(Tensor, guard_alias, result) if may_alias else result


class Guarded(Tensor):
    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = name_of(func)
        if name in METADATA or (name in PLACE and not scope.computing()):
            with DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if CompileContext.try_get():
            raise UnsupportedError(COMPILE_REFUSAL)
        call = _Call(func, name, args, kwargs or {})
        if name in _RESHAPING and _is_parameter(args[0]):
            raise UnsupportedError(
                f"{name}() would part {vars(args[0])[LINK].record.name} from its memory. Use "
                "copy_(), or call fastoffload.release(model) first."
            )
        # A reference from before the forward pass gets what the module itself would hand out.
        if any(map(_is_parameter, call.tensors())):
            if name in PLACE or func in (torch.autograd.grad, torch.autograd.backward):
                return call.run_with(Engine.sink)
            if scope.computing() and not any(map(link_of, call.written())):
                return call.run_with(Engine.for_compute)
        with DisableTorchFunctionSubclass():
            return _run_on_homes(call)

    def _unguarded(self) -> Tensor:
        """What copies and pickles are made from: they owe nothing to the engine."""
        if link := link_of(self):
            link.engine.read(link.record, link.array)
        with DisableTorchFunctionSubclass():
            return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unguarded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._unguarded(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._unguarded())


class _Alias(Guarded):
    """A view, a `.data`, a `.grad`, or a value of a state dict."""

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        link = link_of(self)
        if (
            link
            and link.array is not Array.WEIGHT
            and self.shape == value.shape == link.record.shape
        ):
            self.copy_(value.detach().clone())  # As in `p.grad.data = clipped`.
        else:
            _unlink(self)
            self.data = value
