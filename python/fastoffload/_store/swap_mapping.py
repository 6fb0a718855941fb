"""Swapped arrays as torch touches them: through a mapping, past the core and its checksums.

An array is verified before it is first touched. One that may have been written is summed anew
before the core next uses the file.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastoffload import _native
from fastoffload._planning.layout import ALIGNMENT, round_up
from fastoffload._sizes import MIB
from fastoffload._store.record import Place, Record
from fastoffload.errors import EngineError

_PIECE_NBYTES = 64 * MIB  # Ctrl-C is heard between pieces.


@contextmanager
def naming(name: str) -> Iterator[None]:
    """As the pipeline names the parameter in its own errors."""
    try:
        yield
    except EngineError as error:
        raise EngineError(f"{name}: {error}") from None


def _scan(scan: Callable[[_native.Swap, int, int], None], record: Record, place: Place) -> None:
    if place.swap is None:
        return
    nbytes = round_up(place.tensor.nbytes, ALIGNMENT)
    with naming(record.name):
        for start in range(0, nbytes, _PIECE_NBYTES):
            scan(place.swap, min(nbytes - start, _PIECE_NBYTES), place.address + start)


def seal(record: Record, place: Place) -> None:
    """Vouch for what has been written to `home`, if that is in swap."""
    _scan(_native.seal_swap_view, record, place)


class SwapMappings:
    def __init__(self) -> None:
        self._trusted: set[tuple[_native.Swap, int]] = set()
        self._unsealed: dict[tuple[_native.Swap, int], tuple[Record, Place]] = {}
        self._swaps: set[_native.Swap] = set()
        self._lock = threading.RLock()  # Autograd has a thread for the GPU and one for the CPU.

    def __bool__(self) -> bool:
        return bool(self._swaps)

    def enter(self, record: Record, place: Place, *, verify: bool, may_write: bool) -> None:
        assert place.swap is not None
        key = place.swap, place.address
        with self._lock:
            self._swaps.add(place.swap)
            if verify and key not in self._trusted:
                _scan(_native.verify_swap_view, record, place)
            self._trusted.add(key)
            if may_write:
                self._unsealed[key] = record, place

    def leave(self) -> None:
        """Write out and drop all that was touched. After an interrupt, it can be called again."""
        with self._lock:
            for key, (record, place) in list(self._unsealed.items()):
                seal(record, place)
                del self._unsealed[key]
            self._trusted.clear()
            for swap in list(self._swaps):
                _native.sync_swap_view(swap)
                self._swaps.remove(swap)
