"""The rates that ``fastoffload plan`` uses, and reading them from ``fastoffload bench --json``."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastoffload.errors import ConfigError

Row = Mapping[str, Any]

RATES = {
    "gpu_tflops": ("TFLOP/s", "that a GPU sustains in forward and backward"),
    "link_rate": ("GB/s", "one way between RAM and a GPU that has its link to itself"),
    "reduction_rate": ("GB/s", "that each GPU sends to other ranks"),
    "disk_rate": ("GB/s", "read and written together, over all swap directories"),
    "cpu_adam_rate": ("Gparam/s", "that a machine's CPUs update"),
    "gpu_adam_rate": ("Gparam/s", "that a GPU updates"),
}


def read_rows(path: Path) -> list[Row]:
    """The rows of every list in the file's JSON object."""
    remedy = "Give a file with the output of `fastoffload bench all DIR --json`."
    try:
        content = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read --rates {path}: {error}. {remedy}") from None
    lists = content.values() if isinstance(content, dict) else ()
    rows: list[Row] = [
        row
        for each in lists
        if isinstance(each, list)
        for row in each
        if isinstance(row, dict) and row.get("benchmark") in ("link", "swap", "adam")
    ]
    if not rows:
        raise ConfigError(f"--rates {path} has no result of link, swap or adam. {remedy}")
    return rows


def rates_in(rows: Sequence[Row], dtype: str, *, on_gpu: bool) -> dict[str, float]:
    def best(key: str = "gb_per_s", **wanted: object) -> float:
        values = (row.get(key) for row in rows if wanted.items() <= row.items())
        return max(
            (v for v in values if isinstance(v, int | float) and 0 < v < math.inf), default=0
        )

    # A step writes about as much as it reads, at the same time.
    read, write, disk = (best(benchmark="swap", pattern=p) for p in ("read", "write", "mixed"))
    if not disk and read and write:
        disk = 2 / (1 / read + 1 / write)
    adam = best("gparam_per_s", benchmark="adam", dtype=dtype)
    rates = {
        "link_rate": best(benchmark="link", direction="h2d", stand_in=not on_gpu),
        "disk_rate": disk,
        "cpu_adam_rate": adam or best("gparam_per_s", benchmark="adam"),
    }
    return {name: rate for name, rate in rates.items() if rate}
