"""What passes of each size have needed on the GPU, and so what the next one will."""

from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves


class Size(NamedTuple):
    """Of a pass, as far as its inputs tell."""

    training: bool
    elements: int
    length: int  # The longest dimension.

    @classmethod
    def of(cls, inputs: Any) -> "Size":
        shapes = [leaf.shape for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        count = max((shape.numel() for shape in shapes), default=0)
        total = sum(shape.numel() for shape in shapes)
        length = max((max(s, default=1) for s in shapes if s.numel() == count), default=1)
        return cls(torch.is_grad_enabled(), max(total, 1), max(length, 1))

    def growth(self, seen: "Size") -> tuple[float, float]:
        """Over `seen`: if memory goes with the tokens, and if it goes with attention's square."""
        ratio = self.elements / seen.elements
        return max(ratio, 1), max(ratio * max(self.length / seen.length, 1), 1)


class Evidence:
    def __init__(self, total_nbytes: int) -> None:
        self._total_nbytes = total_nbytes
        self._needs: dict[Size, int] = {}

    def _like(self, size: Size) -> list[Size]:
        return [seen for seen in self._needs if seen.training == size.training]

    @property
    def knows_inference(self) -> bool:
        return any(not seen.training for seen in self._needs)

    def covers(self, size: Size) -> bool:
        return any(size.growth(seen)[1] == 1 for seen in self._like(size))

    def record(self, size: Size, nbytes: int) -> None:
        """What a larger pass covers is forgotten, which keeps the records few."""
        if size not in self._needs:
            for seen in self._like(size):
                if seen.growth(size)[1] == 1:
                    nbytes = max(nbytes, self._needs.pop(seen))
        self._needs[size] = max(nbytes, self._needs.get(size, 0))

    def predict(self, size: Size) -> int | None:
        """None before the first pass of its kind. Training needs more than inference, though."""
        guesses = []
        for seen in self._like(size) or ([] if size.training else self._needs):
            linear, square = (self._needs[seen] * factor for factor in size.growth(seen))
            # Most attention kernels are linear, so the square alone never empties the GPU.
            guesses.append(int(max(linear, min(square, self._total_nbytes / 2))))
        return min(guesses, default=None)
