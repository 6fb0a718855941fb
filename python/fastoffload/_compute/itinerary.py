"""Guessing which blocks come next. Layers are skipped, repeated and tied, so it is only a hint."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fastoffload._compute import scope

_NONE = -1
_HORIZON = 16


class _Visit(NamedTuple):
    """A tied embedding is followed by one block at the start of a pass and by another at its end,
    so a visit is known by the block before it and by the kind of pass too."""

    previous: int
    block: int
    backward: bool
    grad_enabled: bool


_START = _Visit(_NONE, _NONE, False, False)


class Itinerary:
    """Expects each visit to be followed by what followed it last time, or else by its neighbour."""

    def __init__(self, blocks: Sequence[int]) -> None:
        self._after = dict(zip([_NONE, *blocks], blocks, strict=False))
        self._before = dict(zip(blocks[1:], blocks, strict=False))
        self._learned: dict[_Visit, _Visit] = {}
        self._here = _START

    def visit(self, block: int) -> bool:
        """False if this is where the pass already was."""
        backward = scope.in_backward()
        if (block, backward) == (self._here.block, self._here.backward):
            return False
        self._go(
            _Visit(self._here.block, block, backward, torch.is_grad_enabled() and not backward)
        )
        return True

    def restart(self) -> None:
        """The weights are about to change, so nothing past this point is worth fetching."""
        self._go(_START)

    def ahead(self) -> Iterator[int]:
        visit = self._here
        for _ in range(_HORIZON):
            neighbour = (self._before if visit.backward else self._after).get(visit.block, _NONE)
            visit = self._learned.get(visit) or visit._replace(
                previous=visit.block, block=neighbour
            )
            if visit.block == _NONE:
                return
            yield visit.block

    def _go(self, visit: _Visit) -> None:
        if visit != self._here:
            self._learned[self._here] = visit
        self._here = visit
