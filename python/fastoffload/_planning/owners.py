"""Dealing tensors to ranks."""

from collections.abc import Sequence
from dataclasses import replace

from fastoffload._planning.layout import TensorSpec


def assign_owners(tensors: Sequence[TensorSpec], rank_count: int) -> list[TensorSpec]:
    """Block by block, the largest tensor goes to the rank that has least.

    Ranks then differ by one tensor at most, after every block: in memory, in their share of the
    update, and in what they receive during backward.
    """
    loads = {trained: [0] * rank_count for trained in (False, True)}
    owners = {}
    for index in sorted(range(len(tensors)), key=lambda i: (tensors[i].block, -tensors[i].count)):
        load = loads[tensors[index].has_grad]
        owners[index] = owner = load.index(min(load))
        load[owner] += tensors[index].count
    return [replace(tensor, owner=owners[index]) for index, tensor in enumerate(tensors)]
