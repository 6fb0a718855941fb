"""The planner's ledger: which arrays of one rank have a tier so far."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from fastoffload._planning.arrays import Array
from fastoffload._planning.layout import TensorSpec, Tier

Item = tuple[int, Array]  # A tensor's index, and one of its arrays.


@cache
def spread(index: int) -> str:
    """Sorted by this, any prefix of 0..n is spread evenly over it: the bits, reversed."""
    return f"{index:032b}"[::-1]


class Placement:
    def __init__(self, tensors: Sequence[TensorSpec], rank: int) -> None:
        self.tensors = tensors
        self.tiers: list[dict[Array, Tier]] = [{} for _ in tensors]
        self._sizes = {
            (index, array): tensor.nbytes(array)
            for index, tensor in enumerate(tensors)
            for array in (tensor.arrays if tensor.owner == rank else tensor.value_arrays)
        }
        self._unplaced = dict(self._sizes)

    def unplaced(self, *arrays: Array) -> list[Item]:
        """In forward order."""
        return [item for item in self._unplaced if item[1] in arrays]

    def by_use(self, items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
        """Those that every step touches, and the cold ones."""
        cold = {item: None for item in items if self.tensors[item[0]].is_cold(item[1])}
        return [item for item in items if item not in cold], list(cold)

    def nbytes(self, items: Iterable[Item]) -> int:
        return sum(map(self._sizes.__getitem__, items))

    def unplaced_nbytes(self) -> int:
        return sum(self._unplaced.values())

    def put(self, tier: Tier, items: Iterable[Item]) -> None:
        for index, array in items:
            self.tiers[index][array] = tier
            self._unplaced.pop((index, array), None)

    def fill(
        self, tier: Tier, groups: Iterable[Sequence[Item]], room: int, enough: int | None = None
    ) -> int:
        """Place each group that still fits, whole, until `enough` bytes are. Returns the bytes."""
        placed = 0
        for group in groups:
            if enough is not None and placed >= enough:
                break
            if placed + (nbytes := self.nbytes(group)) <= room:
                placed += nbytes
                self.put(tier, group)
        return placed

    def by_block(self, items: Iterable[Item]) -> dict[int, list[Item]]:
        blocks = defaultdict(list)
        for item in items:
            blocks[self.tensors[item[0]].block].append(item)
        return dict(sorted(blocks.items()))


def singly(items: Iterable[Item]) -> list[list[Item]]:
    return [[item] for item in items]


def by_tensor(items: Iterable[Item]) -> list[list[Item]]:
    tensors = defaultdict(list)
    for item in items:
        tensors[item[0]].append(item)
    return list(tensors.values())
