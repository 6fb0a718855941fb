"""Choosing, once for a job, how its plans fill the GPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from fastoffload._planning import hardware
from fastoffload._planning.layout import TensorSpec
from fastoffload._planning.planner import Budget, tuned, with_buckets
from fastoffload._planning.traffic import Links, Speeds
from fastoffload._ranks.world import Ranks
from fastoffload._system import pcie
from fastoffload._system.limits import DeviceBudget

_USUAL_ACTIVATION_SHARE = 4  # Of the GPU.
_MOST_FIXED_SHARE = 0.6  # Of a GPU whose activations are yet to be measured.


def card_of(device: torch.device) -> hardware.Card:
    if device.type == "cpu":
        return hardware.CARDS[hardware.NO_GPU]
    name = hardware.card_like(torch.cuda.get_device_name(device))
    return hardware.CARDS[name or hardware.USUAL_CARD]


def machine_speeds(device: torch.device, workers: int, disks: int, ranks: Ranks) -> Speeds:
    """On every rank. They follow from what the machine says of itself, and from no timing."""
    card, links, slot_rate = card_of(device), Links(), card_of(device).link_rate
    if device.type == "cuda":
        uuids = ranks.gather(str(torch.cuda.get_device_properties(device).uuid))
        here = frozenset(uuids[rank] for rank in ranks.neighbours)
        found = pcie.detect(here)
        links = Links(len(here), found.gpus_per_switch, found.has_nvlink)
        if found.slowest_link:
            slot_rate = min(slot_rate, hardware.pcie_rate(found.slowest_link))
    cpu = hardware.cpu_adam_rate(workers * ranks.local_size) * hardware.CPU_UPDATE_NBYTES
    return links.speeds(card, slot_rate)._replace(disk=hardware.DISK_RATE * max(disks, 1), cpu=cpu)


def tune(
    specs: Sequence[TensorSpec], budget: Budget, device: DeviceBudget, ranks: Ranks, lendable: int
) -> Budget:
    """`lendable` is the GPU memory that could hold weights for other ranks to copy."""
    if device.total is None:
        return budget
    needed = sum(sum(spec.sizes) for spec in specs) * ranks.local_size // ranks.size
    if not budget.can_swap and needed > budget.host + ranks.local_size * device.total:
        return budget  # No way fits, and a search for remedies asks this of many.
    rooms, most = [device], device.nbytes or 0
    if device.is_measured:
        usual = device.total // _USUAL_ACTIVATION_SHARE
        rooms = [replace(device, activations=nbytes) for nbytes in (usual, 0)]
        most = int(device.total * _MOST_FIXED_SHARE) - device.taken
    seats = [ranks.seat(rank) for rank in ranks.neighbours]
    workspace = max(spec.workspace_nbytes for spec in specs)
    most = min(most - workspace, lendable)
    sizes = [max((room.nbytes or 0) - workspace, 0) for room in rooms]
    for nbytes in sizes:
        if best := tuned(specs, replace(budget, device=nbytes), seats, most):
            return with_buckets(specs, best, seats[0], max(sizes))
    return budget


def agree(
    specs: Sequence[TensorSpec],
    budget: Budget,
    device: DeviceBudget,
    lendable: int,
    ranks: Ranks,
    peers_work: Callable[[int], bool],
) -> Budget:
    """On every rank: one choice for each machine, by the rank that has least."""
    devices, lendables = zip(*ranks.gather((device, lendable)), strict=True)
    least, first = min(devices, key=lambda each: each.nbytes or 0), ranks.neighbours[0]

    def chosen(nbytes: int) -> Budget:
        own = budget if ranks.local_rank else tune(specs, budget, least, ranks, nbytes)
        return ranks.gather(own)[first]

    best = chosen(min(lendables) if ranks.size == ranks.local_size > 1 else 0)
    return chosen(0) if best.peer_nbytes and not peers_work(best.peer_nbytes) else best
