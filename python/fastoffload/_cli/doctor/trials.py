"""The doctor's training runs, each in processes of its own, since they may crash or hang."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from fastoffload._cli.doctor.findings import Finding

TIMEOUT_SECONDS = 180
STAGE, RESULT = "fastoffload-stage: ", "fastoffload-result: "
_PROGRAM = "fastoffload._cli.doctor.trial"
_REPORT = "Report this as a bug, with all of this output."
_MEND_NCCL = (
    "Try again with NCCL_P2P_DISABLE=1. If that passes, train with it, or turn off ACS and the "
    "IOMMU. NCCL_DEBUG=INFO says more. In Docker, pass --shm-size=1g."
)


def _environment(rank: int) -> dict[str, str]:
    """The trial sets its own budgets, and its ranks listen on loopback only."""
    kept = {name: text for name, text in os.environ.items() if not name.startswith("FASTOFFLOAD_")}
    return kept | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def _marked(output: str, mark: str) -> str | None:
    return output.rpartition(mark)[2].splitlines()[0] if mark in output else None


def _run(check: str, remedy: str, count: int, swap_dir: Path, devices: Sequence[str]) -> Finding:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        paths = [str(folder / "store"), str(swap_dir)]
        command = [sys.executable, "-m", _PROGRAM, check, *paths, *devices]
        logs = [folder / f"{rank}.log" for rank in range(count)]
        children = []
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                child = subprocess.Popen(command, env=_environment(rank), stdout=file, stderr=file)
            stack.callback(child.wait)
            stack.callback(child.kill)
            children.append(child)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            codes = [child.poll() for child in children]
            if any(codes) or None not in codes or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        # One that failed comes before one that is still waiting for it.
        rank = max(range(count), key=lambda rank: (bool(codes[rank]), codes[rank] is None))
        code, output = codes[rank], logs[rank].read_text(errors="replace")
    result = _marked(output, RESULT)
    if code == 0 and result:
        return Finding(check, "ok", result)
    if code is None:
        result = f"no answer in {TIMEOUT_SECONDS} s"
    elif code < 0:
        result = f"it crashed with signal {-code}"
    cause = result or (output.strip().splitlines() or [f"exit code {code}"])[-1]
    stage = _marked(output, STAGE) or "starting"
    return Finding(check, "blocker", f"{stage}: {cause}", remedy)


def check_tiers(devices: Sequence[str], swap_dir: Path) -> Finding:
    return _run("training", _REPORT, 1, swap_dir, devices)


def check_ranks(devices: Sequence[str], swap_dir: Path) -> Finding:
    return _run("ranks", _MEND_NCCL, len(devices), swap_dir, devices)
