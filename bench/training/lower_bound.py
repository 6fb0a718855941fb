"""The least time that a step can take, from the caps and the machine's measured bandwidth alone.

Nothing here comes from fastoffload's planner, or from the bytes that the engine moved.
"""

import json
import subprocess
import sys
from typing import Any

import psutil

from .jobs import GIB, Job
from .supervisor import Result

# Bytes for a parameter. The state is its weight, the low half of its master weight, its gradient
# and its two moments. In 8 bits, 64 pairs of moments share 4 bytes of scales.
_WEIGHT = _GRADIENT = 2
STATE = {"fp32": 14, "8bit": 8 + 4 / 64}


def measure_bandwidth(swap_dir: str | None) -> dict[str, float]:
    """In GB/s: `ram` over all NUMA nodes, `h2d`, `d2h` and `both` over PCIe, and `swap`."""
    passes = [row for row in _bench("ram") if row["pattern"] == "read-modify-write"]
    rates = {"ram": sum(row["gb_per_s"] for row in passes)}
    rates |= {row["direction"]: row["gb_per_s"] for row in _bench("link")}
    if swap_dir:  # A disk needs longer than RAM to get past its caches.
        rows = _bench("swap", swap_dir, "--size=4GiB", "--seconds=2")
        disk = {row["pattern"]: row["gb_per_s"] for row in rows}
        # A step writes as much as it reads, either at the same time or by turns.
        rates["swap"] = max(disk["mixed"], 2 / (1 / disk["read"] + 1 / disk["write"]))
    return rates


def _bench(name: str, *arguments: str) -> Any:
    command = [sys.executable, "-m", "fastoffload", "bench", name, "--seconds=0.3", *arguments]
    return json.loads(subprocess.check_output([*command, "--json"]))["results"]


def lower_bound(job: Job, compute: Result, rates: dict[str, float]) -> dict[str, float]:
    """Seconds, by the resource that needs them. The largest is the bound.

    The memory that forward and backward need by themselves is taken off the caps. Micro-batches
    add no traffic, since they can go through each block together. The GPUs count as one.
    """
    alone, state = compute.ranks[0], STATE[job.settings.get("moments", "fp32")]
    gpu = job.ranks * max((job.gpu_cap * GIB or alone.gpu_nbytes) - alone.activation_nbytes, 0)
    ram = max((job.ram_cap * GIB or psutil.virtual_memory().total) - compute.peak_ram_nbytes, 0)
    # Keeping a weight on the GPU saves most, so weights come first. What is left over keeps whole
    # parameters, which then move nothing.
    spare = gpu - _WEIGHT * alone.parameters
    on_host = max(alone.parameters - max(spare, 0) / (state - _WEIGHT), 0)
    # The others send their gradient down and get their new weight. A weight that the GPU cannot
    # keep comes again for backward, and for an evaluation.
    h2d = _WEIGHT * on_host + (1 + job.evaluate) * max(-spare, 0)
    d2h = _GRADIENT * on_host
    pcie = max(h2d / rates["h2d"], d2h / rates["d2h"], (h2d + d2h) / rates["both"])
    # Whichever processor updates it, what is in RAM is read, and all but a gradient is written.
    elsewhere = max(state * alone.parameters - gpu, 0)
    update = (2 * elsewhere - min(_GRADIENT * alone.parameters, elsewhere)) / rates["ram"] / 1e9
    terms = {
        "compute": compute.median(),
        "PCIe": pcie / 1e9 / (min(len(alone.gpus), job.ranks) or 1),
        # Clipping needs the whole gradient, so no update can start before backward has ended.
        "update": update + (alone.backward_seconds if job.clip else 0),
    }
    if "swap" in rates:  # What fits nowhere else is read once and written once.
        swapped = max(elsewhere - ram, 0)
        terms["swap"] = 2 * swapped / rates["swap"] / 1e9
    return terms
