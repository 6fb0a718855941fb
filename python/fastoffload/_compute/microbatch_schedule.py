"""Running several micro-batches through a block before any goes on to the next.

Its weights are then fetched once for all, and their gradients leave as one sum, made in fp32. Each
micro-batch runs the caller's own code, and yields when it comes to another layer. The one that
is furthest behind goes next, so those that skip a layer wait for the others. A budget may split a
layer into blocks, so they yield by layers: the sums then have one order under every budget.
"""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastoffload._compute import microbatch_checks, microbatch_threads
from fastoffload._compute.block import Block
from fastoffload._compute.blocks import PassObserver
from fastoffload._grads.gradients import GradientSink
from fastoffload._store.record import Record
from fastoffload._system.autograd import at_end_of_backward, in_backward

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


class MicroBatchGroup(PassObserver):
    """While it runs, it stands in front of `sink`. `backward_pass` encloses each backward phase."""

    def __init__(
        self,
        layer_count: int,
        sink: GradientSink,
        backward_pass: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._layer_count = layer_count
        self._sink = sink
        self._backward_pass = backward_pass
        self._places: dict[microbatch_threads.MicroBatch, _Place] = {}
        self._sums: dict[Record, Tensor] = {}

    def enter_block(self, block: Block) -> None:
        if (member := microbatch_threads.current()) is None:
            return
        last, layer, backward = self._places[member], block.records[0].layer, in_backward()
        if backward and last.phase % 2 == 0:
            place = _Place(last.phase + 1, self._layer_count - 1 - layer, layer)
            # What follows it may be a collective, for which no rank may leave an exchange open.
            at_end_of_backward(partial(self._move, member, _Place(last.phase + 2, _NOT_BEGUN)))
        elif last.progress == _NOT_BEGUN:
            place = _Place(last.phase, layer, layer)
        elif layer != last.layer:
            stride = (last.layer - layer if backward else layer - last.layer) % self._layer_count
            place = _Place(last.phase, last.progress + stride, layer)
        else:
            return
        self._move(member, place)

    def _move(self, member: microbatch_threads.MicroBatch, place: _Place) -> None:
        self._places[member] = place
        member.pause()

    def put(self, grads: Mapping[Record, Tensor]) -> None:
        if microbatch_threads.current() is None:
            self._sink.put(grads)
            return
        sums = self._sums
        if known := [record for record in grads if record in sums]:
            torch._foreach_add_([sums[r] for r in known], [grads[r] for r in known])
        for record, grad in grads.items():
            if record not in sums:
                sums[record] = grad.to(torch.float32, copy=True)

    def _deliver(self) -> None:
        if sums := self._sums:
            self._sink.put({record: sums.pop(record).to(record.dtype) for record in list(sums)})

    def run(
        self, functions: Sequence[Callable[[], Any]], model: nn.Module, device: torch.device
    ) -> list[Any]:
        watch = microbatch_checks.Watch(model)
        with (
            _ageing_objects_only_at_the_end(),
            watch.watching(),
            microbatch_threads.interleaving(functions, device) as members,
            ExitStack() as backward,
        ):
            self._places = dict.fromkeys(members, _Place(0, _NOT_BEGUN))
            phase = 0
            while waiting := [member for member in members if not member.is_done]:
                rear = min(self._places[member] for member in waiting)
                if rear.phase != phase:
                    phase = rear.phase
                    backward.close()
                    if phase % 2:
                        backward.enter_context(self._backward_pass())
                for member in waiting:
                    if self._places[member] == rear:
                        if member.index:
                            watch.begin()
                        member.resume()
                watch.check()
                self._deliver()
        return [member.result for member in members]
