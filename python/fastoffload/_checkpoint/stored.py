"""The store's arrays as streams. No other file of this package looks inside the store."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._files import sources
from fastoffload._files.jobs import scratch
from fastoffload._files.sources import Read, Source, Write
from fastoffload._optim.loss_scale import LossScale
from fastoffload._optim.state import holds_low_half
from fastoffload._params.offloaded_parameter import OffloadedParameter, link_of
from fastoffload._params.sources import WeightSource
from fastoffload._params.view import View
from fastoffload._planning.arrays import RULE_STATE, Array
from fastoffload._planning.layout import ALIGNMENT
from fastoffload._store.record import Place, Record
from fastoffload._store.store import Store
from fastoffload._store.swap_mapping import naming


@dataclass(frozen=True, slots=True)
class Param:
    """A parameter that an engine has."""

    store: Store
    record: Record

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def dtype(self) -> torch.dtype:
        """That its weight is stored in."""
        return self.record.dtype

    @property
    def shape(self) -> torch.Size:
        return self.record.shape

    @property
    def rule(self) -> str | None:
        """None unless some rank trains it."""
        return self.record.spec.rule

    @property
    def is_mine(self) -> bool:
        """This rank writes its weight and, if it is trained, holds its state."""
        return self.store.owns(self.record)

    @property
    def saves_low_half(self) -> bool:
        """With the optimizer's state. Otherwise the model's own files have all of its master."""
        return holds_low_half(self.record)

    @property
    def state_nbytes(self) -> int:
        """In a checkpoint."""
        return sum(map(self.record.spec.nbytes, [*RULE_STATE, *[Array.LOW] * self.saves_low_half]))

    def has(self, array: Array) -> bool:
        """On this rank."""
        return array in self.record.places

    def _settled(self, array: Array) -> Place:
        """Waits for the array. If it is in swap, readies that for direct transfers."""
        self.store.flush(self.record)
        self.store.pipeline.wait([self.record])
        place = self.record.places[array]
        if place.swap is not None:
            self.store.pipeline.leave_mappings()
        return place

    def source(self, array: Array) -> Source:
        def open_() -> Read:
            self.store.integrity.check_savable(self.record, array)
            place = self._settled(array)
            if place.swap is None:
                return sources.reader(place.tensor)
            return _swap_reader(place.swap, place.address, self.name)

        return Source(*self.record.form(self.record.spec.arrays[array]), open_)

    def value(self, dtype: torch.dtype) -> Source:
        """Its weight as that is stored, or its fp32 master."""
        weight = self.source(Array.WEIGHT)
        if dtype == self.dtype or Array.LOW not in self.record.spec.arrays:
            return sources.cast(weight, dtype)
        return sources.master(weight, self.source(Array.LOW), self.record.tiny_values)

    def writer(self, array: Array) -> Write:
        """While overwriting. A piece starts aligned, and ends so or with the array."""
        place = self._settled(array)
        if place.swap is None:
            return sources.writer(place.tensor)
        return _swap_writer(place.swap, place.address, self.name)


def _swap_reader(swap: _native.Swap, address: int, name: str) -> Read:
    def read(start: int, out: Tensor) -> None:
        offset = address + start * out.itemsize
        skipped = offset % ALIGNMENT
        is_aligned = not (skipped or out.nbytes % ALIGNMENT or out.data_ptr() % ALIGNMENT)
        buffer = out if is_aligned else scratch("swap", skipped + out.nbytes)
        with naming(name):
            _native.swap_read(swap, buffer, offset - skipped)
        if not is_aligned:
            sources.copy(out, buffer[skipped : skipped + out.nbytes])

    return read


def _swap_writer(swap: _native.Swap, address: int, name: str) -> Write:
    def write(start: int, piece: Tensor) -> None:
        offset = address + start * piece.itemsize
        if piece.nbytes % ALIGNMENT or piece.data_ptr() % ALIGNMENT:
            buffer = scratch("swap", piece.nbytes)
            sources.copy(buffer[: piece.nbytes], piece)
            buffer[piece.nbytes :] = 0
            piece = buffer
        with naming(name):
            _native.swap_write(swap, piece, offset)

    return write


def param_of(tensor: object) -> Param | None:
    """The parameter that `tensor` is, or is a view of."""
    if link := link_of(tensor):
        return Param(link.owner.store, link.record)
    if isinstance(tensor, View) and isinstance(tensor.source, WeightSource):
        return Param(tensor.source.store, tensor.source.record)
    return None


def source_of(tensor: Tensor) -> Source:
    param = param_of(tensor)
    view = tensor.as_view() if isinstance(tensor, OffloadedParameter) else tensor
    if param and view.is_contiguous() and view.dtype == cast("View", view).source.dtype:
        return sources.window(param.value(view.dtype), int(view.storage_offset()), view.shape)
    if param or isinstance(tensor, View):
        return sources.computed(tensor.dtype, tensor.shape, lambda: tensor.to("cpu", copy=True))
    return sources.from_tensor(tensor)


@contextmanager
def _written_directly(store: Store) -> Iterator[None]:
    with store.ranks.together():  # A failure that only one rank meets must end the load on all.
        store.pipeline.wait()
        store.pipeline.read_ahead([])
        store.undo.forget()
        yield
        if store.device.type == "cuda":
            torch.cuda.synchronize(store.device)


@contextmanager
def overwriting_weights(params: Sequence[Param]) -> Iterator[None]:
    """Collective, for those of one store. Each rank writes its own, and their low halves."""
    store, records = params[0].store, [param.record for param in params]
    with (
        store.changing("loading a checkpoint", records),
        store.integrity.loading(records, Array.WEIGHT, Array.LOW),
        _written_directly(store),
    ):
        yield
    store.outdate_graphs(records)


def loading_state(optimizer: OffloadOptimizer | None) -> AbstractContextManager[None]:
    """Around a whole load, since new weights beside the old state are no step's either."""
    return nullcontext() if optimizer is None else optimizer._engine.store.loading_state()


