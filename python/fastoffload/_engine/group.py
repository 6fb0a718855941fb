"""Running several micro-batches through a block before any goes on to the next.

Its weights are then fetched once for all, and their gradients leave as one sum, made in fp32. Each
micro-batch runs the caller's own code, and gives way when it comes to another block. The one that
is furthest behind goes next, so those that skip a layer wait for the others.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastoffload._engine import scope, turns
from fastoffload._engine.entry import Entry
from fastoffload.errors import UnsupportedError

_MISSING = object()


class _Place(NamedTuple):
    """Ordered as a micro-batch passes them."""

    phase: int  # Even in forward, odd in backward.
    progress: int  # Layers passed in this phase. A tied weight takes it round the model again.
    moves: int  # From block to block, within a layer that is split.


def _is_same(old: object, new: object) -> bool:
    return old is new or (isinstance(new, bool | int | float | str) and old == new)


class Group:
    def __init__(
        self, size: int, entries: Sequence[Entry], deliver: Callable[[Entry, Tensor], None]
    ) -> None:
        self._layers = {entry.block: entry.layer for entry in entries}
        self._layer_count = max(self._layers.values()) + 1
        self._deliver = deliver
        self._places = [_Place(-1, 0, 0)] * size
        self._blocks = [0] * size
        self._sums: dict[Entry, Tensor] = {}
        self._has_company = False

    def reach(self, block: int) -> None:
        """Before a micro-batch uses a weight of `block`, or hands in a gradient of it."""
        if (turn := turns.current()) is None:
            return
        last, backward = self._places[turn.index], scope.in_backward()
        layer, left = self._layers[block], self._layers[self._blocks[turn.index]]
        if last.phase < 0 or last.phase % 2 != backward:
            phase = last.phase + 1 + (last.phase % 2 == backward)
            place = _Place(phase, self._layer_count - 1 - layer if backward else layer, 0)
        elif layer != left:
            stride = (left - layer if backward else layer - left) % self._layer_count
            place = _Place(last.phase, last.progress + stride, 0)
        elif block != self._blocks[turn.index]:
            place = last._replace(moves=last.moves + 1)
        else:
            return
        self._places[turn.index], self._blocks[turn.index] = place, block
        turn.give_way()

    def add(self, entry: Entry, grad: Tensor) -> None:
        grad = grad.detach().to_dense()
        if entry in self._sums:
            self._sums[entry].add_(grad)
        else:
            wide = torch.promote_types(grad.dtype, torch.float32)
            self._sums[entry] = grad.to(wide, copy=True)

    def _flush(self) -> None:
        for entry in list(self._sums):
            self._deliver(entry, self._sums.pop(entry).to(entry.dtype))

    def run(
        self, functions: Sequence[Callable[[], Any]], model: nn.Module, device: torch.device
    ) -> list[Any]:
        with (
            self._refusing_shared_state(model),
            turns.taking_turns([*functions], device) as members,
        ):
            while waiting := [turn for turn in members if not turn.is_done]:
                rear = min(self._places[turn.index] for turn in waiting)
                for turn in waiting:
                    if self._places[turn.index] == rear:
                        self._has_company |= turn.index > 0
                        turn.resume()
                self._flush()
        return [turn.result for turn in members]

    @contextmanager
    def _refusing_shared_state(self, model: nn.Module) -> Iterator[None]:
        """A value that one micro-batch leaves on a module, another would overwrite or read."""
        names = {id(module): name or "the model" for name, module in model.named_modules()}
        original = nn.Module.__setattr__

        def checked(module: nn.Module, name: str, value: Any) -> None:
            watched = self._has_company and id(module) in names and turns.current()
            if watched and not _is_same(vars(module).get(name, _MISSING), value):
                raise UnsupportedError(
                    f"A training step sets {name!r} on {names[id(module)]}, which a group of "
                    "micro-batches would share. Set micro_batch_group=1."
                )
            original(module, name, value)

        nn.Module.__setattr__ = checked  # type: ignore[assignment]
        try:
            yield
        finally:
            nn.Module.__setattr__ = original  # type: ignore[method-assign]
