"""A tensor whose values are not computed until something needs all of them.

A row-wise call on it only lengthens its formula, and cross-entropy reduces it a tile at a time. Any
other use gets the whole tensor. So nothing here depends on the model or on what its caller does:
at worst no memory is saved.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch._compile import _disable_dynamo
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from fastoffload._system.autograd import innermost_hooks, is_given_to_recomputation
from fastoffload._tiles.formula import Call, Formula, Input, evaluate, fill, gradients
from fastoffload._tiles.row_wise import is_row_wise, named, split_index
from fastoffload.errors import UnsupportedError

_PROPERTIES = "shape ndim dtype device layout requires_grad is_cuda is_cpu is_meta is_nested"
_METADATA = named("size dim __len__ numel stride is_contiguous is_floating_point element_size") | {
    getattr(Tensor, name).__get__ for name in _PROPERTIES.split()
}
_RESHAPES = named("view reshape flatten contiguous")
_CHUNKS = named("chunk")
_OF_ITS_GRADIENT = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad}


class _Operand(NamedTuple):
    """A copy, since logits may be read after a step has changed the weight, and since torch may
    not have saved the original, which leaves code free to edit it, as in `x += mlp(x)`."""

    tensor: Tensor  # For autograd.
    values: Tensor
    version: int

    @classmethod
    def of(cls, tensor: Tensor, *, has_rows: bool) -> "_Operand":
        """Backward saves the original if it is a weight's matrix, which the engine fetches again,
        or a checkpoint's input, which is kept anyway and may not be edited."""
        if is_given_to_recomputation(tensor) if has_rows else tensor.shape[:-1].numel() > 1:
            return cls(tensor, tensor.detach().clone(), _version(tensor))
        copy = tensor.clone()
        return cls(copy, copy.detach(), _version(copy))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _mode() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled()


