"""The engine's arrays as streams. No other file of this package looks inside the engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from fastoffload import _native
from fastoffload._engine.engine import Engine
from fastoffload._files import sources
from fastoffload._files.jobs import scratch
from fastoffload._files.sources import Read, Source, Write
from fastoffload._optim.loss_scale import LossScale
from fastoffload._optim.optimizer import OffloadOptimizer
from fastoffload._params.guard import link_of
from fastoffload._planning.layout import ALIGNMENT, STATE, Array
from fastoffload._store.record import Place, Record
from fastoffload._store.swap_mapping import naming


@dataclass(frozen=True, slots=True)
class Param:
    """A parameter that an engine has."""

    engine: Engine
    record: Record

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def dtype(self) -> torch.dtype:
        return self.record.dtype

    @property
    def shape(self) -> torch.Size:
        return self.record.shape

    @property
    def is_trained(self) -> bool:
        """By any rank."""
        return self.record.is_trained

    @property
    def is_mine(self) -> bool:
        """This rank writes its weight and, if it is trained, holds its state."""
        return self.engine.writes(self.record)

    @property
    def state_nbytes(self) -> int:
        return sum(map(self.engine.plan.tensors[self.record.index].nbytes, STATE))

    def has(self, array: Array) -> bool:
        """On this rank."""
        return array in self.record.places

    def _settled(self, array: Array) -> Place:
        """Waits for the array. If it is in swap, readies that for direct transfers."""
        self.engine.settle(self.record, array)
        self.engine.pipeline.wait([self.record.index])
        place = self.record.places[array]
        if place.swap is not None:
            self.engine.pipeline.leave_views()
        return place

    def source(self, array: Array) -> Source:
        def open_() -> Read:
            self.engine.check_savable(self.record, array)
            if array is Array.LOW and self.engine.edits.are_open(self.record):
                low = self.engine.edits.low_half(self.record)
                self.engine.pipeline.leave_views()
                return sources.reader(low)
            place = self._settled(array)
            if place.swap is None:
                return sources.reader(place.tensor)
            return _swap_reader(place.swap, place.address, self.name)

        form = self.record.places[array].tensor
        return Source(form.dtype, form.shape, open_)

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
    link = link_of(tensor)
    return Param(link.engine, link.record) if link and link.array is Array.WEIGHT else None


def source_of(tensor: Tensor) -> Source:
    param = param_of(tensor)
    if param is None:
        return sources.from_tensor(tensor)
    with DisableTorchFunctionSubclass():
        if tensor.is_contiguous() and tensor.dtype == param.dtype:
            weight = param.source(Array.WEIGHT)
            return sources.window(weight, int(tensor.storage_offset()), tensor.shape)
    return sources.computed(tensor.dtype, tensor.shape, lambda: tensor.to("cpu", copy=True))


@contextmanager
def _written_directly(engine: Engine) -> Iterator[None]:
    with engine.ranks.together():
        engine.edits.settle_all()  # That goes through the page cache, which direct writes pass by.
        engine.pipeline.wait()
        engine.pipeline.read_ahead([])
        yield
        if engine.device.type == "cuda":
            torch.cuda.synchronize(engine.device)


@contextmanager
def overwriting_weights(params: Sequence[Param]) -> Iterator[None]:
    """Collective, for those of one engine. Each rank writes its own, and their low halves."""
    engine, records = params[0].engine, [param.record for param in params]
    with (
        engine.overwrite(records, "loading a checkpoint"),
        engine.loading(records, Array.WEIGHT, Array.LOW),
        _written_directly(engine),
    ):
        yield
    with DisableTorchFunctionSubclass():  # So that autograd notices a graph from before.
        torch.autograd.graph.increment_version([t for e in records for t in (e.param, e.weight)])


def loading_state(optimizer: OffloadOptimizer | None) -> AbstractContextManager[None]:
    """Around a whole load, since new weights beside the old state are no step's either."""
    return nullcontext() if optimizer is None else optimizer._engine.loading_state()


class State:
    """What an optimizer holds beside its arrays."""

    def __init__(self, optimizer: OffloadOptimizer) -> None:
        self._optimizer = optimizer
        self._engine = optimizer._engine

    def trained(self, group: dict[str, Any]) -> list[Param]:
        params = (
            Param(self._engine, record) for record in self._optimizer._records(group["params"])
        )
        return [param for param in params if param.is_trained]

    def all_trained(self) -> list[Param]:
        groups = self._optimizer.param_groups
        return list(dict.fromkeys(param for group in groups for param in self.trained(group)))

    @contextmanager
    def overwriting(self) -> Iterator[None]:
        """Collective."""
        with self._engine.ranks.together():
            self._engine.require_state()
        with _written_directly(self._engine):
            yield

    def swap_to_come(self) -> int:
        """The least that this rank will yet reserve, for moments that wait for the first step."""
        return (
            self._engine.activation_budget.swap_to_come() if self._engine.activation_budget else 0
        )

    def step(self, param: Param) -> int | None:
        """None before its first. Otherwise its arrays now hold what `optimizer.state` shows."""
        state = self._optimizer.state.get(param.record.param)
        if not state:
            return None
        self._optimizer._views.adopt(param.record, state)
        return int(state["step"])

    def note_written(self, params: Iterable[Param]) -> None:
        """Their moments can no longer be taken for the zeros of a new home."""
        for param in params:
            self._optimizer._views.as_is(param.record, 0)

    def set_steps(self, steps: dict[Param, int]) -> None:
        """After their moments were written. All others start again from zeros."""
        self._optimizer.state.clear()
        for param, step in steps.items():
            self._optimizer.state[param.record.param] = self._optimizer._views.as_is(
                param.record, step
            )

    @property
    def loss_scale(self) -> LossScale | None:
        return self._optimizer._loss_scale

    def set_loss_scale(self, saved: LossScale | None) -> None:
        if self.loss_scale and saved:
            self._optimizer._loss_scale = saved
