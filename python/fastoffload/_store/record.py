"""The engine's record of one parameter."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import torch
from torch import nn

from fastoffload import _native
from fastoffload._planning.layout import Array, Tier


@dataclass(frozen=True, slots=True)
class Place:
    """An array, as torch and as the core see it. The tensor has a storage of its own."""

    tensor: torch.Tensor
    tier: Tier
    node: int
    address: int
    swap: _native.Swap | None = None  # The one that `address` is an offset in.


@dataclass(eq=False, slots=True)
class Record:
    index: int  # In the pipeline.
    name: str
    param: nn.Parameter
    dtype: torch.dtype
    shape: torch.Size
    block: int
    layer: int  # Its block, were no layer split to fit the device.
    owner: int = 0  # The rank that holds its gradient and state, and writes its weight.
    has_grad: bool = False  # On its owner.
    is_trained: bool = False  # Its owner has optimizer state for it.
    has_state: bool = False  # This rank has, or will by the first step: see Engine.require_state.
    places: dict[Array, Place] = field(default_factory=dict)
    # The guarded views that user code holds, by id.
    aliases: defaultdict[Array, WeakValueDictionary[int, torch.Tensor]] = field(
        default_factory=lambda: defaultdict(WeakValueDictionary)
    )

    @property
    def nbytes(self) -> int:
        """Of its weight, or of its gradient."""
        return self.shape.numel() * self.dtype.itemsize

    @property
    def weight(self) -> torch.Tensor:
        return self.places[Array.WEIGHT].tensor

    @property
    def low(self) -> torch.Tensor | None:
        return self.places[Array.LOW].tensor if Array.LOW in self.places else None
