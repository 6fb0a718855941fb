"""The job that this process is about to run, as a scenario."""

from collections.abc import Mapping
from typing import Any

import torch

from fastoffload import _native
from fastoffload._engine.prepare import Limits
from fastoffload._forecast.advice import SETTINGS
from fastoffload._planning import hardware
from fastoffload._planning.scenario import Scenario
from fastoffload._ranks.world import Ranks
from fastoffload._system import pcie
from fastoffload.config import Config, _swap_dirs


def _gpus(limits: Limits, config: Config, ranks: Ranks) -> dict[str, Any]:
    name, nbytes, links = hardware.NO_GPU, None, pcie.Topology([], has_nvlink=False)
    if limits.computing.type == "cuda":
        card, links = torch.cuda.get_device_properties(limits.computing), pcie.detect()
        name, nbytes = hardware.card_like(card.name) or hardware.USUAL_CARD, card.total_memory
        if config.gpu_memory == "auto":  # What the engine found, whoever holds the rest.
            nbytes = (limits.device.total or 0) - limits.device.taken + hardware.CONTEXT_NBYTES
            nbytes += hardware.NCCL_DEVICE_NBYTES * (ranks.size > 1)
    return {
        "gpu": name,
        "card_nbytes": nbytes,
        "pcie": links.slowest_link,
        "gpus_per_switch": links.gpus_per_switch,
        "nvlink": links.has_nvlink,
    }


def scenario_of(limits: Limits, config: Config, job: Mapping[str, Any]) -> Scenario:
    """`job` has the fields that neither the machine nor the settings give."""
    ranks, total = Ranks.current(), _native.read_limits()[0]
    used = max(total - limits.host.free, 0)
    each = min(used // ranks.local_size, hardware.PROCESS_NBYTES)
    settings = {name: getattr(config, name) for name in SETTINGS}
    settings["threads"] = limits.workers
    return Scenario(
        **job,
        **_gpus(limits, config, ranks),
        **settings,
        evaluate=False,
        gpus=ranks.local_size,
        share_gpu=False,
        machines=ranks.machine_count,
        ram=total,
        ram_in_use=used - ranks.local_size * each,
        process_memory=each,
        swap_dir=tuple(map(str, _swap_dirs(config))),
        disk_free=limits.disk_free,
        known_card={},
        known_rates={},
    )
