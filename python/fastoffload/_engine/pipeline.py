"""The core's pipeline, and the rule for touching a home behind its back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fastoffload import _native
from fastoffload._engine import masters
from fastoffload._engine.entry import Entry
from fastoffload._engine.homes import Homes
from fastoffload._planning.layout import STATE, Array, Tier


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
    homes = (entry.homes.get(array) for array in Array)
    return (code, count, *(home and (home.tier, home.node, home.address) for home in homes))


def _indices(entries: Sequence[Entry]) -> list[int]:
    return [entry.index for entry in entries]


class Pipeline:
    def __init__(
        self, entries: Sequence[Entry], homes: Homes, device: torch.device, isa: int
    ) -> None:
        self.device = device
        self._swap = homes.swap
        self._view_touched = homes.swap is not None
        # Outlives the core's last access, whatever order the collector frees the rest in. Nothing
        # in it may lead back to the engine: the collector cannot see through the handle.
        self._borrowed: list[object] = [home for entry in entries for home in entry.homes.values()]
        self._handle = _native.create_pipeline(
            [_describe(entry) for entry in entries],
            homes.workers,
            homes.device,
            homes.swap,
            homes.staging,
            isa,
            self._borrowed,
        )

    def borrow(self, container: object) -> None:
        """Keep `container`, of device buffers named in calls, until the core has stopped."""
        self._borrowed.append(container)

    def _submitting(self) -> _native.Pipeline:
        if self._view_touched and self._swap is not None:
            _native.sync_swap_view(self._swap)
            self._view_touched = False
        return self._handle

    def _stream(self) -> int:
        return (
            torch.cuda.current_stream(self.device).cuda_stream if self.device.type == "cuda" else 0
        )

    def fetch(self, entries: Sequence[Entry], addresses: Sequence[int]) -> None:
        _native.fetch(self._submitting(), _indices(entries), addresses, self._stream())

    def put_grad(self, entry: Entry, grad: torch.Tensor, *, accumulate: bool) -> None:
        _native.send_grad(
            self._submitting(), entry.index, grad.data_ptr(), accumulate, self._stream()
        )

    def measure_grad(self, entry: Entry) -> None:
        _native.send_grad(self._submitting(), entry.index, 0, False, self._stream())

    def read_ahead(self, entries: Sequence[Entry]) -> None:
        if self._swap is not None:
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
        if home.tier is Tier.SWAP:
            # The page cache reads around what is touched, and direct I/O goes past it.
            self.wait()
            self._view_touched = True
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
