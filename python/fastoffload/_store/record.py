"""The engine's record of one parameter."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import nn

from fastoffload import _native
from fastoffload._planning.arrays import Array, ArraySpec
from fastoffload._planning.layout import TensorSpec, Tier
from fastoffload._store.masters import TinyValues


@dataclass(frozen=True, slots=True)
class Place:
    """Where an array is stored, as torch and as the core see it."""

    tensor: torch.Tensor  # It has a storage of its own.
    tier: Tier
    node: int
    address: int
    swap: _native.Swap | None = None  # The one that `address` is an offset in.
    pool: _native.Pool | None = None  # Of RAM.


@dataclass(eq=False, slots=True)
class Record:
    index: int  # In the pipeline.
    name: str
    param: nn.Parameter
    dtype: torch.dtype  # Of forward and backward.
    user_dtype: torch.dtype  # Of the parameter outside them: fp32 if it was loaded so.
    shape: torch.Size
    layer: int  # Its block, were no layer split to fit the device.
    spec: TensorSpec
    places: dict[Array, Place] = field(default_factory=dict)
    tiny_values: TinyValues | None = None
    is_narrowed: bool = False  # It was loaded in fp32, and is stored for 16 bits.
    updates_on_gpu: bool = False

    @property
    def nbytes(self) -> int:
        """Of its weight, or of its gradient."""
        return self.spec.count * self.dtype.itemsize

    @property
    def weight(self) -> torch.Tensor:
        return self.places[Array.WEIGHT].tensor

    @property
    def low(self) -> torch.Tensor | None:
        return self.places[Array.LOW].tensor if Array.LOW in self.places else None

    def form(self, spec: ArraySpec) -> tuple[torch.dtype, torch.Size]:
        """Of any of its arrays, whichever rank holds that."""
        dtype = getattr(torch, spec.dtype) if spec.dtype else self.dtype
        if spec.shape:
            return dtype, torch.Size(spec.shape(self.shape))
        if spec.elements_per_item == 1:
            return dtype, self.shape
        return dtype, torch.Size([spec.item_count(self.spec.count)])
