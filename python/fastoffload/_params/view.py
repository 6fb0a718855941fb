"""What user code gets for `.data`, `.grad`, a slice of a weight, or a value of a state dict."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from fastoffload._params import operations
from fastoffload._params.exports import Exports, snapshot
from fastoffload._params.operations import Stored
from fastoffload._params.sources import DetachedSource, Source, WeightSource
from fastoffload._store.swap_mapping import WHOLE
from fastoffload.errors import UnsupportedError

_REBINDING = frozenset(("set_", "resize_", "resize_as_"))
_WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow")
)
set_data = Tensor.data.__set__  # type: ignore[attr-defined]


def name_of(func: Callable[..., Any]) -> str:
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
    return name.partition(".")[0]  # An overload such as add_.Tensor.


def edits_stored(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    in_place = (name.endswith("_") and not name.endswith("__")) or name in _WRITING_OPERATORS
    if in_place or kwargs.get("inplace"):
        written = args[:1] or kwargs.get("tensor", kwargs.get("input"))
    else:
        written = kwargs.get("out")
    return any(isinstance(leaf, LikePlainTensor) for leaf in tree_leaves(written))


def without_memory(
    cls: type[Tensor], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Any:
    """What still asks for it, as `to_dlpack()` does, gets an error and not a null pointer."""
    with torch.inference_mode(False):
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


class _Absent(torch.UntypedStorage):
    """A plain storage on the meta device would ignore a write."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            "This tensor is stored in another form than it shows, so its storage cannot be "
            "written. Edit the tensor itself, as with copy_()."
        )

    copy_ = fill_ = resize_ = __setitem__ = _refuse


class LikePlainTensor(Tensor):
    """The methods for which torch wants a tensor's memory, and asks no subclass."""

    def as_view(self) -> View:
        raise NotImplementedError

    def take_memory(self) -> None:
        """Hold the memory of an export, for torch to take it from there."""
        raise NotImplementedError

    def plain(self) -> Tensor:
        """Its values now, in an ordinary tensor that must not be written."""
        view = self.as_view()
        view.source.note_copy()
        if view.source.is_stored_as_shown:
            return view.select_from(view.source.read(WHOLE, view.source.dtype, view.device))
        if view.is_whole():
            return view.select_from(snapshot(view.source, torch.device("cpu")))
        return view.detach().clone()

    def tolist(self) -> Any:
        return self.plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        view = self.as_view()
        if not force and (self.requires_grad or not view.is_cpu):
            torch.empty_like(view, requires_grad=self.requires_grad).numpy()  # torch's own error.
        array = view.exported().numpy(force=force)
        if not isinstance(view.source, WeightSource | DetachedSource):
            array.flags.writeable = False  # It is a copy that nothing watches.
        return array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return (
            self.as_view().exported().requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)
        )

    def share_memory_(self) -> NoReturn:
        raise UnsupportedError(
            f"share_memory_() would part {self.as_view().source.record.name} from its memory. "
            "Share a copy, or call fastoffload.release(model) first."
        )

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._as_snapshot(super().cpu(*args, **kwargs))

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        moved = super().to(*args, **kwargs)
        places = [a for a in (*args, *kwargs.values()) if isinstance(a, str | torch.device)]
        return self._as_snapshot(moved) if "cpu" in map(str, places) else moved

    def _as_snapshot(self, moved: Tensor) -> Tensor:
        """Beside a GPU, moving to the CPU is how people take a copy."""
        is_beside_gpu = self.as_view().source.compute_device.type != "cpu"
        return moved.clone() if moved is self and is_beside_gpu else moved

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_view().detach().clone())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)


