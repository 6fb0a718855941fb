"""The parameters of one model: what each hands out for its values and for its gradient."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from threading import get_ident
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils.hooks import RemovableHandle

from fastoffload._compute import microbatch_checks, microbatch_threads, scope
from fastoffload._compute.blocks import Blocks
from fastoffload._compute.bundles import Bundle, Bundles, have_history
from fastoffload._grads.gradients import Gradients, GradientSink
from fastoffload._params.device_weight import DeviceWeight
from fastoffload._params.exports import Exports
from fastoffload._params.offloaded_parameter import Link, attach, detach, follow
from fastoffload._params.sources import (
    DetachedSource,
    GradientSource,
    Source,
    WeightSource,
    copy_of,
    gradient_dtype,
)
from fastoffload._params.view import TrackedView, View
from fastoffload._planning.arrays import Array
from fastoffload._store import masters
from fastoffload._store.record import Record
from fastoffload._store.store import Store
from fastoffload._store.swap_mapping import WHOLE
from fastoffload._system.autograd import backward_id, call_unseen, in_backward
from fastoffload.errors import FastOffloadError, UnsupportedError

_own_grad = Tensor.grad  # Autograd's, behind the property of that name.


def _describe(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{dtype} {list(shape)}"


def _same_bits(first: Tensor, second: Tensor) -> bool:
    pairs = ([p.cpu().contiguous() for p in pair] for pair in masters.pieces(first, second))
    return all(a.view(torch.uint8).equal(b.view(torch.uint8)) for a, b in pairs)


def _memory_of(value: Tensor) -> Tensor | None:
    """What torch would share with a parameter that is given `value`, if the engine can watch it."""
    memory = value.detach()
    if isinstance(memory, View) and isinstance(memory.source, DetachedSource):
        memory = memory.exported()
    return memory if type(memory) is Tensor and memory.is_contiguous() else None


class _DirectGradient:
    """A hook on the parameter, which autograd does reach if a custom Function was given it."""

    def __init__(self, owner: "Parameters", index: int) -> None:
        self._owner, self._index = weakref.ref(owner), index

    def __call__(self, param: Tensor) -> None:
        with DisableTorchFunctionSubclass():
            grad = _own_grad.__get__(param)  # type: ignore[union-attr]
            _own_grad.__set__(param, None)  # type: ignore[union-attr]
        if grad is not None and (owner := self._owner()):
            record = owner.store.records[self._index]
            dense = grad.detach().to_dense().to(owner.store.device, record.dtype).contiguous()
            owner.sink.put({record: dense})


class Releasable(Protocol):
    is_training: bool

    def release(self) -> None:
        """Take the model off the engine, for a cast or a resize outside training."""


class Parameters:
    def __init__(
        self, store: Store, blocks: Blocks, gradients: Gradients, engine: Releasable
    ) -> None:
        self.store = store
        self.blocks = blocks
        self.sink: GradientSink = gradients
        self.bundles = Bundles(blocks, store.device, self)
        self.exports = Exports(store)
        self.records = {id(record.param): record for record in store.records}
        self.check_gradient: Callable[[Record], None] | None = None  # Before each use of `.grad`.
        self._gradients = gradients
        self.engine = engine
        self._links = {record: Link(self, record) for record in store.records}
        # For as long as user code holds a view of one.
        self._sources: weakref.WeakValueDictionary[tuple[Record, Array, torch.dtype], Source]
        self._sources = weakref.WeakValueDictionary()
        self._hooks: list[RemovableHandle] = []

    def adopt(self) -> None:
        for record, link in self._links.items():
            param = record.param
            param.grad = None
            if param.is_floating_point():  # A frozen one may thaw.
                requires_grad, param.requires_grad = param.requires_grad, True
                hook = _DirectGradient(self, record.index)
                self._hooks.append(param.register_post_accumulate_grad_hook(hook))
                param.requires_grad = requires_grad
            attach(link)

    # In forward and backward

    def on_device(self, record: Record) -> Tensor:
        """What stands for the parameter."""
        blocks, key = self.blocks, id(record.param)
        if self.store.integrity.half_loaded:
            self.store.integrity.check(record, Array.WEIGHT)
        if blocks.check_use:
            blocks.check_use(record)
        occasion = backward_id(), get_ident()
        if blocks.ready_for == occasion and (weight := blocks.ready.get(key)) is not None:
            return weight
        made = call_unseen(self._for_reading, self.bundles.of[record])
        # Threads may share a model that is all resident, so a table is never changed.
        blocks.ready = blocks.ready | made if blocks.ready_for == occasion else made
        blocks.ready_for = occasion
        return made[key]

    def _for_reading(self, bundle: Bundle) -> dict[int, Tensor]:
        self.blocks.enter(block := self.blocks.all[bundle[0].spec.block])
        with DisableTorchFunctionSubclass():
            learns = tuple([record.param.requires_grad for record in bundle])
        use = bundle[0], learns, microbatch_threads.current_index()
        made = block.handed.get(use)
        if made is None or have_history(made.values()):
            tracked, made = self.bundles.tracked(bundle) if any(learns) else (), {}
            for i, record in enumerate(bundle):
                weight: Any = tracked[i] if learns[i] else block.weights[record.index].detach()
                weight.__class__, weight.__dict__ = DeviceWeight, record.param.__dict__
                made[id(record.param)] = weight
            block.handed[use] = made
        return made

    def set_requires_grad(self, record: Record, requires_grad: bool = True) -> None:
        """A pass may do so to a weight that is ready."""
        with DisableTorchFunctionSubclass():
            if requires_grad != record.param.requires_grad and microbatch_threads.current():
                raise microbatch_checks.refusal("requires_grad", record.name)
            record.param.requires_grad_(requires_grad)
        self.blocks.all[record.spec.block].handed, self.blocks.ready_for = {}, None

    def put(self, grads: Mapping[Record, Tensor]) -> None:
        """From autograd. The hooks that wait for a gradient to be accumulated run after it."""
        self.sink.put(grads)
        with DisableTorchFunctionSubclass():
            tables = [record.param._post_accumulate_grad_hooks for record in grads]
        for record, hooks in zip(grads, tables, strict=True):
            for hook in list(hooks.values()) if hooks and len(hooks) > 1 else ():  # One is ours.
                if type(hook) is not _DirectGradient:
                    hook(record.param)

    # Outside them

    def _view(self, key: tuple[Record, Array, torch.dtype], device: torch.device | None) -> View:
        record, array, dtype = key
        if (source := self._sources.get(key)) is None:
            if array is Array.WEIGHT:
                source = WeightSource(self.store, record, dtype, self._check_use)
            elif array is Array.GRAD:
                source = GradientSource(self.store, record, self._gradients)
            else:
                source = Source(self.store, record, array, dtype)
            self._sources[key] = source
        return View.of(source, self.exports, device)

    def _check_use(self, record: Record) -> None:
        if self.blocks.check_use and scope.computing():
            self.blocks.check_use(record)

    def view(self, record: Record, *, in_pass: bool = False) -> View:
        """Of its weight, outside autograd."""
        if in_pass:
            return self._view((record, Array.WEIGHT, record.dtype), self.store.device)
        return self._view((record, Array.WEIGHT, record.user_dtype), None)

    def state_view(self, record: Record, array: Array) -> View:
        return self._view((record, array, record.form(record.spec.arrays[array])[0]), None)

    def tracked_view(self, record: Record) -> Tensor:
        view = self.view(record)
        if not (torch.is_grad_enabled() and record.param.requires_grad):
            return view
        if view.device != self.store.device:
            view = TrackedView.of(view.source, self.exports)
        return self.bundles.graft(record, view)

    def _detach_views(self, record: Record, array: Array) -> None:
        """Where torch would bind a new tensor: `old = p.data; p.data = new` leaves `old` alone."""
        for dtype in {record.dtype, torch.float32}:
            if (source := self._sources.get((record, array, dtype))) is not None:
                with torch.inference_mode(False):
                    values = torch.empty(record.spec.count, dtype=dtype, device=source.device)
                DetachedSource.take_over(source, copy_of(source, values))
                del self._sources[record, array, dtype]

    def _is_itself(self, value: Tensor, record: Record, array: Array) -> bool:
        """As in the last part of `p.data += x`."""
        source = value.source if isinstance(value, View) else None
        is_own = source is not None and source is self._sources.get((record, array, value.dtype))
        return value is record.param or (is_own and cast("View", value).is_whole())

    def assign(self, record: Record, value: Tensor) -> None:
        """`param.data = value`."""
        if value is record.weight:  # The store has moved it.
            follow(record)
            return
        can_show = (record.dtype, torch.float32 if record.is_narrowed else record.dtype)
        if value.shape != record.shape or value.dtype not in can_show:
            if self.engine.is_training:
                now = _describe(record.user_dtype, record.shape)
                raise UnsupportedError(
                    f"{record.name} is being trained as {now} and cannot become "
                    f"{_describe(value.dtype, value.shape)}. Make the change before training, or "
                    "after it call fastoffload.release(model) first."
                )
            self.engine.release()
            record.param.data = value
            return
        if self._is_itself(value, record, Array.WEIGHT):
            return
        self.exports.forget(record)
        self._detach_views(record, Array.WEIGHT)
        if not scope.computing() and record.user_dtype != value.dtype:
            record.user_dtype = value.dtype
            follow(record)
        target = self._view((record, Array.WEIGHT, value.dtype), None)
        # `model.cpu()` comes here with the same values, and one rank may call it alone.
        if self.store.ranks.size == 1 or not _same_bits(target.detach(), value.detach()):
            target.copy_(value.detach())
        if not scope.computing() and (memory := _memory_of(value)) is not None:
            self.exports.adopt(cast("WeightSource", target.source), memory)
        elif isinstance(other := value.detach(), View) and isinstance(other.source, WeightSource):
            self.exports.ties[record] = other.source

    def gradient(self, record: Record) -> Tensor | None:
        if self.check_gradient:
            self.check_gradient(record)
        if self._gradients.exists(record):
            return self._view((record, Array.GRAD, gradient_dtype(record)), None)
        if not in_backward():  # Module.zero_grad() will not come to the setter.
            self._drop_strays([record])
        return None

    def set_gradient(self, record: Record, value: Tensor | None) -> None:
        if value is None:
            self.zero_grad([record])
            return
        if self.check_gradient:
            self.check_gradient(record)
        if value.shape != record.shape or value.dtype not in (record.dtype, torch.float32):
            raise RuntimeError(
                f"{record.name} is {_describe(record.user_dtype, record.shape)}, so its gradient "
                f"cannot be {_describe(value.dtype, value.shape)}."
            )
        if not self._is_itself(value, record, Array.GRAD):
            self.zero_grad([record], to_replace=True)
            view = self._view((record, Array.GRAD, gradient_dtype(record)), None)
            view.copy_(value.detach().to_dense())

    def zero_grad(self, records: Sequence[Record], *, to_replace: bool = False) -> None:
        if self.check_gradient:
            for record in records:
                self.check_gradient(record)
        cleared = set(records)
        for record, array, _ in list(self._sources.data):  # type: ignore[attr-defined]
            if array is Array.GRAD and record in cleared:
                with suppress(UnsupportedError):  # A failed pass had not finished it.
                    self._detach_views(record, array)
        self._gradients.clear(records, to_replace=to_replace)
        self._drop_strays(records)

    def zero_grad_of(self, params: Iterable[Tensor]) -> None:
        """They may include parameters of other models."""
        records = []
        for param in params:
            if record := self.records.get(id(param)):
                records.append(record)
            else:
                param.grad = None
        self.zero_grad(records)

    def _drop_strays(self, records: Sequence[Record]) -> None:
        """Gradients that autograd delivered, where an interrupt came before the hook took them."""
        with DisableTorchFunctionSubclass():
            for record in records:
                _own_grad.__set__(record.param, None)  # type: ignore[union-attr]

    def _detach_all_views(self) -> None:
        """Those that user code still holds become ordinary tensors."""
        for source in list(self._sources.values()):
            values = None
            with suppress(FastOffloadError), torch.inference_mode(False):
                if source.array in source.record.places:
                    values = source.read(WHOLE, source.dtype, source.device)
                    is_shared = self.store.ranks.size > 1 and source.is_stored_as_shown
                    values = values.clone() if is_shared else values
            DetachedSource.take_over(source, values)

    def close(self) -> None:
        self._detach_all_views()
        for record in self._links:
            detach(record)
        for hook in self._hooks:
            hook.remove()
        self.bundles.close()
        vars(self).clear()
