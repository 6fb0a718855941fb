"""The core's pipeline, and the rule for touching a home behind its back."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

from fastoffload import _native
from fastoffload._engine import masters
from fastoffload._engine.entry import Entry
from fastoffload._engine.homes import Homes
from fastoffload._engine.stalls import Stalls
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


def _describe(entry: Entry) -> tuple[object, ...]:
    code = masters.DTYPE_CODES.get(entry.dtype, masters.BYTES_CODE)
    count = entry.weight.nbytes if code == masters.BYTES_CODE else entry.weight.numel()
    homes = dict(entry.homes)
    if Array.EXP_AVG not in homes:  # The core takes state whole or not at all.
        homes.pop(Array.LOW, None)
    places = (h and (h.tier, h.node, h.address, h.swap) for h in map(homes.get, Array))
    return (code, count, *places)


def _uses_swap(entries: Sequence[Entry]) -> bool:
    return any(home.tier is Tier.SWAP for entry in entries for home in entry.homes.values())


def _finish(handle: _native.Pipeline, pid: int) -> None:
    """Other ranks may yet read what this one is updating, after its script has ended."""
    if pid == os.getpid():
        with suppress(EngineError):
            _native.wait(handle)


def _indices(entries: Sequence[Entry]) -> list[int]:
    return [entry.index for entry in entries]


class Pipeline:
    def __init__(
        self,
        entries: Sequence[Entry],
        homes: Homes,
        device: torch.device,
        isa: int,
        membership: tuple[_native.Pool, int, int] | None = None,
    ) -> None:
        """`membership` is the commons, this rank's place on its machine, and their number."""
        self.device = device
        self.stalls = Stalls()
        self.shares_weights = membership is not None
        self._uses_swap = _uses_swap(entries)
        self._touched_views: set[_native.Swap] = set()
        # Outlives the core's last access, whatever order the collector frees the rest in. Nothing
        # in it may lead back to the engine: the collector cannot see through the handle.
        self._borrowed: list[object] = [entry.homes for entry in entries]
        self._handle = _native.create_pipeline(
            [_describe(entry) for entry in entries],
            homes.workers,
            homes.device,
            homes.staging,
            isa,
            self._borrowed,
            *filter(None, [membership]),
        )
        if membership:
            weakref.finalize(self, _finish, self._handle, os.getpid())

    def borrow(self, container: object) -> None:
        """Keep `container`, of device buffers named in calls, until the core has stopped."""
        self._borrowed.append(container)

    @contextmanager
    def lending(self, container: object) -> Iterator[None]:
        """As `borrow`, for a block that waits for its own calls unless it raises."""
        self.borrow(container)
        yield
        self._borrowed[:] = [each for each in self._borrowed if each is not container]

    def rehome(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            _native.rehome(self._submitting(), entry.index, _describe(entry))
        self._uses_swap = _uses_swap(entries)

    def leave_views(self) -> None:
        """Write out and drop what was touched of swap files through their mappings."""
        for swap in list(self._touched_views):
            _native.sync_swap_view(swap)
            self._touched_views.remove(swap)

    def _submitting(self) -> _native.Pipeline:
        if self._touched_views:
            self.leave_views()
        return self._handle

    def _stream(self) -> int:
        return (
            torch.cuda.current_stream(self.device).cuda_stream if self.device.type == "cuda" else 0
        )

    def fetch(self, entries: Sequence[Entry], addresses: Sequence[int]) -> None:
        _native.fetch(self._submitting(), _indices(entries), addresses, self._stream())

    def put_weight(self, entries: Sequence[Entry], addresses: Sequence[int]) -> None:
        _native.put_weight(self._submitting(), _indices(entries), addresses, self._stream())

    def publish(self, entries: Sequence[Entry]) -> None:
        _native.publish(self._submitting(), _indices(entries))

    def follow(self, entries: Sequence[Entry], writers: Sequence[int]) -> None:
        _native.follow(self._submitting(), _indices(entries), writers)

    def put_grad(self, entry: Entry, grad: torch.Tensor, *, accumulate: bool) -> None:
        _native.send_grad(
            self._submitting(), entry.index, grad.data_ptr(), accumulate, self._stream()
        )

    def measure_grad(self, entry: Entry) -> None:
        _native.send_grad(self._submitting(), entry.index, 0, False, self._stream())

    def read_ahead(self, entries: Sequence[Entry]) -> None:
        if self._uses_swap:
            _native.read_ahead(self._submitting(), _indices(entries))

    def update(self, entries: Sequence[Entry], steps: Sequence[AdamStep]) -> None:
        _native.update(self._submitting(), _indices(entries), steps, self._stream())

    def wait(self, indices: Sequence[int] | None = None) -> None:
        _native.wait(self._handle, indices)

    def is_busy(self, index: int) -> bool:
        return _native.is_busy(self._handle, index)

    def grad_sum_squares(self, entry: Entry) -> float:
        return _native.grad_sum_squares(self._handle, entry.index)

    def traffic(self) -> tuple[int, int, int, int]:
        return _native.traffic(self._handle)

    def claim(self, entry: Entry, array: Array) -> torch.Tensor:
        """The home's tensor, safe to read until the next submission."""
        home = entry.homes[array]
        if home.swap is not None:
            # The page cache reads around what is touched, and direct I/O goes past it.
            self.wait()
            self._touched_views.add(home.swap)
        else:
            self.wait([entry.index])
        return home.tensor

    @contextmanager
    def edit(self, entry: Entry, array: Array) -> Iterator[torch.Tensor]:
        """As `claim`, for writing. Only the weights that change lose their low halves."""
        tensor = self.claim(entry, array)
        if array in STATE and entry.homes[array].tier is Tier.SWAP:
            _native.read_ahead(self._handle, [])
        if array is not Array.WEIGHT or entry.low is None:
            yield tensor
            return
        before = tensor.to("cpu", copy=True)
        try:
            yield tensor
        finally:
            with self.edit(entry, Array.LOW) as low:
                for old, new, rest in masters.pieces(before, tensor, low):
                    rest.masked_fill_((old != new.cpu()).to(rest.device), 0)
