"""Updating the tensors whose gradient and state all live on the GPU."""

from collections import deque
from collections.abc import Mapping

import torch

from fastoffload._engine import device_adam
from fastoffload._engine.entry import Entry
from fastoffload._engine.pipeline import AdamStep, Pipeline
from fastoffload._planning.layout import Array, Tier

# Below this, dozens of kernel launches cost more than a trip to the core. The bits are the same.
LEAST_COUNT = {"cuda": 1 << 18}
_PIECE_COUNT_RANGE = (1 << 16, 1 << 23)


def is_for_device(entry: Entry, device: torch.device) -> bool:
    return entry.shape.numel() >= LEAST_COUNT.get(device.type, float("inf")) and all(
        home.tier is Tier.DEVICE for array, home in entry.homes.items() if array is not Array.WEIGHT
    )


def _borrowed_nbytes(entry: Entry) -> int:
    return 0 if entry.homes[Array.WEIGHT].tier is Tier.DEVICE else entry.weight.nbytes


def update(
    pipeline: Pipeline, steps: Mapping[Entry, AdamStep], weight_room: int, scratch_room: int
) -> None:
    """Weights that live elsewhere are fetched ahead and sent back behind, within `weight_room`."""
    least, most = _PIECE_COUNT_RANGE
    piece_count = min(max(scratch_room // device_adam.SCRATCH_PER_ELEMENT, least), most)
    unfetched = deque(entry for entry in steps if _borrowed_nbytes(entry))
    leaving: deque[Entry] = deque()
    borrowed: dict[Entry, torch.Tensor] = {}

    def has_room() -> bool:
        return sum(map(_borrowed_nbytes, (*borrowed, unfetched[0]))) <= weight_room

    def fetch_ahead(needed: Entry) -> None:
        while unfetched:
            urgent = unfetched[0] is needed
            if leaving and ((urgent and not has_room()) or not pipeline.is_busy(leaving[0].index)):
                pipeline.wait([leaving[0].index])
                del borrowed[leaving.popleft()]
            elif urgent or has_room():
                entry = unfetched.popleft()
                borrowed[entry] = torch.empty_like(entry.weight, device=pipeline.device)
                pipeline.fetch([entry], [borrowed[entry]])
            else:
                return

    with pipeline.stalls.on("gpu_update"), torch.no_grad():
        for entry, adam in steps.items():
            fetch_ahead(entry)
            pipeline.wait([entry.index])
            arrays = {array: home.tensor for array, home in entry.homes.items()}
            arrays[Array.WEIGHT] = borrowed.get(entry, entry.weight)
            device_adam.update(adam, arrays, piece_count)
            if entry in borrowed:
                pipeline.put_weight([entry], [borrowed[entry]])
                leaving.append(entry)
        pipeline.wait([entry.index for entry in leaving])
