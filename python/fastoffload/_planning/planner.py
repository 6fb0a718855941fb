"""Give every array one tier.

Training scans the model cyclically, so a cache would miss every time and placement is static. A
weight crosses to the device twice per micro-batch, a gradient once, and state is touched once per
step. So each tier takes weights, then gradients, then state, and swap gets state first. With
one micro-batch a step, a gradient costs the disk no more than state, and is written while the disk
would idle: then swap gets gradients first.

What the GPU should hold depends on the machine's speeds, so a few ways to fill it are compared.

With several ranks a weight is shared: on its owner's GPU if the others can copy it from there, and
else in RAM or swap. A copy on every GPU would spare those transfers at the price of memory several
times over, so it comes after whatever spares the disk.
"""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from fastoffload._planning import traffic
from fastoffload._planning.arrays import GRADIENT, STATE, Array
from fastoffload._planning.layout import (
    ALIGNMENT,
    Offload,
    Plan,
    Seat,
    TensorSpec,
    Tier,
    checksums_nbytes,
)
from fastoffload._planning.placement import Item, Placement, by_tensor, singly, spread
from fastoffload._planning.processors import share_update
from fastoffload._planning.traffic import Speeds

PREFETCH_BLOCKS = 3  # One in use and two on their way.
# One being collected, one going out and one coming in. A bucket of one block's size has as much
# going out as coming in, wherever it starts.
EXCHANGE_BLOCKS = 3
BUFFER_BLOCKS = PREFETCH_BLOCKS + 1 + EXCHANGE_BLOCKS  # With the queue of gradients.
_SCARCE_PREFETCH_BLOCKS = 2
_LEAST_STAGING_BUFFERS = 2
_SMALL_BLOCK_SHARE = 64
_CACHE_SHARE = 16
_STREAM_SECONDS = 0.009  # Of PCIe's traffic, for the buffers through which the GPU updates RAM.
_STREAM_BUFFERS = 48  # The most, of the size of those for staging.
_STREAM_SHARE = 16  # Of the GPU: the most for them.
_USUAL_PASSES = 2  # In a step, where nobody has said.
_LEAST_GAIN = 0.02  # For a later way to fill the GPU to be preferred.
_FILLINGS = (), GRADIENT, (*GRADIENT, *STATE)
_STATE_SHARES = 1 / 16, 1 / 8, 1 / 4, 1 / 2


@dataclass(frozen=True, slots=True)
class Budget:
    device: int | None  # Per rank, net of activations. None: buffers only, as large as they want.
    host: int  # Per machine.
    can_swap: bool
    staging_buffer_nbytes: int
    worker_count: int  # Per rank.
    least_commons_nbytes: int = 0
    staging_nbytes: int | None = None  # Once it has been allocated.
    micro_batches: int | None = None  # In a step, if that is known.
    earlier: Plan | None = None  # What ranks share stays where that plan has it.
    offloaded: int = 0  # Per rank: activations that are to wait off the GPU, as far as they can.
    offload_held: int = 0  # The RAM that they are in already.
    speeds: Speeds = Speeds()  # noqa: RUF009  It is a tuple.
    # `tuned` and `with_buckets` choose the rest.
    filling: tuple[Array, ...] = ()  # What the GPU takes of a layer before it takes more weights.
    state_share: float = 0  # Of its room, for the state of those layers. That spares PCIe.
    peer_nbytes: int = 0  # The room on each GPU for weights that other ranks copy from there.
    stream_nbytes: int = 0  # And for arrays in RAM that it updates.
    has_half_buckets: bool = False  # Ranks exchange gradients half a block at a time.


class DoesNotFit(Exception):
    """`tier` would need a budget of `needed` bytes."""

    def __init__(self, tier: Tier, needed: int) -> None:
        super().__init__(tier, needed)
        self.tier = tier
        self.needed = needed


