"""The core's pipeline, and the rule for touching an array behind its back."""

from __future__ import annotations

import os
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch

from fastoffload import _native
from fastoffload._dtypes import BYTES_CODE, DTYPE_CODES
from fastoffload._planning.arrays import RULE_STATE, STATE, Array, state_arrays
from fastoffload._planning.layout import Tier
from fastoffload._planning.library_rules import LIBRARY_RULES
from fastoffload._ranks.world import Ranks
from fastoffload._store.allocate import Allocator
from fastoffload._store.record import Place, Record
from fastoffload._store.swap_mapping import WHOLE, SwapMappings
from fastoffload._system.waits import Stalls
from fastoffload.errors import EngineError


class Step(NamedTuple):
    """One tensor's update, as the core takes it."""

    settings: tuple[float, ...]  # In the order that its rule lists them.
    grad_scale: float
    number: int  # Counts from 1.


def _where(place: Place) -> tuple[object, ...]:
    memory = place.tensor if place.swap is None else (place.swap, place.address)
    return place.tier, place.node, memory


def _describe(record: Record) -> tuple[object, ...]:
    code = DTYPE_CODES.get(record.dtype, BYTES_CODE)
    count = record.nbytes if code == BYTES_CODE else record.spec.count
    has_state = record.places.keys() >= state_arrays(record.spec.rule).keys()
    places = tuple(place and _where(place) for place in map(record.places.get, Array))
    if record.spec.rule in LIBRARY_RULES:  # The core never touches their state.
        return code, count, None, places[: RULE_STATE[0]]
    return code, count, record.spec.rule if has_state else None, places, record.updates_on_gpu


def _uses_swap(records: Sequence[Record]) -> bool:
    return any(place.tier is Tier.SWAP for record in records for place in record.places.values())


def _finish(handle: _native.Pipeline, pid: int) -> None:
    """Other ranks may yet read what this one is updating, after its script has ended."""
    if pid == os.getpid():
        with suppress(EngineError):
            _native.wait(handle)


def indices(records: Iterable[Record]) -> list[int]:
    return [record.index for record in records]


def compute_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device.index) if device.type == "cuda" else None


class Pipeline:
    def __init__(
        self,
        records: Sequence[Record],
        allocator: Allocator,
        isa: int,
        ranks: Ranks,
        commons: _native.Pool | None,
        span_capacity: int,
        stream_nbytes: int,
    ) -> None:
        self.device = allocator.torch_device
        self.stalls = Stalls()
        self.uses_swap = _uses_swap(records)
        self.mappings = SwapMappings()
        # The handle keeps the arrays and what is lent to it alive. None of that may lead back to
        # the engine: the collector cannot see through the handle.
        self.handle = _native.create_pipeline(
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
            torch.zeros(stream_nbytes, dtype=torch.uint8, device=self.device),
        )
        if stream := compute_stream(self.device):
            stream.synchronize()  # Copies into that memory wait for nothing.
        _native.divide_into_blocks(self.handle, [record.spec.block for record in records])
        if commons is not None:
            weakref.finalize(self, _finish, self.handle, os.getpid())

    def close(self) -> None:
        """Let go of the arrays, though an old autograd graph may keep this object."""
        _native.close_pipeline(self.handle)
        self.mappings = SwapMappings()

    def _abandon(self, reason: str) -> None:
        """The core takes UTF-8, and a path in `reason` may be none."""
        _native.abandon(self.handle, reason.encode(errors="replace").decode())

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
        """A disk that fails under a mapping ends the run, as it does under the core."""
        try:
            yield
        except EngineError as error:
            self._abandon(str(error))
            raise

    def leave_mappings(self) -> None:
        """Write out and drop what was touched of swap files through their mappings."""
        with self._failing_for_good():
            self.mappings.leave()

    def submitting(self) -> torch.cuda.Stream | None:
        """Before any call that gives the core work. Returns the stream that the work follows."""
        if self.mappings.swaps:
            self.leave_mappings()
        return torch.cuda.current_stream(self.device.index) if self.device.type == "cuda" else None

    def relocate(self, records: Sequence[Record]) -> None:
        self.submitting()
        for record in records:
            _native.relocate(self.handle, record.index, _describe(record))
        self.uses_swap |= _uses_swap(records)

    def fetch(self, records: Sequence[Record], buffers: Sequence[torch.Tensor]) -> None:
        _native.fetch(self.handle, indices(records), buffers, self.submitting())

    def put_weight(self, records: Sequence[Record], buffers: Sequence[torch.Tensor]) -> None:
        _native.put_weight(self.handle, indices(records), buffers, self.submitting())

    def publish(self, records: Sequence[Record]) -> None:
        self.submitting()
        _native.publish(self.handle, indices(records))

    def follow(self, records: Sequence[Record], writers: Sequence[int]) -> None:
        self.submitting()
        _native.follow(self.handle, indices(records), writers)

    def measure_grads(self, records: Sequence[Record]) -> None:
        _native.measure_grads(self.handle, indices(records), self.submitting())

    def read_ahead(self, records: Sequence[Record]) -> None:
        if self.uses_swap:
            self.submitting()
            _native.read_ahead(self.handle, indices(records))

    def update(self, records: Sequence[Record], steps: Sequence[Step]) -> None:
        _native.update(self.handle, indices(records), steps, self.submitting())

    def wait(self, records: Iterable[Record] | None = None) -> None:
        _native.wait(self.handle, None if records is None else indices(records))

    def grad_sum_squares(self, records: Sequence[Record]) -> list[float]:
        return _native.grad_sum_squares(self.handle, indices(records))

    def traffic(self) -> tuple[int, ...]:
        return _native.traffic(self.handle)

    def span_source(self) -> Callable[[bool], tuple[bytes, int]]:
        return partial(_native.take_spans, self.handle)

    def claim(
        self, record: Record, array: Array, span: slice = WHOLE, *, write: bool = False
    ) -> torch.Tensor:
        """The memory of these items of an array, flat. It is safe until the next submission."""
        place = record.places[array]
        # The page cache reads around what is touched, and direct I/O goes past it.
        self.wait([record] if place.swap is None else None)
        if place.swap is not None:
            with self._failing_for_good():
                self.mappings.enter(record.name, place, span, verify=True, write=write)
            if write and array in STATE:
                _native.read_ahead(self.handle, [])
        return place.tensor.view(-1)[span]

    def note_filled(self, record: Record, array: Array) -> None:
        """Of a new place, written without a claim."""
        self.mappings.enter(record.name, record.places[array], WHOLE, verify=False, write=True)
