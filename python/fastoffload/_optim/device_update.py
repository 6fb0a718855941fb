"""The GPU's part of an update: state that lives there, and a share of the state in RAM.

What lives elsewhere is checked out a piece at a time, updated, and checked in again. Several
tensors take turns, so that both directions of the link work while the GPU does.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from fastoffload._optim import device_adam
from fastoffload._optim.split import Split
from fastoffload._planning.layout import CHUNK_COUNT, Array, Tier
from fastoffload._sizes import MIB
from fastoffload._store.pipeline import AdamStep, Pipeline
from fastoffload._store.record import Record

# Below this, dozens of kernel launches cost more than a trip to the core. The bits are the same.
LEAST_COUNT = {"cuda": 1 << 18}
_PIECE_COUNT_RANGE = (1 << 16, 1 << 25)
_TURNS = 4
# A piece must outlast the launch of its kernels, which busy workers make several times slower.
_PIECE_NBYTES = 384 * MIB
_LEAST_ROOM_TO_SHARE = 128 * MIB


class Share(NamedTuple):
    """Asks the GPU to take some of the state in RAM too."""

    lead: float  # It stops this many seconds before the core would.
    is_called_off: Callable[[], bool]  # The core then gets the rest, so that the step can return.


def _away(record: Record) -> list[Array]:
    return [array for array, place in record.places.items() if place.tier is not Tier.DEVICE]


def _update_tensor(pipeline: Pipeline, record: Record, adam: AdamStep, room: int) -> Iterator[None]:
    """Yields whenever another tensor should have a turn."""
    least, most = _PIECE_COUNT_RANGE
    places = {array: place.tensor.view(-1) for array, place in record.places.items()}
    total, away = record.shape.numel(), _away(record)
    nbytes = min(room // (2 * _TURNS), _PIECE_NBYTES)
    fits = nbytes * total // max(sum(places[array].nbytes for array in away), 1)
    count = max(min(fits, most) // CHUNK_COUNT, 1) * CHUNK_COUNT
    at_once = min(max((room - _TURNS * nbytes) // device_adam.SCRATCH_PER_ELEMENT, least), most)
    largest = device_adam.piece_of(places, 0, count)
    buffers = {array: torch.empty_like(largest[array], device=pipeline.device) for array in away}
    for first in range(0, total, count):
        size = min(count, total - first)
        borrowed = device_adam.piece_of(buffers, 0, size)
        if borrowed:
            pipeline.check_out(record, first, size, borrowed)
        yield
        pipeline.wait([record.index])
        device_adam.update(
            adam, device_adam.piece_of(places, first, size) | borrowed, at_once, first
        )
        borrowed.pop(Array.GRAD, None)
        if borrowed:
            pipeline.check_in(record, first, size, borrowed)
    yield
    pipeline.wait([record.index])


def update(
    pipeline: Pipeline, steps: Mapping[Record, AdamStep], room: int, share: Share | None = None
) -> None:
    """Do the GPU's part within `room` bytes, and leave the rest to the core.

    `steps` are in forward order.
    """
    least = LEAST_COUNT.get(pipeline.device.type, float("inf"))
    large = [record for record in steps if record.shape.numel() >= least]
    resident = [record for record in large if set(_away(record)) <= {Array.WEIGHT}]
    # A disk is slower than either processor, so there the GPU could only delay the forward pass.
    may_share = share and not pipeline.uses_swap and room >= _LEAST_ROOM_TO_SHARE
    split = Split(pipeline, steps, resident, large if may_share else (), share.lead if share else 0)
    turns: deque[Iterator[None]] = deque()
    with pipeline.stalls.on("gpu_update"), torch.no_grad():
        while True:
            if share and share.is_called_off():
                split.leave_rest_to_cpu()
            split.feed_cpu()
            while len(turns) < _TURNS and (record := split.take_for_gpu()):
                turns.appendleft(_update_tensor(pipeline, record, steps[record], room))
            if not turns:
                return
            turn = turns.popleft()
            if next(turn, True) is None:
                turns.append(turn)