def block_sizes(tensors: Sequence[TensorSpec], array: Array) -> dict[int, int]:
    sizes: Counter[int] = Counter()
    for tensor in tensors:
        sizes[tensor.block] += tensor.nbytes(array)
    return dict(sizes)


def by_merit(sizes: Mapping[int, int]) -> list[int]:
    """Blocks, in the order in which they deserve a faster tier.

    A small block costs a round trip and saves no memory. The others are spread over the model, so
    that the slower tier keeps working while they compute.
    """
    small = max(sizes.values(), default=0) // _SMALL_BLOCK_SHARE
    return sorted(sizes, key=lambda block: (sizes[block] > small, spread(block)))


def blocks_that_fit(sizes: Mapping[int, int], room: int) -> list[int]:
    chosen = []
    for block in by_merit(sizes):
        if sizes[block] <= room:
            room -= sizes[block]
            chosen.append(block)
    return chosen


class _Planner:
    def __init__(self, placement: Placement, budget: Budget, seat: Seat) -> None:
        self.placement = placement
        self.budget = budget
        self.seat = seat
        self.weights = block_sizes(placement.tensors, Array.WEIGHT)
        learning = [tensor for tensor in placement.tensors if tensor.has_grad or tensor.rule]
        self.grad_queue = max(block_sizes(learning, Array.WEIGHT).values(), default=0)
        if budget.has_half_buckets:  # No tensor is cut, and its owner holds two gradients of it.
            pair = 2 * max((tensor.nbytes(Array.WEIGHT) for tensor in learning), default=0)
            self.grad_queue = max(self.grad_queue // 2, pair // EXCHANGE_BLOCKS)
        self.exchange = EXCHANGE_BLOCKS * self.grad_queue * seat.shares_weights
        self.prefetch = min(
            PREFETCH_BLOCKS * max(self.weights.values()), sum(self.weights.values())
        )
        self.kept: list[int] = []
        self.commons = budget.least_commons_nbytes * seat.shares_weights
        self.shared = 0
        self.offload = Offload()

        # A worker has a chunk loading, one computing and one storing; the rest keep the disk busy.
        buffer = budget.staging_buffer_nbytes
        count = min(3 * budget.worker_count + 8, budget.host // seat.local_size // 4 // buffer)
        self.full_staging = max(count, _LEAST_STAGING_BUFFERS) * buffer
        self.staging = budget.staging_nbytes or self.full_staging
        self.least_staging = budget.staging_nbytes or _LEAST_STAGING_BUFFERS * buffer

    @property
    def host(self) -> int:
        """This rank's part of the RAM that is not shared."""
        return (self.budget.host - self.shared) // self.seat.local_size - self.budget.offload_held

    @property
    def shortage(self) -> int:
        return self.placement.unplaced_nbytes() + self.staging - self.host

    def _weights_by_merit(self) -> list[Item]:
        """A trained weight in swap is written back as well as read, so those come first."""
        tensors = self.placement.tensors
        rank = {block: place for place, block in enumerate(by_merit(self.weights))}
        small = max(self.weights.values()) // _SMALL_BLOCK_SHARE**2
        return sorted(
            self.placement.unplaced(Array.WEIGHT),
            key=lambda item: (
                not tensors[item[0]].rule,
                self.placement.nbytes([item]) > small,
                rank[tensors[item[0]].block],
            ),
        )

    def weights_to_ram(self, room: int) -> int:
        return self.placement.fill(Tier.HOST, singly(self._weights_by_merit()), room)

    def _weights_to_owners(self) -> None:
        items, tensors = self._weights_by_merit(), self.placement.tensors
        for rank in range(self.seat.size):
            owned = (item for item in items if tensors[item[0]].owner == rank)
            self.placement.fill(Tier.DEVICE, singly(owned), self.budget.peer_nbytes)

    def share_values(self) -> None:
        """From what a machine's ranks have in common, so that all decide the same."""
        placement, tensors = self.placement, self.placement.tensors
        values = [(i, array) for i, tensor in enumerate(tensors) for array in tensor.value_arrays]
        if earlier := self.budget.earlier:
            self.commons = earlier.commons_nbytes
            for index, array in values:
                placement.put(earlier.tiers[index][array], [(index, array)])
        else:
            self._weights_to_owners()
            if self.budget.can_swap:
                self._values_to_ram([item for item in values if item[1] is Array.LOW])
        rest = [(index, array) for index, array in values if array not in placement.tiers[index]]
        placement.put(Tier.SWAP if self.budget.can_swap else Tier.HOST, rest)
        in_ram = ((i, array) for i, array in values if placement.tiers[i][array] is Tier.HOST)
        self.shared = self.commons + placement.nbytes(in_ram)

    def _values_to_ram(self, lows: Sequence[Item]) -> None:
        budget, placement = self.budget, self.placement
        room = budget.host - self.commons - self.seat.local_size * self.full_staging
        if placement.nbytes(placement.unplaced(Array.WEIGHT)) > room and self.seat.local_size > 1:
            # As much as a rank fetches ahead, where RAM allows.
            cache = min(self.prefetch, budget.host // _CACHE_SHARE, max(room, 0))
            self.commons += cache // ALIGNMENT * ALIGNMENT
            room -= cache
        room -= self.weights_to_ram(room)
        hot, cold = placement.by_use(lows)
        room -= placement.fill(Tier.HOST, singly(hot), room)
        owned = (
            t.nbytes(a) for t in placement.tensors for a in t.arrays if a not in t.value_arrays
        )
        placement.fill(Tier.HOST, singly(cold), room - sum(owned))

    def _blocks_to_keep(self, costs: Mapping[int, int], room: int) -> tuple[list[int], int]:
        """Those that stay on the device at these `costs`, and the room that is left.

        Prefetch buffers are as large as the largest block that passes through them. So a block
        that is larger than the usual one, as an embedding may be, frees more than it takes.
        """
        sizes = self.weights
        usual = statistics.median_high(sizes[block] for block in costs) if costs else 0
        room += self.prefetch
        for largest in (0, usual, max(sizes.values())):
            first = [block for block in costs if sizes[block] > largest]
            prefetch = min(self.prefetch, PREFETCH_BLOCKS * largest)
            if (left := room - prefetch - sum(map(costs.__getitem__, first))) >= 0:
                break
        self.prefetch = prefetch
        rest = blocks_that_fit({b: costs[b] for b in costs if sizes[b] <= largest}, left)
        return first + rest, left - sum(map(costs.__getitem__, rest))

    def _blocks_to_device(self, arrays: Sequence[Array], room: int) -> int:
        """Their weights with these `arrays`. Returns the room that is left."""
        placement = self.placement
        blocks = placement.by_block(placement.by_use(placement.unplaced(Array.WEIGHT, *arrays))[0])
        kept, room = self._blocks_to_keep({b: placement.nbytes(blocks[b]) for b in blocks}, room)
        placement.put(Tier.DEVICE, (item for block in kept for item in blocks[block]))
        return room

    def _to_device(self, arrays: Sequence[Array], room: int, enough: int | None = None) -> int:
        """Beside their weights, and from the first layer on, which the next forward pass runs
        while the CPU and the disk still work on the later ones. Returns the room that is left."""
        placement = self.placement
        items = placement.by_use(placement.unplaced(*arrays))[0]
        items.sort(key=lambda item: placement.tiers[item[0]].get(Array.WEIGHT) is not Tier.DEVICE)
        return room - placement.fill(Tier.DEVICE, by_tensor(items), room, enough)

    def _state_to_device(self, room: int, enough: int | None = None) -> int:
        placement = self.placement
        room = self._to_device((*GRADIENT, *STATE), room, enough)
        # A lone array crosses PCIe to be updated, which beats only the disk.
        lone = placement.unplaced(*GRADIENT) + placement.unplaced(*STATE)
        return room - placement.fill(Tier.DEVICE, singly(lone), room, self.shortage)

    def _keep_copies(self, room: int) -> int:
        self.kept, room = self._blocks_to_keep(self.weights, room)
        self.prefetch += sum(self.weights[block] for block in self.kept)
        return room

    def fill_device(self, budget: int) -> None:
        placement, largest = self.placement, max(self.weights.values())
        lent = sum(
            tensor.nbytes(Array.WEIGHT)
            for tensor, tiers in zip(placement.tensors, placement.tiers, strict=True)
            if tensor.owner == self.seat.rank and tiers.get(Array.WEIGHT) is Tier.DEVICE
        )
        room = budget - self.grad_queue - self.exchange - self.budget.stream_nbytes - lent
        if room < largest:
            raise DoesNotFit(Tier.DEVICE, budget - room + largest)
        self.prefetch = min(self.prefetch, room)
        # Each byte of a prefetch buffer would be one more on the disk, or one less for activations.
        if self.shortage > room - self.prefetch - largest:
            self.prefetch = min(self.prefetch, _SCARCE_PREFETCH_BLOCKS * largest)
        room -= self.prefetch
        filling = self.budget.filling
        if not self.seat.shares_weights:
            for_state = int(room * self.budget.state_share)
            room = self._blocks_to_device(filling, room - for_state)
            self._state_to_device(self._blocks_to_device((), room) + for_state)
        elif filling:
            self._keep_copies(self._state_to_device(self._to_device(filling, room)))
        else:
            self._state_to_device(self._keep_copies(self._state_to_device(room, self.shortage)))

    def activations_to_ram(self, room: int) -> int:
        """They cross once for each micro-batch, so they come before all but the weights."""
        budget, placement = self.budget, self.placement
        missing = max(budget.offloaded - budget.offload_held, 0)
        free = room - placement.unplaced_nbytes()
        if budget.can_swap:
            free = max(room - placement.nbytes(placement.unplaced(Array.WEIGHT)), room // 2)
        taken = min(missing, max(free, 0))
        swapped = (missing - taken) * budget.can_swap
        ram = budget.offload_held + max(taken - checksums_nbytes(swapped), 0)
        self.offload = Offload(ram, swapped if ram else 0)
        return taken

    def fill_ram(self) -> None:
        placement = self.placement
        needed = self.least_staging + (0 if self.budget.can_swap else placement.unplaced_nbytes())
        if needed > self.host:
            shared = self.budget.least_commons_nbytes if self.budget.can_swap else self.shared
            raise DoesNotFit(Tier.HOST, shared + self.seat.local_size * needed)
        buffer = self.budget.staging_buffer_nbytes
        spare = (self.host - needed) // buffer * buffer
        self.staging = min(self.staging, self.least_staging + spare)
        room = self.host - self.staging
        room -= self.activations_to_ram(room)
        room -= self.weights_to_ram(room)
        # State fills RAM from the front: the next forward pass can then start while the disk
        # still works on the last blocks. Scales would make many small requests of it.
        state, cold = placement.by_use(placement.unplaced(*STATE))
        tensors = placement.tensors
        state.sort(
            key=lambda it: (not tensors[it[0]].arrays[it[1]].holds_scales, it[1] > Array.LOW)
        )
        gradients = placement.unplaced(*GRADIENT)
        wanted = state + gradients if self.budget.micro_batches == 1 else gradients + state
        placement.fill(Tier.HOST, singly(wanted + cold), room)
        placement.put(Tier.SWAP, placement.unplaced(*Array))


_ALONE = Seat()


def make_plan(tensors: Sequence[TensorSpec], budget: Budget, seat: Seat = _ALONE) -> Plan:
    """Raises DoesNotFit, or returns a plan within `budget`."""
    # As if all were swapped, so that no rank and no later plan sets another amount aside.
    swappable = sum(t.nbytes(a) for t in tensors for a in t.arrays) if budget.can_swap else 0
    sums = checksums_nbytes(swappable)
    budget = replace(budget, host=max(budget.host - sums, 0))
    planner = _Planner(Placement(tensors, seat.rank), budget, seat)
    try:
        if seat.shares_weights:
            planner.share_values()
        if budget.device is not None:
            planner.fill_device(budget.device)
        planner.fill_ram()
    except DoesNotFit as short:
        raise DoesNotFit(short.tier, short.needed + sums * (short.tier is Tier.HOST)) from None
    plan = Plan(
        tuple(tensors),
        tuple(planner.placement.tiers),
        planner.prefetch,
        planner.grad_queue,
        planner.staging,
        seat,
        planner.exchange,
        planner.commons,
        frozenset(planner.kept),
        stream_nbytes=budget.stream_nbytes,
        has_half_buckets=budget.has_half_buckets,
        offload=planner.offload,
    )
    return plan if budget.device is None else share_update(plan, budget.speeds)


def _step_seconds(tensors: Sequence[TensorSpec], budget: Budget, seat: Seat) -> float:
    plan = make_plan(tensors, budget, seat)
    return traffic.step_seconds(plan, budget.speeds, budget.micro_batches or _USUAL_PASSES)


def with_buckets(tensors: Sequence[TensorSpec], budget: Budget, seat: Seat, most: int) -> Budget:
    """They are halved if that pays even on a GPU whose activations leave it `most` bytes."""

    def pays(way: Budget) -> bool:
        halved = _step_seconds(tensors, replace(way, has_half_buckets=True), seat)
        return halved < _step_seconds(tensors, way, seat) * (1 - _LEAST_GAIN)

    with suppress(DoesNotFit):
        if seat.shares_weights and pays(budget) and pays(replace(budget, device=most)):
            return replace(budget, has_half_buckets=True)
    return budget


def tuned(
    tensors: Sequence[TensorSpec], budget: Budget, seats: Sequence[Seat], most_lent: int
) -> Budget | None:
    """With the way to fill the GPU that gives the shortest step. None if none fits all `seats`.

    Weights that a GPU lends to other ranks never move. So they and the buffers that any training
    could need take at most `most_lent` bytes, which is 0 for ranks that have no peer access.
    """
    buffers = BUFFER_BLOCKS * max(block_sizes(tensors, Array.WEIGHT).values())
    unit = budget.staging_buffer_nbytes
    in_flight = int(budget.speeds.link * 1e9 * _STREAM_SECONDS) // len(seats)
    stream = min(in_flight, (budget.device or 0) // _STREAM_SHARE, _STREAM_BUFFERS * unit)
    stream -= stream % unit
    owned = (sum(t.nbytes(Array.WEIGHT) for t in tensors if t.owner == s.rank) for s in seats)
    most = max(min(most_lent - buffers - stream, max(owned)), 0)
    ways = (
        replace(budget, peer_nbytes=lent, filling=filling, stream_nbytes=streamed)
        for lent in dict.fromkeys((most, 0))
        for filling, streamed in dict.fromkeys([((), 0), *((each, stream) for each in _FILLINGS)])
    )
    best, least = None, math.inf
    for way in ways:
        with suppress(DoesNotFit):
            seconds = _step_seconds(tensors, way, seats[0])
            if seconds < least * (1 - _LEAST_GAIN):
                for seat in seats[1:]:
                    make_plan(tensors, way, seat)
                best, least = way, seconds
        if not least:
            break
    if best and best.filling == GRADIENT and not seats[0].shares_weights:
        for way in [replace(best, state_share=share) for share in _STATE_SHARES]:
            with suppress(DoesNotFit):
                if (seconds := _step_seconds(tensors, way, seats[0])) < least:
                    best, least = way, seconds
    return best
