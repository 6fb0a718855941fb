"""Swapped arrays as torch touches them: through a mapping, past the core and its checksums.

A piece is verified before it is first touched. One that may have been written is summed anew before
the core next uses the file.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fastoffload import _native
from fastoffload._planning.layout import ALIGNMENT, round_up
from fastoffload._sizes import MIB
from fastoffload._store.record import Place
from fastoffload.errors import EngineError

WHOLE = slice(None)
_PIECE_NBYTES = MIB


@contextmanager
def naming(name: str) -> Iterator[None]:
    """As the pipeline names the parameter in its own errors."""
    try:
        yield
    except EngineError as error:
        raise EngineError(f"{name}: {error}") from None


class _Piece(NamedTuple):
    swap: _native.Swap
    nbytes: int
    offset: int


def _pieces(place: Place, span: slice) -> Iterator[_Piece]:
    if place.swap is None:
        return
    start, stop, _ = span.indices(place.tensor.numel())
    itemsize, end = place.tensor.itemsize, round_up(place.tensor.nbytes, ALIGNMENT)
    first = start * itemsize // _PIECE_NBYTES * _PIECE_NBYTES
    for offset in range(first, stop * itemsize, _PIECE_NBYTES):
        yield _Piece(place.swap, min(end - offset, _PIECE_NBYTES), place.address + offset)


def seal(name: str, place: Place) -> None:
    """Vouch for what has been written to `place`, if that is in swap."""
    with naming(name):
        for piece in _pieces(place, WHOLE):
            _native.seal_swap_view(*piece)


class SwapMappings:
    def __init__(self) -> None:
        self.swaps: set[_native.Swap] = set()  # Those that have been touched.
        self._trusted: set[_Piece] = set()
        self._unsealed: dict[_Piece, str] = {}
        self._lock = threading.RLock()  # Autograd has a thread for the GPU and one for the CPU.

    @property
    def nbytes(self) -> int:
        """The most that the mappings hold of RAM."""
        return len(self._trusted) * _PIECE_NBYTES

    def enter(self, name: str, place: Place, span: slice, *, verify: bool, write: bool) -> None:
        with self._lock, naming(name):
            for piece in _pieces(place, span):
                self.swaps.add(piece.swap)
                if verify and piece not in self._trusted:
                    _native.verify_swap_view(*piece)
                self._trusted.add(piece)
                if write:
                    self._unsealed[piece] = name

    def leave(self) -> None:
        """Write out and drop all that was touched. After an interrupt, it can be called again."""
        with self._lock:
            for piece, name in list(self._unsealed.items()):
                with naming(name):
                    _native.seal_swap_view(*piece)
                del self._unsealed[piece]
            self._trusted.clear()
            for swap in list(self.swaps):
                _native.sync_swap_view(swap)
                self.swaps.remove(swap)