class View(Stored, LikePlainTensor):
    """Every operation on it reads the finished step, and every edit reaches the stored array."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    exports: Exports
    _has_memory = False

    @classmethod
    def of(cls, source: Source, exports: Exports, device: torch.device | None = None) -> View:
        view: View = without_memory(cls, source.shape, source.dtype, device or source.device)
        view.source, view.exports = source, exports
        return view

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode sends the operations that autograd would have taken apart.
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return func.decompose(*args, **kwargs)
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            return operations.run(operations.Call(func, args, kwargs))
        if func._opname in _REBINDING:
            if func._opname != "set_" and list(args[0].shape) == list(args[1]):
                return args[0]
            name = next(each for each in args if isinstance(each, View)).source.record.name
            raise UnsupportedError(
                f"{func._opname}() needs the memory of {name}, which the engine manages. Use "
                "copy_() or clone(), or call fastoffload.release(model) first."
            )
        base = args[0]
        with torch._C._DisableTorchDispatch(), torch.inference_mode(base.is_inference()):
            kind = View if func is torch.ops.aten.detach.default else type(base)
            return tree_map_only(Tensor, partial(base._with_geometry, kind), func(*args, **kwargs))

    def _with_geometry(self, kind: type[View], shaped: Tensor) -> View:
        if shaped is self:
            return self
        view: View = Tensor._make_subclass(kind, shaped)
        view.source, view.exports = self.source, self.exports
        return view

    def as_view(self) -> View:
        return self

    def select_from(self, values: Tensor) -> Tensor:
        """Its elements of `values`, a flat tensor of all of its source's."""
        typed = values.view(self.dtype)
        offset = typed.storage_offset() + self.storage_offset()
        return typed.as_strided(self.shape, self.stride(), offset)

    def exported(self, *, keep: bool = False) -> Tensor:
        """An ordinary tensor with its values, whose memory others may use."""
        source = self.source
        if isinstance(source, WeightSource):
            source.store.flush(source.record)
            return self.select_from(self.exports.of(source, self.device, keep=keep))
        if isinstance(source, DetachedSource):
            return self.select_from(source.read(WHOLE, source.dtype, self.device))
        return self.select_from(snapshot(source, self.device))

    def take_memory(self) -> None:
        set_data(self, self.exported())
        self._has_memory = True

    def _is_in_place(self) -> bool:
        return self.source.is_stored_as_shown and self.source.device == self.device

    def data_ptr(self) -> int:
        if self._is_in_place():
            return self.plain().data_ptr()
        self.take_memory()
        return super().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        """Savers ask for it to find tied weights, which must not copy any. So where there is no
        such memory they get a storage on the meta device, with the weight's address to compare."""
        if self._is_in_place():
            return self.plain().untyped_storage()
        storage = super().untyped_storage()
        if not self._has_memory:
            storage = _Absent(storage.nbytes(), device="meta")  # type: ignore[no-untyped-call]
            storage.data_ptr = self.source.record.weight.data_ptr  # type: ignore[method-assign]
        return storage

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if self.is_whole() and self.shape == value.shape and type(self.source) is not WeightSource:
            self.data.copy_(value.detach().clone())  # As in `p.grad.data = clipped`.
            return
        values = value.detach().clone() if isinstance(value, LikePlainTensor) else value.detach()
        values = values.contiguous()
        self.source = Source(self.source.store, self.source.record, self.source.array, value.dtype)
        DetachedSource.take_over(self.source, values)
        set_data(self, View.of(self.source, self.exports).view(value.shape))


class TrackedView(View):
    """One in RAM beside a GPU, with a gradient. Autograd has to see each move between the two."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(cls, each) for each in types):
            return NotImplemented
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            views = [each for each in tensors if isinstance(each, cls)]
            if not views or edits_stored(name_of(func), args, kwargs):
                return func(*args, **kwargs)
            gpu = views[0].source.compute_device
            if torch.is_grad_enabled() and any(each.device == gpu for each in tensors):
                dtype_of = partial(operations.factor_dtype, name_of(func), operands=tensors)
                args, kwargs = tree_map_only(cls, lambda v: v.to(gpu, dtype_of(v)), (args, kwargs))
            result = func(*args, **kwargs)
            is_number = type(result) is Tensor and not result.ndim and all(v.ndim for v in views)
            return result.to(gpu) if is_number else result


def _before_rebinding(target: Tensor, source: Tensor) -> Any:
    """`target.data = source` takes the memory of `source`, and tells it only through this call."""
    if isinstance(source, LikePlainTensor) and not isinstance(target, LikePlainTensor):
        source.take_memory()
    return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)


# This key is dispatched to only for tensors that have a __torch_dispatch__.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _before_rebinding, "PythonTLSSnapshot")
