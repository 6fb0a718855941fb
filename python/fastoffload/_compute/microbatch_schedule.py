"""Running several micro-batches through a block before any goes on to the next.

Its weights are then fetched once for all, and their gradients leave as one sum, made in fp32. Each
micro-batch runs the caller's own code, and gives way when it comes to another layer. The one that
is furthest behind goes next, so those that skip a layer wait for the others. A budget may split a
layer into blocks, so turns go by layers: the sums then have one order under every budget.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastoffload._compute import microbatch_checks, microbatch_threads, scope
from fastoffload._store.record import Record

_NOT_BEGUN = -1
_NEVER = 1 << 30


@contextmanager
def _ageing_objects_only_at_the_end() -> Iterator[None]:
    """A group's graphs live long enough to count as old, and would bring a full collection every
    few steps. With transformers imported, that takes a quarter of a second."""
    young, middle, old = gc.get_threshold()
    try:
        gc.set_threshold(young, _NEVER, old)
        yield
    finally:
        gc.set_threshold(young, middle, old)
        if young and gc.isenabled():  # Between groups, too little is allocated to bring it on.
            gc.collect(1)


class _Place(NamedTuple):
    """Ordered as a micro-batch passes them."""

    phase: int  # Even in forward, odd in backward.
    progress: int  # Layers passed in this phase. A tied weight takes it round the model again.
    layer: int = 0


class Group:
    """`deliver` gets the sums of a backward phase inside one block of `backward_pass`."""

    def __init__(
        self,
        records: Sequence[Record],
        deliver: Callable[[Iterable[tuple[Record, Tensor]]], None],
        backward_pass: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._layers = {record.block: record.layer for record in records}
        self._layer_count = max(self._layers.values()) + 1
        self._deliver = deliver
        self._backward_pass = backward_pass
        self._places: dict[microbatch_threads.Turn, _Place] = {}
        self._sums: dict[Record, Tensor] = {}

    def reach(self, block: int) -> None:
        """Before a micro-batch uses a weight of `block`, or hands in a gradient of it."""
        if (turn := microbatch_threads.current()) is None:
            return
        last, layer, backward = self._places[turn], self._layers[block], scope.in_backward()
        if backward and last.phase % 2 == 0:
            place = _Place(last.phase + 1, self._layer_count - 1 - layer, layer)
            # What follows it may be a collective, for which no rank may leave an exchange open.
            scope.at_end_of_backward(partial(self._move, turn, _Place(last.phase + 2, _NOT_BEGUN)))
        elif last.progress == _NOT_BEGUN:
            place = _Place(last.phase, layer, layer)
        elif layer != last.layer:
            stride = (last.layer - layer if backward else layer - last.layer) % self._layer_count
            place = _Place(last.phase, last.progress + stride, layer)
        else:
            return
        self._move(turn, place)

    def _move(self, turn: microbatch_threads.Turn, place: _Place) -> None:
        self._places[turn] = place
        turn.give_way()

    def add(self, record: Record, grad: Tensor) -> None:
        if grad.requires_grad or grad.layout is not torch.strided:
            grad = grad.detach().to_dense()
        if record in self._sums:
            self._sums[record].add_(grad)
        else:
            wide = torch.promote_types(grad.dtype, torch.float32)
            self._sums[record] = grad.to(wide, copy=True)

    def run(
        self, functions: Sequence[Callable[[], Any]], model: nn.Module, device: torch.device
    ) -> list[Any]:
        watch = microbatch_checks.Watch(model)
        with (
            _ageing_objects_only_at_the_end(),
            watch.watching(),
            microbatch_threads.taking_turns(functions, device) as members,
            ExitStack() as backward,
        ):
            self._places = dict.fromkeys(members, _Place(0, _NOT_BEGUN))
            phase = 0
            while waiting := [turn for turn in members if not turn.is_done]:
                rear = min(self._places[turn] for turn in waiting)
                if rear.phase != phase:
                    phase = rear.phase
                    backward.close()
                    if phase % 2:
                        backward.enter_context(self._backward_pass())
                for turn in waiting:
                    if self._places[turn] == rear:
                        watch.has_company |= turn.index > 0
                        turn.resume()
                        watch.end_turn()
                self._deliver((e, self._sums.pop(e).to(e.dtype)) for e in list(self._sums))
        return [turn.result for turn in members]