class State:
    """What an optimizer holds beside its arrays."""

    def __init__(self, optimizer: OffloadOptimizer) -> None:
        self._optimizer = optimizer
        self._engine = optimizer._engine
        self._state = optimizer._state

    def members(self, group: dict[str, Any]) -> list[Param]:
        params = filter(None, map(param_of, group["params"]))
        return [param for param in params if param.store is self._engine.store]

    def trained(self, group: dict[str, Any]) -> list[Param]:
        return [param for param in self.members(group) if param.rule]

    def all_trained(self) -> list[Param]:
        groups = self._optimizer.param_groups
        return list(dict.fromkeys(param for group in groups for param in self.trained(group)))

    def train(self, params: Iterable[Param]) -> None:
        """Give state to those that a saved run had thawed."""
        if records := [param.record for param in params if not param.rule]:
            self._engine.growth.train(records)

    @contextmanager
    def overwriting(self) -> Iterator[None]:
        """Collective."""
        store = self._engine.store
        with store.ranks.together():
            self._engine.require_state()
        with store.changing("loading the optimizer's state"), _written_directly(store):
            yield

    def swap_to_come(self) -> int:
        """The least that this rank will yet reserve, for state that waits for the first step."""
        budget = self._engine.activation_budget
        return budget.swap_to_come() if budget else 0

    def steps(self) -> dict[Param, int]:
        """Collective. Of those that have taken one. Their arrays then match `optimizer.state`."""
        params = [each for each in self.all_trained() if self._state.values.get(each.record.param)]
        counters = self._state.counters([param.record for param in params])
        return dict(zip(params, map(int, counters), strict=True))

    def note_written(self, params: Iterable[Param]) -> None:
        self._state.note_written([param.record for param in params])

    def set_steps(self, steps: dict[Param, int]) -> None:
        self._state.set_steps({param.record: step for param, step in steps.items()})

    @property
    def loss_scale(self) -> LossScale | None:
        return self._optimizer._loss_scale

    def set_loss_scale(self, saved: LossScale | None) -> None:
        if self.loss_scale and saved:
            self._optimizer._loss_scale = saved
