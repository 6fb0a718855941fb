"""The CPUs: how many workers there are, and which instruction set they use."""

from __future__ import annotations

from fastoffload import _native
from fastoffload.config import _ISAS, Config
from fastoffload.errors import ConfigError

_CPUS_TO_SPARE_ONE = 8
_ENOUGH_WORKERS = 12  # To keep the RAM busy, beside PCIe.
_STREAM_THREADS = 3  # They feed the copies each way, and the kernels.


def worker_count(
    config: Config, topology: _native.Topology, sharers: int = 1, *, has_gpu: bool = False
) -> int:
    """Never from OMP_NUM_THREADS, which torchrun sets to 1. `sharers` ranks use the same CPUs."""
    if isinstance(config.threads, int):
        return config.threads
    cpus = max(_native.cpu_count(topology) // sharers, 1)
    # The training thread launches the next forward pass while the workers update.
    most = cpus - 1 if cpus >= _CPUS_TO_SPARE_ONE else cpus
    return min(most, max(most - _STREAM_THREADS, _ENOUGH_WORKERS)) if has_gpu else most


def isa_code(config: Config) -> int:
    usable = ["auto", *_native.supported_isas()]
    if config.isa not in usable:
        raise ConfigError(
            f"isa={config.isa!r} cannot run on this CPU. Use {' or '.join(map(repr, usable))}."
        )
    return _ISAS.index(config.isa)
