"""What passes of each size have needed on the GPU, and so what the next one will."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

_Key = tuple[object, torch.dtype, int]  # An argument's place or name, its dtype and dimensions.


class Size(NamedTuple):
    """Of a pass, as far as its arguments tell: the elements and the longest dimension of each."""

    training: bool
    arguments: frozenset[tuple[_Key, tuple[int, int]]]

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Size":
        arguments = {}
        for name, value in (*enumerate(args), *kwargs.items()):
            if tensors := [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]:
                elements = sum(tensor.numel() for tensor in tensors)
                length = max(max(tensor.shape, default=1) for tensor in tensors)
                arguments[name, tensors[0].dtype, tensors[0].ndim] = (
                    max(elements, 1),
                    max(length, 1),
                )
        return cls(torch.is_grad_enabled(), frozenset(arguments.items()))

    @property
    def tokens(self) -> int:
        counts = (count for (_, dtype, _), (count, _) in self.arguments if dtype == torch.int64)
        return max(counts, default=0)

    def beside(self, other: "Size") -> "Size":
        """Of two passes that hold their activations at once."""
        arguments = dict(self.arguments)
        for key, (elements, length) in other.arguments:
            mine = arguments.get(key, (0, 0))
            arguments[key] = mine[0] + elements, max(mine[1], length)
        return Size(self.training or other.training, frozenset(arguments.items()))

    def growth(self, seen: "Size") -> tuple[float, float]:
        """Over `seen`: if memory goes with the tokens, and if it goes with attention's square.

        Only like is compared with like. A decoder's step is given the encoder's output, which has
        thousands of times the elements of the tokens that it came from.
        """
        theirs = dict(seen.arguments)
        pairs = [(mine, theirs[key]) for key, mine in self.arguments if key in theirs]
        if not pairs:
            return 1, 1
        ratio = sum(mine[0] for mine, _ in pairs) / sum(other[0] for _, other in pairs)
        longer = max(1, *(mine[1] / other[1] for mine, other in pairs))
        return max(ratio, 1), max(ratio * longer, 1)

    def excess(self, seen: "Size") -> float:
        """1 if a pass of `seen` vouches for this one, and infinite if it tells nothing of it."""
        alike = dict(self.arguments).keys() <= dict(seen.arguments).keys()
        return self.growth(seen)[1] if alike and self.training == seen.training else math.inf


class PeakHistory:
    def __init__(self, total_nbytes: int) -> None:
        self._total_nbytes = total_nbytes
        self._needs: dict[Size, int] = {}

    def excess(self, size: Size) -> float:
        return min(map(size.excess, self._needs), default=math.inf)

    def record(self, size: Size, nbytes: int) -> None:
        """What a larger pass vouches for is forgotten, which keeps the records few."""
        for seen in [seen for seen in self._needs if seen.excess(size) == 1]:
            nbytes = max(nbytes, self._needs.pop(seen))
        self._needs[size] = nbytes

    def predict(self, size: Size) -> int | None:
        """From passes like it or, failing those, from any that need at least as much."""
        records = [seen for seen in self._needs if size.excess(seen) < math.inf]
        records = records or [seen for seen in self._needs if seen.training >= size.training]
        guesses = []
        for seen in records:
            linear, square = (self._needs[seen] * factor for factor in size.growth(seen))
            # Most attention kernels are linear, so the square alone never empties the GPU.
            guesses.append(int(max(linear, min(square, self._total_nbytes / 2))))
        return min(guesses, default=None)
