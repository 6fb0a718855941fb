"""The core's pipeline, and the rule for touching a home behind its back."""

from __future__ import annotations

import os
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple

import torch

from fastoffload import _native
from fastoffload._engine import masters
from fastoffload._engine.entry import Entry, Home
from fastoffload._engine.homes import Homes
from fastoffload._engine.ranks import Ranks
from fastoffload._engine.stalls import Stalls
from fastoffload._engine.swap_views import SwapViews
from fastoffload._planning.layout import STATE, Array, Tier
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


def _place(home: Home) -> tuple[object, ...]:
    return home.tier, home.node, home.tensor if home.swap is None else (home.swap, home.address)


def _describe(entry: Entry) -> tuple[object, ...]:
    code = masters.DTYPE_CODES.get(entry.dtype, masters.BYTES_CODE)
    count = entry.weight.nbytes if code == masters.BYTES_CODE else entry.weight.numel()
    homes = dict(entry.homes)
    if not homes.keys() >= {Array.EXP_AVG, Array.GRAD}:  # The core takes state whole or not at all.
        homes = {array: home for array, home in homes.items() if array not in STATE}
    return (code, count, *(home and _place(home) for home in map(homes.get, Array)))


def _uses_swap(entries: Sequence[Entry]) -> bool:
    return any(home.tier is Tier.SWAP for entry in entries for home in entry.homes.values())


def _finish(handle: _native.Pipeline, pid: int) -> None:
    """Other ranks may yet read what this one is updating, after its script has ended."""
    if pid == os.getpid():
        with suppress(EngineError):
            _native.wait(handle)


def _indices(entries: Iterable[Entry]) -> list[int]:
    return [entry.index for entry in entries]


def compute_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device.index) if device.type == "cuda" else None


@cache
def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Pipeline:
    def __init__(
        self,
        entries: Sequence[Entry],
        homes: Homes,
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
        self.uses_swap = _uses_swap(entries)
        self._views = SwapViews()
        self._changing: frozenset[Entry] = frozenset()
        # The handle keeps the homes and what is lent to it alive. None of that may lead back to
        # the engine: the collector cannot see through the handle.
        self._handle = _native.create_pipeline(
            [_describe(entry) for entry in entries],
            tuple(entry.name.encode(errors="replace") for entry in entries),
            homes.workers,
            homes.device,
            homes.staging,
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
        self._views = SwapViews()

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

    def rehome(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            _native.rehome(self._submitting(), entry.index, _describe(entry))
        self.uses_swap |= _uses_swap(entries)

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

    def stream_at_present(self) -> torch.cuda.Stream | None:
        """One that ends where the compute stream does now, until the next call."""
        if (compute := self._stream()) is None:
            return None
        _idle_stream(self.device).wait_stream(compute)
        return _idle_stream(self.device)

    def fetch(self, entries: Sequence[Entry], slots: Sequence[Memory]) -> None:
        _native.fetch(self._submitting(), _indices(entries), slots, self._stream())

    def put_weight(self, entries: Sequence[Entry], slots: Sequence[Memory]) -> None:
        _native.put_weight(self._submitting(), _indices(entries), slots, self._stream())

    def check_out(self, entry: Entry, first: int, count: int, to: Mapping[Array, Memory]) -> None:
        piece = first, count, *map(to.get, Array)
        _native.check_out(self._submitting(), (entry.index,), (piece,), self._stream())

    def check_in(self, entry: Entry, first: int, count: int, at: Mapping[Array, Memory]) -> None:
        piece = first, count, *map(at.get, Array)
        _native.check_in(self._submitting(), (entry.index,), (piece,), self._stream())

    def publish(self, entries: Sequence[Entry]) -> None:
        _native.publish(self._submitting(), _indices(entries))

    def follow(self, entries: Sequence[Entry], writers: Sequence[int]) -> None:
        _native.follow(self._submitting(), _indices(entries), writers)

    def put_grads(self, grads: Mapping[Entry, torch.Tensor], *, accumulate: bool) -> None:
        send = _native.add_grads if accumulate else _native.put_grads
        send(self._submitting(), _indices(grads), list(grads.values()), self._stream())

    def measure_grads(self, entries: Sequence[Entry]) -> None:
        _native.measure_grads(self._submitting(), _indices(entries), self._stream())

    def read_ahead(self, entries: Sequence[Entry]) -> None:
        if self.uses_swap:
            _native.read_ahead(self._submitting(), _indices(entries))

    def update(
        self, entries: Sequence[Entry], steps: Sequence[AdamStep], after: torch.cuda.Stream | None
    ) -> None:
        _native.update(self._submitting(), _indices(entries), steps, after)

    def wait(self, indices: Sequence[int] | None = None) -> None:
        _native.wait(self._handle, indices)

    def is_busy(self, index: int) -> bool:
        return _native.is_busy(self._handle, index)

    def grad_sum_squares(self, entry: Entry) -> float:
        return _native.grad_sum_squares(self._handle, entry.index)

    def traffic(self) -> tuple[int, int, int, int]:
        return _native.traffic(self._handle)

    def span_source(self) -> Callable[[bool], tuple[bytes, int]]:
        return partial(_native.take_spans, self._handle)

    @contextmanager
    def changing(self, entries: Sequence[Entry]) -> Iterator[None]:
        """In this block, the ranks that own these weights may be writing them."""
        outer, self._changing = self._changing, self._changing.union(entries)
        try:
            yield
        finally:
            self._changing = outer

    def claim(self, entry: Entry, array: Array, *, only_to_read: bool = False) -> torch.Tensor:
        """The home's tensor, safe to use until the next submission."""
        home = entry.homes[array]
        if home.swap is None:
            self.wait([entry.index])
            return home.tensor
        self.wait()  # The page cache reads around what is touched, and direct I/O goes past it.
        is_foreign = array is Array.WEIGHT and entry.owner != self._rank
        with self._failing_for_good():
            self._views.enter(
                entry,
                home,
                verify=not (is_foreign and entry in self._changing),
                may_write=not (only_to_read or is_foreign),
            )
        return home.tensor

    def note_filled(self, entry: Entry, array: Array) -> None:
        """Of a new home, written without a claim."""
        if entry.homes[array].swap is not None:
            self._views.enter(entry, entry.homes[array], verify=False, may_write=True)

    @contextmanager
    def edit(self, entry: Entry, array: Array) -> Iterator[torch.Tensor]:
        """As `claim`, for writing."""
        tensor = self.claim(entry, array)
        if array in STATE and entry.homes[array].tier is Tier.SWAP:
            _native.read_ahead(self._handle, [])
        yield tensor
