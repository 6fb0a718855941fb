"""From settings and the state of the machine to bytes, and to advice when they are too few."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fastoffload import _native
from fastoffload._sizes import GIB, MIB, format_size, resolve_size
from fastoffload._system.pages import resident_nbytes
from fastoffload.config import Config

_LIBRARY_NBYTES = 512 * MIB  # What cuBLAS and cuDNN take on first use, outside torch's allocator.

outside_torch: Counter[torch.device] = Counter()  # Bytes that engines hold, by GPU.


@dataclass(frozen=True, slots=True)
class HostBudget:
    nbytes: int
    source: str
    is_all_there_is: bool
    free: int = 0  # On the machine, with what the model holds.

    def refusal(self, needed: int, what: str, *, swap_would_help: bool) -> str:
        remedies = ["set swap_dir to a directory on a local SSD"] if swap_would_help else []
        if self.is_all_there_is:
            remedies.append(f"free {format_size(needed - self.nbytes, round_up=True)} more RAM")
        else:
            remedies.append(f"set host_memory='{format_size(needed, round_up=True)}' or more")
        return (
            f"{what} needs {format_size(needed, round_up=True)} of RAM ({needed:,} bytes), and "
            f"{format_size(self.nbytes)} ({self.nbytes:,} bytes) is available ({self.source}). "
            f"To fit, {', or '.join(remedies)}."
        )


def touched_part(held: int) -> int:
    """Memory that was allocated but never touched still counts as available."""
    return min(held, resident_nbytes("RssAnon") + resident_nbytes("RssShmem"))


def spared_nbytes(total: int, *, is_asked_for: bool) -> int:
    """RAM for the rest of the job: libraries loaded later, the data set and its workers."""
    return min(GIB, total // 16) if is_asked_for else max(min(2 * GIB, total // 8), total // 20)


def host_budget(config: Config, held: int, held_by_neighbours: int = 0) -> HostBudget:
    """For the machine. `held` is RAM that is in use now and will become the engine's."""
    total, available, _ = _native.read_limits()
    free = available + touched_part(held) + held_by_neighbours
    asked = resolve_size("host_memory", config.host_memory, total)
    margin = spared_nbytes(total, is_asked_for=asked is not None)
    if asked is None:
        source = (
            f"host_memory='auto': {format_size(free)} free, less {format_size(margin)} to spare"
        )
        return HostBudget(max(free - margin, 0), source, is_all_there_is=True, free=free)
    usable = max(free - margin, 0)
    if asked > usable:
        source = f"host_memory={format_size(asked)}, but only {format_size(free)} is free"
        return HostBudget(usable, source, is_all_there_is=True, free=free)
    return HostBudget(asked, "host_memory", is_all_there_is=False, free=free)


@dataclass(frozen=True, slots=True)
class DeviceBudget:
    total: int | None  # None: there is no GPU, and no limit was set.
    activations: int = 0
    taken: int = 0  # By tensors that are not this model's parameters.
    is_measured: bool = False  # `activations` is a first guess, to be measured.
    offloaded: int = 0  # Activations that wait elsewhere.
    offload_held: int = 0  # The RAM that some are in now.

    @property
    def nbytes(self) -> int | None:
        return None if self.total is None else max(self.total - self.activations - self.taken, 0)

    def describe(self) -> str:
        if self.total is None:
            return "no GPU: more RAM stands in for one"
        return f"of {format_size(self.total)}, less {format_size(self.activations)} for activations"

    def refusal(self, needed: int) -> str:
        taken = f" and {format_size(self.taken)} already in use" if self.taken else ""
        return (
            f"The model's largest block needs {format_size(needed, round_up=True)} on the device, "
            f"with its gradients and its update, and {format_size(self.nbytes or 0)} is available "
            f"({self.describe()}{taken}). Raise gpu_memory or lower activation_memory."
        )


def free_swap_nbytes(directories: Sequence[str | Path]) -> int | None:
    """Swap is striped evenly, so the fullest disk decides. None unless they are all here."""
    if not directories or not all(map(os.path.isdir, directories)):
        return None
    disks = [os.stat(path).st_dev for path in directories]
    stripes = Counter(disks)
    pairs = zip(directories, disks, strict=True)
    return len(disks) * min(shutil.disk_usage(path).free // stripes[disk] for path, disk in pairs)


def device_budget(config: Config, device: torch.device, held: int) -> DeviceBudget:
    """`held` is GPU memory that is in use now and will become the engine's."""
    if device.type == "cpu":
        total = resolve_size("gpu_memory", config.gpu_memory, _native.read_limits()[0])
        return DeviceBudget(total)
    free, capacity = torch.cuda.mem_get_info(device)
    ceiling = min(
        free + torch.cuda.memory_reserved(device) + outside_torch[device] - _LIBRARY_NBYTES,
        int(GpuCap.outside_fraction(device) * capacity),
    )
    asked = resolve_size("gpu_memory", config.gpu_memory, capacity)
    total = ceiling if asked is None else min(asked, ceiling)
    activations = resolve_size("activation_memory", config.activation_memory, total)
    taken = max(Gauge(device).allocated() - held, 0)
    if activations is None:
        return DeviceBudget(total, total // 2, taken, is_measured=True)
    return DeviceBudget(total, activations, taken)


class Gauge:
    """The bytes that are in use on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _read(self, which: str) -> int:
        # Many times faster than memory_allocated(), which flattens and sorts every statistic.
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        return int(stats["allocated_bytes"]["all"][which]) + outside_torch[self._device]

    def allocated(self) -> int:
        return self._read("current")

    def peak(self) -> int:
        return self._read("peak")

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)


def gauge_for(device: torch.device) -> Gauge | None:
    return Gauge(device) if device.type == "cuda" else None


class GpuCap:
    """Holds torch and the engines to `nbytes` until lifted. The tightest of several applies."""

    _fractions: dict[torch.device, list[float]] = {}  # noqa: RUF012  The first is the user's own.

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self._device = device
        self._fraction = max(nbytes - outside_torch[device], 0) / torch.cuda.mem_get_info(device)[1]
        self._fractions.setdefault(device, [self.outside_fraction(device)]).append(self._fraction)
        torch.cuda.set_per_process_memory_fraction(min(self._fractions[device]), device)

    @classmethod
    def outside_fraction(cls, device: torch.device) -> float:
        if device in cls._fractions:
            return cls._fractions[device][0]
        return torch.cuda.get_per_process_memory_fraction(device)

    def lift(self) -> None:
        fractions = self._fractions[self._device]
        del fractions[fractions.index(self._fraction, 1)]
        torch.cuda.set_per_process_memory_fraction(min(fractions), self._device)
        if len(fractions) == 1:
            del self._fractions[self._device]
