"""Running one of torch's operations on tensors whose values the engine stores.

The elements that it touches are read, in fp32 if it edits a master weight or a gradient. It runs on
those as it would on any tensor, and what it wrote is stored again.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from fastoffload._params.scalar import as_scalar
from fastoffload._params.sources import GradientSource, Source
from fastoffload._store import masters

_FOREACH = "_foreach_"
_POINTWISE = frozenset(("copy_", "fill_", "zero_", "masked_fill_"))  # torch does not tag these.
_ASSIGNMENTS = frozenset(("copy_", "index_put_", "index_copy_", "masked_scatter_"))
_COPIES = frozenset(("clone", "_to_copy", "copy_", "cat", "stack", "index", "index_select"))
_BY_INDICES = frozenset(("index", "index_put_"))
_BY_DIMENSION = frozenset(("index_select", "index_copy_", "index_fill_", "index_add_"))
_PRODUCTS = frozenset(("mm", "addmm", "bmm", "mv", "linear", "matmul", "__matmul__", "__rmatmul__"))
_ROW_COST = 1 << 14  # Reading a row apart takes as long as reading this many more elements.
_NARROW = (torch.float16, torch.bfloat16)


class Stored(Tensor):
    """A tensor with no memory: its offset, shape and strides select elements of `source`."""

    source: Source

    def is_whole(self) -> bool:
        is_all = self.numel() == self.source.shape.numel() and self.is_contiguous()
        return is_all and self.dtype == self.source.dtype


class _Operand(NamedTuple):
    """The spans of its source that hold a tensor, or some rows of it, and its shape in those."""

    tensor: Stored
    spans: list[slice]
    shape: Sequence[int]
    skipped: int = 0  # Elements before its first, where it has another dtype than its source.

    @classmethod
    def of(cls, tensor: Stored, rows: Sequence[int] | None) -> _Operand:
        first = int(tensor.storage_offset())
        if rows is not None:
            width = tensor.stride(0)
            spans = [slice(first + row * width, first + (row + 1) * width) for row in rows]
            return cls(tensor, spans, (len(rows), *tensor.shape[1:]))
        last = first + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        own, theirs = tensor.itemsize, tensor.source.dtype.itemsize
        start, stop = first * own // theirs, -(-(last + 1) * own // theirs)
        span = slice(start, stop) if tensor.numel() else slice(0, 0)
        return cls(tensor, [span], tensor.shape, first - start * theirs // own)

    def read(self, dtype: torch.dtype, device: torch.device, *, copy: bool) -> Tensor:
        parts = [self.tensor.source.read(span, dtype, device) for span in self.spans]
        return torch.cat(parts) if copy or len(parts) > 1 else parts[0]

    def shaped(self, values: Tensor) -> Tensor:
        if self.tensor.dtype != self.tensor.source.dtype:
            values = values.view(self.tensor.dtype)
        offset = values.storage_offset() + self.skipped * bool(len(values))
        return values.as_strided(self.shape, self.tensor.stride(), offset)

    def write(self, values: Tensor) -> None:
        parts = values.split([span.stop - span.start for span in self.spans])
        for span, part in zip(self.spans, parts, strict=True):
            self.tensor.source.write(span, part)


@cache
def _written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    arguments = func._schema.arguments
    if func.namespace == "c10d":  # Its schemas do not say.
        return [(0, arguments[0].name)] * func._opname.endswith("_")
    return [(i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@dataclass(frozen=True, slots=True)
class Call:
    func: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: Sequence[int] | None = None  # Of the first argument: the only ones that are touched.

    @property
    def name(self) -> str:
        return str(self.func._opname).removeprefix(_FOREACH)

    def tensors(self) -> list[Tensor]:
        return _tensors((self.args, self.kwargs))

    def written(self) -> list[Tensor]:
        places = _written_arguments(self.func)
        return _tensors(
            [self.args[i] if i < len(self.args) else self.kwargs.get(n) for i, n in places]
        )

    def with_tensors(self, change: Any) -> Call:
        args, kwargs = tree_map_only(Tensor, change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)


def factor_dtype(name: str, tensor: Tensor, operands: Iterable[Tensor]) -> torch.dtype:
    """A weight that shows fp32 is multiplied with the model's 16-bit outputs in their dtype."""
    if name in _PRODUCTS and isinstance(tensor, Stored):
        narrow = tensor.source.record.dtype
        return narrow if any(each.dtype == narrow for each in operands) else tensor.dtype
    return tensor.dtype


