"""Give every array one home.

Training scans the model cyclically, so a cache would miss every time and placement is static. A
weight crosses to the device twice per micro-batch, a gradient once, and state is touched once per
step. So the device takes weights, then gradients; RAM takes what is left in the same order; and
swap gets state first.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fastoffload._planning.layout import STATE, Array, Plan, TensorSpec, Tier

_SLOT_BLOCKS = 3  # One in use and two on their way.
_LEAST_STAGING_BUFFERS = 2
_SMALL_BLOCK_SHARE = 64


@dataclass(frozen=True, slots=True)
class Budget:
    device: int | None  # Net of activations. None: buffers only, as large as they want.
    host: int
    can_swap: bool
    staging_buffer_nbytes: int
    worker_count: int


class DoesNotFit(Exception):
    """`tier` would need a budget of `needed` bytes."""

    def __init__(self, tier: Tier, needed: int) -> None:
        super().__init__(tier, needed)
        self.tier = tier
        self.needed = needed


class _Placement:
    def __init__(self, tensors: Sequence[TensorSpec]) -> None:
        self.tensors = tensors
        self.tiers: list[dict[Array, Tier]] = [{} for _ in tensors]

    def homeless(self, *arrays: Array) -> list[tuple[int, Array]]:
        return [
            (index, array)
            for index, tensor in enumerate(self.tensors)
            for array in arrays
            if array not in self.tiers[index] and tensor.nbytes(array)
        ]

    def nbytes(self, items: Iterable[tuple[int, Array]]) -> int:
        return sum(self.tensors[index].nbytes(array) for index, array in items)

    def homeless_nbytes(self) -> int:
        return self.nbytes(self.homeless(*Array))

    def fill(self, tier: Tier, groups: Iterable[Sequence[tuple[int, Array]]], room: int) -> int:
        """Place each group that still fits, whole. Returns the room that is left."""
        for group in groups:
            if (nbytes := self.nbytes(group)) <= room:
                room -= nbytes
                for index, array in group:
                    self.tiers[index][array] = tier
        return room

    def fill_singly(self, tier: Tier, items: Iterable[tuple[int, Array]], room: int) -> int:
        return self.fill(tier, ([item] for item in items), room)

    def blocks(self, array: Array) -> list[list[tuple[int, Array]]]:
        blocks = defaultdict(list)
        for item in self.homeless(array):
            blocks[self.tensors[item[0]].block].append(item)
        return [blocks[block] for block in sorted(blocks)]


def _spread(index: int) -> str:
    """Sorted by this, any prefix of 0..n is spread evenly over it: the bits, reversed."""
    return f"{index:032b}"[::-1]


def _place_on_device(placement: _Placement, budget: int | None) -> tuple[int, int, int]:
    """Returns the bytes for slots and for the outbox, and the room that is left."""
    blocks = placement.blocks(Array.WEIGHT)
    sizes = [placement.nbytes(block) for block in blocks]
    outbox = max(map(placement.nbytes, placement.blocks(Array.GRAD)), default=0)
    slots = min(_SLOT_BLOCKS * max(sizes), sum(sizes))
    if budget is None:
        return slots, outbox, 0
    if budget < max(sizes) + outbox:
        raise DoesNotFit(Tier.DEVICE, max(sizes) + outbox)
    slots = 0 if sum(sizes) + outbox <= budget else min(slots, budget - outbox)

    # A small block costs a round trip and saves no memory. The others are spread over the model,
    # so that the link keeps working while resident ones compute.
    small = max(sizes) // _SMALL_BLOCK_SHARE
    order = sorted(range(len(blocks)), key=lambda i: (sizes[i] > small, _spread(i)))
    room = placement.fill(Tier.DEVICE, (blocks[i] for i in order), budget - slots - outbox)
    return slots, outbox, placement.fill_singly(Tier.DEVICE, placement.homeless(Array.GRAD), room)


def _place_state_on_device(placement: _Placement, room: int, shortage: int) -> None:
    """There it crosses the link both ways to be updated, which beats only the disk."""
    for item in reversed(placement.homeless(*STATE)):
        if shortage <= 0:
            return
        left = placement.fill_singly(Tier.DEVICE, [item], room)
        shortage -= room - left
        room = left


def _place_in_ram(placement: _Placement, room: int) -> None:
    # A trained weight in swap is written back as well as read. State fills RAM from the front: the
    # next forward pass can then start while the disk still works on the last blocks.
    weights = placement.homeless(Array.WEIGHT)
    weights.sort(key=lambda item: not placement.tensors[item[0]].has_state)
    wanted = weights + placement.homeless(Array.GRAD) + placement.homeless(*STATE)
    placement.fill_singly(Tier.HOST, wanted, room)


def make_plan(tensors: Sequence[TensorSpec], budget: Budget) -> Plan:
    """Raises DoesNotFit, or returns a plan within `budget`."""
    placement = _Placement(tensors)
    slots, outbox, device_room = _place_on_device(placement, budget.device)

    buffer = budget.staging_buffer_nbytes
    least = _LEAST_STAGING_BUFFERS * buffer
    # A worker has a chunk loading, one computing and one storing; the rest keep the disk busy.
    staging = max(min(3 * budget.worker_count + 8, budget.host // 4 // buffer) * buffer, least)
    shortage = placement.homeless_nbytes() + staging - budget.host
    _place_state_on_device(placement, device_room, shortage)

    needed = least if budget.can_swap else least + placement.homeless_nbytes()
    if needed > budget.host:
        raise DoesNotFit(Tier.HOST, needed)
    staging = min(staging, least + (budget.host - needed) // buffer * buffer)
    _place_in_ram(placement, budget.host - staging)
    placement.fill(Tier.SWAP, [placement.homeless(*Array)], placement.homeless_nbytes())
    return Plan(tuple(tensors), tuple(placement.tiers), slots, outbox, staging)