@dataclass(frozen=True, slots=True)
class _Recipe:
    formula: Formula
    operands: Mapping[Input, _Operand]
    tile_rows: int
    before_whole: Callable[[int], None] | None  # It is told the bytes.


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, form: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        ctx.formula, ctx.keys, ctx.rows = recipe.formula, list(recipe.operands), recipe.tile_rows
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        shape, strides, dtype = form
        return Tensor._make_wrapper_subclass(
            Deferred, shape, strides, dtype=dtype, device=tensors[0].device
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        inputs = dict(zip(ctx.keys, ctx.saved_tensors, strict=True))
        wanted = [key for key, needs in zip(inputs, ctx.needs_input_grad[2:], strict=True) if needs]
        found = gradients(ctx.formula, inputs, wanted, grad, ctx.rows)
        return None, None, *map(found.get, inputs)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deferred: Tensor, values: tuple[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Follow(torch.autograd.Function):
    """Gives a deferred tensor the history of its whole, with any edits and hooks."""

    @staticmethod
    def forward(ctx: Any, deferred: Tensor, whole: Tensor) -> Tensor:
        ctx.mark_dirty(deferred)
        ctx.set_materialize_grads(False)
        ctx.missed_an_edit = False
        return deferred

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        if grad is not None and ctx.missed_an_edit:
            raise UnsupportedError(
                f"A tensor of shape {list(grad.shape)} from tiles was edited in place through a "
                "view, and given to a custom autograd Function, whose gradient would miss the "
                "edit. Give that Function `tensor.clone()`, or set tile_above='never'."
            )
        return None, grad


class Deferred(Tensor):
    """It has a node in autograd of its own, so a custom Function may take it as it is."""

    _recipe: _Recipe | None  # None once it is whole.
    _mode: tuple[bool, bool]
    _hooks: object
    _alias: Callable[[], Tensor] | None  # If it is a view: what makes that of the whole.
    _is_current: Callable[[], bool] | None  # If it is a view: whether that is still unedited.
    _whole: Tensor
    _family: "list[weakref.ref[Deferred]]"  # It, and all that are views of the same values.
    _node: object  # Its grad_fn, unless a custom Function has returned it since.
    _followed: object  # The grad_fn of the whole that this node leads to.
    _formula: Formula

    @staticmethod
    def of(
        tensor: Tensor, tile_rows: int, before_whole: Callable[[int], None] | None = None
    ) -> "Deferred":
        key = Input(has_rows=True)
        recipe = _Recipe(key, {key: _Operand.of(tensor, has_rows=True)}, tile_rows, before_whole)
        made = _make(recipe, tensor.shape, tensor.stride(), tensor.dtype)
        version = _version(tensor)
        made._alias, made._is_current = lambda: tensor, lambda: _version(tensor) == version
        return made

    @contextmanager
    def _as_when_made(self) -> Iterator[None]:
        with torch.inference_mode(self._mode[1]), torch.set_grad_enabled(self._mode[0]):
            yield

    def is_pending(self) -> bool:
        """Whether a call may be added to its formula. A checkpoint that was given it would
        recompute with the whole tensor, and so must begin with that too."""
        recipe, is_current = self._recipe, self._is_current
        with DisableTorchFunctionSubclass():
            has_own_node = self.grad_fn is self._node
        return (
            recipe is not None
            and has_own_node
            and self._mode == _mode()
            and innermost_hooks() in (None, self._hooks)
            and all(_version(each.tensor) == each.version for each in recipe.operands.values())
            and (is_current is None or is_current())
        )

    def whole(self) -> Tensor:
        """The ordinary tensor that it stands for from here on."""
        with DisableTorchFunctionSubclass():
            if (recipe := self._recipe) is not None:
                with self._as_when_made():
                    alias = self._alias
                    self._whole = alias() if alias else self._attach(self._compute(recipe))
                self._recipe = self._alias = self._is_current = None
            if self.grad_fn is not self._node:
                with torch.inference_mode(False), torch.enable_grad():
                    self._whole = self._attach(self._whole)
                self._node, self._followed = self.grad_fn, None
            elif not torch.is_grad_enabled() and self._followed not in (None, self._whole.grad_fn):
                vars(self._node)["missed_an_edit"] = True  # The reader may be a custom Function.
        return self._whole

    def _follow(self) -> None:
        """A custom Function takes its node without asking, so that must be up to date."""
        whole = self.whole()
        with DisableTorchFunctionSubclass():
            if whole.grad_fn not in (None, self._followed) and not self.is_inference():
                with _unsafe_preserve_version_counter(self):
                    _Follow.apply(self, whole)  # type: ignore[no-untyped-call]
                self._node, self._followed = self.grad_fn, whole.grad_fn

    def _compute(self, recipe: _Recipe) -> Tensor:
        if recipe.before_whole:
            recipe.before_whole(self.nbytes)
        values = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        inputs = {key: each.values for key, each in recipe.operands.items()}
        fill(values, recipe.formula, inputs, recipe.tile_rows)
        return values

    def _attach(self, values: Tensor) -> Tensor:
        return _Attach.apply(self, (values,))  # type: ignore[no-untyped-call,no-any-return]

    @classmethod
    @_disable_dynamo  # A compiled loss calls it as it is.
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if func in _METADATA:  # That of a whole may have been changed in place.
                args = [e.whole() if _is_deferred(e) and not e._recipe else e for e in args]
                return func(*args, **kwargs)
            given = list(filter(_is_deferred, tree_leaves((args, kwargs))))
            if func in _OF_ITS_GRADIENT:
                _check_gradient_comes(args[func is torch.autograd.grad])
            _check_gradient_comes(kwargs.get("inputs"))  # Of backward().
            args, kwargs = tree_map_only(Deferred, _unless_spent, (args, kwargs))
            if {*types} <= {Deferred, Tensor} and (
                result := _defer(func, args, kwargs)
            ) is not None:
                return result
        args, kwargs = made_whole((args, kwargs))
        result = func(*args, **kwargs)
        if torch.is_grad_enabled():
            for relative in (ref() for each in given for ref in each._family):
                if relative is not None:
                    relative._follow()
        return result

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """For C++, as when a custom Function returns its input."""
        # The whole is kept, so autograd must know if it is a view.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
            args, kwargs = tree_map_only(Deferred, lambda t: t.whole().detach(), (args, kwargs))
        return func(*args, **(kwargs or {}))


def made_whole(tree: Any) -> Any:
    if not any(isinstance(leaf, Deferred) for leaf in tree_leaves(tree)):
        return tree
    return tree_map_only(Deferred, Deferred.whole, tree)


def _unless_spent(deferred: Deferred) -> Tensor:
    return deferred if deferred.is_pending() else deferred.whole()


def _check_gradient_comes(tensors: Any) -> None:
    for each in tree_leaves(tensors):
        if isinstance(each, Deferred) and getattr(each._formula, "is_consumed", False):
            raise UnsupportedError(
                f"A tensor of shape {list(each.shape)} was used in tiles, so its gradient is never "
                "whole. Ask for that gradient before the tensor is used, as in a forward hook, or "
                "set tile_above='never'."
            )


def _make(
    recipe: _Recipe, shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype
) -> Deferred:
    tensors = [each.tensor for each in recipe.operands.values()]
    made: Deferred = _Defer.apply(recipe, (shape, strides, dtype), *tensors)  # type: ignore[no-untyped-call]
    made._recipe, made._formula = recipe, recipe.formula
    made._mode, made._hooks = _mode(), innermost_hooks()
    made._alias = made._is_current = None
    with DisableTorchFunctionSubclass():
        made._family, made._node, made._followed = [weakref.ref(made)], made.grad_fn, None
    return made


def _is_deferred(value: object) -> bool:
    return isinstance(value, Deferred)


def _defer(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """None if the call needs its arguments whole."""
    if is_row_wise(func, args, kwargs, _is_deferred):
        return _extend(func, args, kwargs)
    if not (args and isinstance(first := args[0], Deferred)):
        return None
    if func is functional.cross_entropy:
        return _cross_entropy(*args, **kwargs)
    if func is functional.dropout:
        return None if kwargs["training"] and kwargs["p"] else first
    if func in _RESHAPES:
        return _rearrange(first, lambda tensor: func(tensor, *args[1:], **kwargs))
    if func is Tensor.__getitem__ and (parts := split_index(args[1], first.ndim)):
        return _rearrange(first, lambda tensor: tensor[args[1]], *parts)
    if func in _CHUNKS and [*args[1:], *kwargs.values()] == [2, -1] and first.shape[-1] % 2 == 0:
        halves = slice(first.shape[-1] // 2), slice(first.shape[-1] // 2, None)
        parts = tuple(_defer(Tensor.__getitem__, (first, (..., half)), {}) for half in halves)
        return parts if all(map(_is_deferred, parts)) else None
    return None


def _extend(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Deferred | None:
    deferred = [each for each in (*args, *kwargs.values()) if isinstance(each, Deferred)]
    recipes = [each._recipe for each in deferred if each._recipe]
    first = deferred[0]
    operands: dict[Input, _Operand] = {}
    for key, operand in (item for recipe in recipes for item in recipe.operands.items()):
        if operands.setdefault(key, operand) is not operand:
            return None  # They are different rows of one tensor.
    # A call on no rows at all tells the result's width and dtype, and raises what torch would.
    empty: dict[Formula, Tensor] = {e._formula: _no_rows(e) for e in deferred}

    def term(value: Any) -> Any:
        if isinstance(value, Deferred):
            return value._formula
        if not isinstance(value, Tensor):
            return value
        operands[key := Input(has_rows=False)] = _Operand.of(value, has_rows=False)
        empty[key] = operands[key].values
        return key

    kind = first.device.type
    casts = kind != "meta" and torch.is_autocast_enabled(kind)
    autocast = torch.get_autocast_dtype(kind) if casts else None
    call = Call(func, list(map(term, args)), {k: term(v) for k, v in kwargs.items()}, autocast)
    sample = evaluate(call, empty)
    if sample is empty[first._formula]:  # A cast to what it is already.
        return first
    if sample.shape[:-1] != (0,) or sample.device != first.device or not sample.is_floating_point():
        return None
    for each in deferred:
        if isinstance(each._formula, Call):
            each._formula.is_consumed = True
    recipe = replace(recipes[0], formula=call, operands=operands)
    return _make(recipe, (*first.shape[:-1], sample.shape[-1]), None, sample.dtype)


def _no_rows(deferred: Deferred) -> Tensor:
    return torch.empty(0, deferred.shape[-1], dtype=deferred.dtype, device=deferred.device)


def _rearrange(
    parent: Deferred,
    change: Callable[[Tensor], Tensor],
    rows: tuple[Any, ...] | None = None,
    columns: slice = slice(None),
) -> Deferred | None:
    """The same is done to the rows of the inputs. Without `rows`, they only take another shape."""
    with torch._C._DisableTorchDispatch():
        before = torch.empty_strided(
            parent.shape, parent.stride(), dtype=parent.dtype, device="meta"
        )
        after = change(before)
    if after is before:
        return parent
    keeps_width = rows is not None or after.shape[-1:] == parent.shape[-1:]
    if not (keeps_width and after.ndim > 1 and after.numel() and after.dtype == parent.dtype):
        return None

    def follow(tensor: Tensor) -> Tensor:
        return tensor.reshape(*after.shape[:-1], -1) if rows is None else tensor[rows]

    recipe = parent._recipe
    assert recipe is not None
    if after.shape[:-1] != parent.shape[:-1]:
        operands = dict(recipe.operands)
        for key, (tensor, values, _) in recipe.operands.items():
            if key.has_rows:
                moved = follow(tensor)
                operands[key] = _Operand(moved, follow(values), _version(moved))
        recipe = replace(recipe, operands=operands)
    if isinstance(recipe.formula, Call) and not (after._is_view() and columns == slice(None)):
        recipe.formula.is_consumed = True
    if after.shape[-1] != parent.shape[-1]:
        taken = Call(Tensor.__getitem__, (recipe.formula, (..., columns)), {}, None)
        recipe = replace(recipe, formula=taken)
    made = _make(recipe, after.shape, after.stride(), after.dtype)
    if after._is_view():
        made._alias, made._is_current = lambda: change(parent.whole()), parent.is_pending
        parent._family += made._family
        made._family = parent._family
    return made


def _row_losses(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return functional.cross_entropy(logits, target[:, 0], reduction="none", **options)[:, None]


def _cross_entropy(
    logits: Deferred, target: Tensor, *, reduction: str, ignore_index: int, **options: Any
) -> Tensor | None:
    smoothing = options.pop("label_smoothing")
    is_usual = reduction in ("none", "sum", "mean") and all(v is None for v in options.values())
    has_classes = target.dtype == torch.int64 and target.shape == logits.shape[:-1]
    if not (is_usual and has_classes and logits.ndim == 2 and logits._recipe):
        return None
    row_losses = partial(_row_losses, ignore_index=ignore_index, label_smoothing=smoothing)
    tiled_target = Deferred.of(target[:, None], logits._recipe.tile_rows)
    if (deferred := _extend(row_losses, (logits, tiled_target), {})) is None:
        return None
    assert deferred._recipe
    deferred._recipe = replace(deferred._recipe, before_whole=None)  # These are no logits.
    losses = deferred.whole()[:, 0]
    if reduction == "none":
        return losses.clone()
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    mean = total / (target != ignore_index).sum() if reduction == "mean" else total
    return mean.to(losses.dtype)
