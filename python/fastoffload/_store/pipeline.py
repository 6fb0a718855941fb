"""The core's pipeline, and the rule for touching a home behind its back."""

from __future__ import annotations

import os
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch

from fastoffload import _native
from fastoffload._planning.layout import MOMENTS, STATE, Array, Tier
from fastoffload._ranks.world import Ranks
from fastoffload._store import masters
from fastoffload._store.allocate import Allocator
from fastoffload._store.record import Place, Record
from fastoffload._store.swap_mapping import SwapMappings
from fastoffload._system.waits import Stalls
from fastoffload.errors import EngineError


class AdamStep(NamedTuple):
    """As the C header's fo_adam."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    grad_scale: float
    step: int
    decoupled: bool


Memory = torch.Tensor | tuple[torch.Tensor, int]  # On the device, with an offset in bytes.
_CORE_ORDER = (Array.WEIGHT, Array.LOW, Array.GRAD, None, *MOMENTS)


def _place(place: Place) -> tuple[object, ...]:
    return (
        place.tier,
        place.node,
        place.tensor if place.swap is None else (place.swap, place.address),
    )


def _describe(record: Record) -> tuple[object, ...]:
    code = masters.DTYPE_CODES.get(record.dtype, masters.BYTES_CODE)
    count = record.weight.nbytes if code == masters.BYTES_CODE else record.weight.numel()
    places, rule = dict(record.places), None
    if places.keys() >= {Array.EXP_AVG, Array.GRAD}:  # The core takes state whole or not at all.
        rule = "adam_8bit" if Array.SCALES in places else "adam"
    else:
        places = {array: place for array, place in places.items() if array not in STATE}
    by_number = (array is not None and places.get(array) for array in _CORE_ORDER)
    return code, count, rule, tuple(_place(place) if place else None for place in by_number)


def _uses_swap(records: Sequence[Record]) -> bool:
    return any(place.tier is Tier.SWAP for record in records for place in record.places.values())


def _finish(handle: _native.Pipeline, pid: int) -> None:
    """Other ranks may yet read what this one is updating, after its script has ended."""
    if pid == os.getpid():
        with suppress(EngineError):
            _native.wait(handle)


def _indices(records: Iterable[Record]) -> list[int]:
    return [record.index for record in records]


def compute_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device.index) if device.type == "cuda" else None


class Pipeline:
    def __init__(
        self,
        records: Sequence[Record],
        allocator: Allocator,
        device: torch.device,
        isa: int,
        ranks: Ranks,
        commons: _native.Pool | None,
        span_capacity: int,
    ) -> None:
        self.device = device
        self.stalls = Stalls()
        self.shares_weights = commons is not None
        self._rank = ranks.rank
        self.uses_swap = _uses_swap(records)
        self._views = SwapMappings()
        self._changing: frozenset[Record] = frozenset()
        # The handle keeps the homes and what is lent to it alive. None of that may lead back to
        # the engine: the collector cannot see through the handle.
        self._handle = _native.create_pipeline(
            [_describe(record) for record in records],
            tuple(record.name.encode(errors="replace") for record in records),
            allocator.workers,
            allocator.device,
            allocator.staging,
            isa,
            span_capacity,
            commons,
            ranks.local_rank,
            ranks.local_size,
        )
        if self.shares_weights:
            weakref.finalize(self, _finish, self._handle, os.getpid())

    def close(self) -> None:
        """Let go of the homes, though an old autograd graph may keep this object."""
        _native.close_pipeline(self._handle)
        self._views = SwapMappings()

    def _abandon(self, reason: str) -> None:
        """The core takes UTF-8, and a path in `reason` may be none."""
        _native.abandon(self._handle, reason.encode(errors="replace").decode())

    @contextmanager
    def indivisible(self, what: str) -> Iterator[None]:
        """If the block raises, every later use of the pipeline does, and so do the other ranks'."""
        try:
            yield
        except BaseException as error:
            cause = "".join(traceback.format_exception_only(error)).splitlines()[0][:200]
            self._abandon(
                f"{what} broke off part way ({cause!r}), so the model can be neither trained nor "
                "saved; load it again, and resume from the last checkpoint"
            )
            raise

    @contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        """A disk that fails under a view ends the run, as it does under the core."""
        try:
            yield
        except EngineError as error:
            self._abandon(str(error))
            raise

    def rehome(self, records: Sequence[Record]) -> None:
        for record in records:
            _native.relocate(self._submitting(), record.index, _describe(record))
        self.uses_swap |= _uses_swap(records)

    def leave_views(self) -> None:
        """Write out and drop what was touched of swap files through their mappings."""
        with self._failing_for_good():
            self._views.leave()

    def _submitting(self) -> _native.Pipeline:
        if self._views:
            self.leave_views()
        return self._handle

    def _stream(self) -> torch.cuda.Stream | None:
        return compute_stream(self.device)

    def fetch(self, records: Sequence[Record], slots: Sequence[Memory]) -> None:
        _native.fetch(self._submitting(), _indices(records), slots, self._stream())

    def put_weight(self, records: Sequence[Record], slots: Sequence[Memory]) -> None:
        _native.put_weight(self._submitting(), _indices(records), slots, self._stream())

    def publish(self, records: Sequence[Record]) -> None:
        _native.publish(self._submitting(), _indices(records))

    def follow(self, records: Sequence[Record], writers: Sequence[int]) -> None:
        _native.follow(self._submitting(), _indices(records), writers)

    def put_grads(self, grads: Mapping[Record, torch.Tensor], *, accumulate: bool) -> None:
        sent, counts = list(grads.values()), [int(accumulate)] * len(grads)
        _native.put_grads(self._submitting(), _indices(grads), sent, counts, self._stream())

    def measure_grads(self, records: Sequence[Record]) -> None:
        _native.measure_grads(self._submitting(), _indices(records), self._stream())

    def read_ahead(self, records: Sequence[Record]) -> None:
        if self.uses_swap:
            _native.read_ahead(self._submitting(), _indices(records))

    def update(self, steps: Mapping[Record, AdamStep]) -> None:
        given = [((*s[:5], s.decoupled), s.grad_scale, s.step) for s in steps.values()]
        with self.stalls.on("gpu_update"):
            _native.update(self._submitting(), _indices(steps), given, self._stream())

    def wait(self, indices: Sequence[int] | None = None) -> None:
        _native.wait(self._handle, indices)

    def is_busy(self, index: int) -> bool:
        return _native.is_busy(self._handle, index)

    def grad_sum_squares(self, records: Sequence[Record]) -> list[float]:
        return _native.grad_sum_squares(self._handle, _indices(records))

    def traffic(self) -> tuple[int, int, int, int]:
        return _native.traffic(self._handle)

    def span_source(self) -> Callable[[bool], tuple[bytes, int]]:
        return partial(_native.take_spans, self._handle)

    @contextmanager
    def changing(self, records: Sequence[Record]) -> Iterator[None]:
        """In this block, the ranks that own these weights may be writing them."""
        outer, self._changing = self._changing, self._changing.union(records)
        try:
            yield
        finally:
            self._changing = outer

    def claim(self, record: Record, array: Array, *, only_to_read: bool = False) -> torch.Tensor:
        """The home's tensor, safe to use until the next submission."""
        place = record.places[array]
        if place.swap is None:
            self.wait([record.index])
            return place.tensor
        self.wait()  # The page cache reads around what is touched, and direct I/O goes past it.
        is_foreign = array is Array.WEIGHT and record.owner != self._rank
        with self._failing_for_good():
            self._views.enter(
                record,
                place,
                verify=not (is_foreign and record in self._changing),
                may_write=not (only_to_read or is_foreign),
            )
        return place.tensor

    def note_filled(self, record: Record, array: Array) -> None:
        """Of a new home, written without a claim."""
        if record.places[array].swap is not None:
            self._views.enter(record, record.places[array], verify=False, may_write=True)

    @contextmanager
    def edit(self, record: Record, array: Array) -> Iterator[torch.Tensor]:
        """As `claim`, for writing."""
        tensor = self.claim(record, array)
        if array in STATE and record.places[array].tier is Tier.SWAP:
            _native.read_ahead(self._handle, [])
        yield tensor
