"""Pinning RAM where the driver limits it for all users together, as it does under WSL2."""

from __future__ import annotations

from collections import deque
from typing import ClassVar

from fastoffload import _native
from fastoffload._sizes import MIB

SPARE_NBYTES = 256 * MIB  # torch pins memory too, even to read one number from the GPU.


class Pinner:
    """Pins pools until the driver refuses one, and then leaves some pinned memory to torch."""

    any_refused: ClassVar[bool] = False  # In this process.

    def __init__(self) -> None:
        self._is_refused = False
        self._latest: deque[tuple[_native.Pool, int]] | None = deque()

    def pin(self, pool: _native.Pool) -> None:
        if self._is_refused:
            return
        nbytes = _native.pin_pool(pool)
        if not nbytes:
            self._is_refused = Pinner.any_refused = True
            while self._latest:
                _native.unpin_pool(self._latest.pop()[0])
        elif self._latest is not None:
            self._latest.append((pool, nbytes))
            while sum(size for _, size in self._latest) - self._latest[0][1] >= SPARE_NBYTES:
                self._latest.popleft()

    def settle(self) -> None:
        """Copies may be in flight from here on, so what is pinned must stay so."""
        self._latest = None