def _meeting_place(call: Call, stored: Sequence[Stored]) -> torch.device | None:
    """Arrays are on different devices, which code written for one GPU has no reason to expect."""
    tensors, device = call.tensors(), stored[0].source.compute_device
    if call.func.namespace == "c10d":
        return device
    if written := call.written():
        return written[0].device
    return device if any(tensor.device == device for tensor in tensors) else None


def _compute(call: Call) -> tuple[Any, list[tuple[_Operand, Tensor]]]:
    """Returns the result, and the values that are to be stored."""
    tensors = {id(tensor): tensor for tensor in call.tensors()}
    stored = [tensor for tensor in tensors.values() if isinstance(tensor, Stored)]
    edited = {id(tensor): tensor for tensor in call.written() if isinstance(tensor, Stored)}
    is_collective = call.func.namespace == "c10d"
    dtypes = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    is_assignment = (call.name in _ASSIGNMENTS and len(dtypes) == 1) or is_collective
    edit_dtypes = {
        t.source: t.source.edit_dtype(is_assignment=is_assignment)
        for t in edited.values()
        if t.dtype == t.source.dtype
    }
    widens = any(dtype != source.dtype for source, dtype in edit_dtypes.items())
    place = _meeting_place(call, stored)
    edits, actual = [], {}
    for source in {tensor.source for tensor in stored}:
        source.settle()
    for tensor in stored:
        operand = _Operand.of(tensor, call.rows if tensor is call.args[0] else None)
        dtype = edit_dtypes.get(tensor.source, tensor.source.dtype)
        values = operand.read(dtype, place or tensor.device, copy=id(tensor) in edited)
        actual[id(tensor)] = operand.shaped(values)
        if id(tensor) in edited:
            edits.append((operand, values))
        elif call.name in _COPIES:
            tensor.source.note_copy()

    def substitute(given: Tensor) -> Tensor:
        tensor = actual.get(id(given), given)
        if any(given is each for each in call.written()):
            return tensor
        if edited:
            return tensor.to(place, torch.float32 if widens and tensor.dtype in _NARROW else None)
        moved_to = place if tensor.ndim else None
        return tensor.to(moved_to, factor_dtype(call.name, given, tensors.values()))

    ready = call.with_tensors(substitute)
    result = call.func(*ready.args, **ready.kwargs)
    if is_collective:
        for work in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.ScriptObject)):
            if pending := torch.distributed.Work.unbox(work):  # NCCL has none unless async_op.
                pending.wait()
    originals = {id(actual[key]): tensor for key, tensor in edited.items()}
    return tree_map_only(Tensor, lambda t: originals.get(id(t), t), result), edits


def _run_whole(call: Call) -> Any:
    result, edits = _compute(call)
    for operand, values in edits:
        with operand.tensor.source.editing():
            if operand.tensor.source.is_written_here:
                operand.write(values)
    return result


