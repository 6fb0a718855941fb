"""The machine's bandwidths, from ``fastoffload bench``, in the form that the floor needs."""

import json
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import Any

from .floor import Rates
from .saved import Saved

Row = dict[str, Any]

_TIMEOUT_SECONDS = 120
# A disk needs longer than RAM to get past its caches and reach a steady rate.
_SWAP_SECONDS_FACTOR = 4


def measure(
    seconds: float, dtype: str, swap_dir: str | None, swap_nbytes: int, saved: Saved
) -> tuple[list[Row], list[str]]:
    """Return every benchmark's rows, and a message for each benchmark that failed."""
    commands = [["ram"], ["link"], ["adam", "--isa", "auto", "--dtype", dtype]]
    commands = [[*command, "--seconds", str(seconds)] for command in commands]
    if swap_dir is not None:
        swap_seconds = str(seconds * _SWAP_SECONDS_FACTOR)
        commands.append(["swap", swap_dir, "--size", str(swap_nbytes), "--seconds", swap_seconds])
    rows: list[Row] = []
    errors: list[str] = []
    for arguments in commands:
        start = time.monotonic()
        try:
            key = " ".join(arguments)
            new_rows = saved.get(key) or _run(arguments)
            saved.put(key, new_rows)
            rows += new_rows
            outcome = f"up to {_best(new_rows) or 0:.3g} GB/s"
        except (RuntimeError, ValueError, subprocess.TimeoutExpired) as error:
            errors.append(f"{arguments[0]}: {error}")
            outcome = f"failed: {error}"
        seconds = time.monotonic() - start
        print(f"{time.strftime('%T')} [{arguments[0]} {seconds:5.1f} s] {outcome}", flush=True)
    return rows, errors


def rates(rows: list[Row]) -> Rates:
    """The best rate that any row showed: a higher ceiling can only make the floor harder."""
    nodes = {row["node"] for row in rows if row["benchmark"] == "ram"}
    ram = sum(_best(rows, benchmark="ram", pattern="read-modify-write", node=n) or 0 for n in nodes)

    # A step writes as much as it reads, either at the same time or in turns.
    read, write, swap = (
        _best(rows, benchmark="swap", pattern=pattern) for pattern in ("read", "write", "mixed")
    )
    if read and write:
        swap = max(swap or 0, 2 / (1 / read + 1 / write))
    return Rates(
        ram=ram or None,
        h2d=_best(rows, benchmark="link", direction="h2d"),
        d2h=_best(rows, benchmark="link", direction="d2h"),
        both=_best(rows, benchmark="link", direction="both"),
        swap=swap,
    )


def _run(arguments: list[str]) -> list[Row]:
    done = subprocess.run(
        [sys.executable, "-m", "fastoffload", "bench", *arguments, "--json"],
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_SECONDS,
        check=False,
    )
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip()[-400:] or f"exit status {done.returncode}")
    return list(json.loads(done.stdout)["results"])


def _best(rows: Iterable[Row], **wanted: object) -> float | None:
    matching = (row for row in rows if wanted.items() <= row.items() and row.get("gb_per_s"))
    return max((row["gb_per_s"] for row in matching), default=None)
