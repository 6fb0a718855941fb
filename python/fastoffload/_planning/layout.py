"""What a parameter needs stored, and a plan for storing it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

ALIGNMENT = 4096  # Of every home. Direct I/O needs it, and one rule keeps the accounts exact.
CHUNK_COUNT = 1 << 19  # As the C header's FO_CHUNK_COUNT.
SCALE_COUNT = 64  # The elements of 8-bit moments that share a scale.
BUFFER_ALIGNMENT = 512  # As torch allocates, so that a streamed weight gets the same GPU kernels.


class Tier(IntEnum):
    """Numbered as the C header's fo_tier."""

    HOST = 1
    DEVICE = 2
    SWAP = 3


class Array(IntEnum):
    WEIGHT = 0
    LOW = 1
    EXP_AVG = 2
    EXP_AVG_SQ = 3
    GRAD = 4
    SCALES = 5


MOMENTS = (Array.EXP_AVG, Array.EXP_AVG_SQ, Array.SCALES)
STATE = (Array.LOW, *MOMENTS)


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def scale_count(count: int) -> int:
    return -(-count // SCALE_COUNT)


def checksums_nbytes(swap_nbytes: int) -> int:
    """In RAM: 32 bits for each aligned page of swap."""
    return swap_nbytes // ALIGNMENT * 4


def padded_nbytes(count: int, itemsize: int) -> int:
    return round_up(max(count, 1) * itemsize, ALIGNMENT)


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A parameter. Those of one `block` cross the link together; blocks count in forward order."""

    count: int
    itemsize: int
    block: int
    has_grad: bool  # That needs a home.
    has_state: bool
    wants_8bit: bool = False
    owner: int = 0  # The rank that holds its gradient and state.

    @property
    def is_8bit(self) -> bool:
        """Small tensors keep fp32 moments: there is next to nothing to save."""
        return self.wants_8bit and self.has_state and self.count > ALIGNMENT

    def nbytes(self, array: Array) -> int:
        """The size of its home, padding included. 0 if it has no such array."""
        if array is Array.SCALES:
            return padded_nbytes(scale_count(self.count), 4 * self.is_8bit)
        itemsize = {
            Array.WEIGHT: self.itemsize,
            Array.GRAD: self.itemsize * self.has_grad,
            Array.LOW: 2 * (self.has_state and self.itemsize == 2),
        }.get(array, 1 if self.is_8bit else 4 * self.has_state)
        return padded_nbytes(self.count, itemsize)


@dataclass(frozen=True, slots=True)
class Seat:
    """Where a rank sits: among all ranks, and among those of its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def shares_weights(self) -> bool:
        return self.size > 1


@dataclass(frozen=True, slots=True)
class Plan:
    """For one rank: the tier of each array that it uses, and the buffers that traffic crosses.

    What a machine's ranks share is counted on the first of them, so their plans add up.
    """

    tensors: tuple[TensorSpec, ...]
    tiers: tuple[Mapping[Array, Tier], ...]
    prefetch_nbytes: int  # On the device, for weights whose home is elsewhere.
    grad_queue_nbytes: int  # On the device, for gradients on their way out.
    staging_nbytes: int  # In RAM, for chunks whose home is elsewhere.
    seat: Seat = Seat()
    exchange_nbytes: int = 0  # On the device, for gradients on their way between ranks.
    commons_nbytes: int = 0  # In RAM and shared: versions, and a cache of swapped weights.
    kept: frozenset[int] = frozenset()  # Blocks of shared weights that stay in their slots.

    @property
    def uses_swap(self) -> bool:
        return any(Tier.SWAP in tiers.values() for tiers in self.tiers)

    def without(self, *arrays: Array) -> "Plan":
        tiers = ({a: tier for a, tier in each.items() if a not in arrays} for each in self.tiers)
        return replace(self, tiers=tuple(tiers))

    def stored_nbytes(self, tier: Tier, *arrays: Array) -> int:
        """The bytes of `arrays` (by default all) that live in `tier`."""
        return sum(
            tensor.nbytes(array)
            for tensor, tiers in zip(self.tensors, self.tiers, strict=True)
            for array in arrays or Array
            if tiers.get(array) is tier and (array is not Array.WEIGHT or not self.seat.local_rank)
        )

    def peak_swap_to(self, final: "Plan") -> int:
        """What moves into swap has its space reserved before anything moves out."""
        moving = sum(
            tensor.nbytes(array)
            for tensor, before, after in zip(self.tensors, self.tiers, final.tiers, strict=True)
            for array, tier in after.items()
            if tier is Tier.SWAP and before.get(array) in (Tier.HOST, Tier.DEVICE)
        )
        return max(self.total_nbytes(Tier.SWAP) + moving, final.total_nbytes(Tier.SWAP))

    def total_nbytes(self, tier: Tier) -> int:
        nbytes = self.stored_nbytes(tier)
        if tier is Tier.DEVICE:
            nbytes += self.prefetch_nbytes + self.grad_queue_nbytes + self.exchange_nbytes
        elif tier is Tier.HOST:
            nbytes += self.staging_nbytes + (0 if self.seat.local_rank else self.commons_nbytes)
            nbytes += checksums_nbytes(self.stored_nbytes(Tier.SWAP))
        return nbytes