def _pieces(call: Call, target: Tensor) -> Iterator[Call]:
    if target.numel() <= masters.PIECE_COUNT:
        yield call
        return
    dim = max(range(target.ndim), key=lambda dim: target.stride(dim) * (target.shape[dim] > 1))
    size = target.shape[dim]
    step = max(masters.PIECE_COUNT * size // target.numel(), 1)
    for start in range(0, size, step):
        cut = dim, start, min(step, size - start)
        piece = call.with_tensors(lambda t, c=cut: t.expand_as(target).narrow(*c) if t.ndim else t)
        part = piece.written()[0]
        yield from _pieces(piece, part) if part.numel() < target.numel() else [piece]


def _run_in_pieces(call: Call, target: Tensor) -> None:
    """An operation in place that treats each element alone needs no copy of the whole."""
    with ExitStack() as stack:
        if isinstance(target, Stored):
            for tensor in call.tensors():
                if isinstance(tensor, Stored):
                    tensor.source.settle()
            stack.enter_context(target.source.editing())
            if not target.source.is_written_here:
                return
        for piece in _pieces(call, target):
            for operand, values in _compute(piece)[1]:
                operand.write(values)


def _on_few_rows(call: Call) -> Call:
    """So that indexing a large table costs what it touches."""
    table, *rest = call.args
    if call.name in _BY_INDICES and len(rest[0]) and rest[0][0] is not None:
        index = rest[0][0]
    elif call.name in _BY_DIMENSION and rest[0] == 0:
        index = rest[1]
    else:
        return call
    is_table = isinstance(table, Stored) and table.ndim and table.is_whole()
    if not (is_table and index.numel() and index.dtype in (torch.int32, torch.int64)):
        return call
    least = -len(table) * (call.name in _BY_INDICES)
    if not least <= index.min() <= index.max() < len(table):  # torch then reports it.
        return call
    rows, compact = (index % len(table)).unique(return_inverse=True)
    if len(rows) * (table.stride(0) + _ROW_COST) > table.numel():
        return call
    changed = [[compact, *rest[0][1:]]] if call.name in _BY_INDICES else [0, compact]
    return replace(call, args=(table, *changed, *rest[len(changed) :]), rows=rows.tolist())


def _gradient_shortcut(call: Call) -> Any:
    """torch's own clipping then reads and rounds nothing. None if it does not apply."""
    grad, *rest = tree_leaves(call.args)
    if not (isinstance(grad, Stored) and isinstance(grad.source, GradientSource)):
        return None
    gradients, record = grad.source.gradients, grad.source.record
    if not grad.is_whole() or set(call.kwargs.values()) - {None, torch.float32}:
        return None
    is_norm = call.name == "linalg_vector_norm" or call.func._opname == "_foreach_norm"
    if is_norm and rest in ([], [2]):
        dtype = call.kwargs.get("dtype") or grad.dtype
        return torch.tensor(gradients.norm(record), dtype=dtype, device=grad.device)
    if call.name == "mul_" and (not isinstance(rest[0], Tensor) or rest[0].ndim == 0):
        gradients.check_reduced(record)
        gradients.multiply([record], float(rest[0]))
        return grad
    if call.name == "zero_":
        gradients.zero(record)
        return grad
    return None


def _split_foreach(call: Call) -> Iterator[Call]:
    """So that only one tensor's values are at hand at a time."""
    func, args = call.func, call.args
    if call.name.startswith("addc") and isinstance(args[-1], Tensor):
        func, args = func.overloadpacket.ScalarList, (*args[:-1], args[-1].tolist())
    for i in range(len(args[0])):
        yield Call(
            func, tuple(a[i : i + 1] if isinstance(a, list) else a for a in args), call.kwargs
        )


def _run_one(call: Call) -> Any:
    is_foreach = call.func._opname.startswith(_FOREACH)
    stored = [tensor for tensor in call.tensors() if isinstance(tensor, Stored)]
    if not stored:
        return call.func(*call.args, **call.kwargs)
    written = call.written()
    if torch.is_grad_enabled() and any(t.requires_grad for t in written if isinstance(t, Stored)):
        raise RuntimeError(
            "a leaf Variable that requires grad is being used in an in-place operation."
        )
    is_pointwise = is_foreach or call.name in _POINTWISE or torch.Tag.pointwise in call.func.tags
    if (result := _gradient_shortcut(call)) is not None:
        result = [result] if is_foreach else result
    elif is_pointwise and call.name.endswith("_") and len(written) == 1:
        _run_in_pieces(call, result := written[0])
    else:
        result = _run_whole(_on_few_rows(call))
    if written or stored[0].source.compute_device.type == "cpu":
        return result
    return tree_map_only(Tensor, lambda tensor: _number_for_any_device(tensor, stored), result)


def _number_for_any_device(result: Tensor, stored: Sequence[Stored]) -> Tensor:
    if result.ndim or not result.is_cpu or not all(tensor.ndim for tensor in stored):
        return result
    if any(tensor.requires_grad for tensor in stored):
        return result  # `TrackedView` moves it, where autograd sees that.
    number: Tensor = as_scalar(result.to(stored[0].source.compute_device))
    return number


def _unscale(grads: Sequence[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    """GradScaler's operation, in those that read and round nothing."""
    for grad in grads:
        if not math.isfinite(torch.linalg.vector_norm(grad, dtype=torch.float32)):
            found_inf.fill_(1)
        grad.mul_(float(factor))


def run(call: Call) -> Any:
    if call.name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale(*call.args)
    if not call.func._opname.startswith(_FOREACH):
        return _run_one(call)
    results = [_run_one(each) for each in _split_foreach(call)]
    return None if call.written() else [result[0] for result in results]
