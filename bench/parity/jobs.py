"""Starts the script under each engine, all at once, and collects what it wrote."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ENGINES = "deepspeed", "fastoffload"
_ROOT = Path(__file__).parents[2]
_SCRIPT = str(Path(__file__).with_name("train.py"))
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _launcher(engine: str, has_gpu: bool) -> tuple[list[str], dict[str, str]]:
    if engine == "fastoffload":
        return ["-m", "fastoffload", "run", "--num_gpus", "1", _SCRIPT], {}
    # What the deepspeed launcher sets. It would import DeepSpeed twice more to do so.
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_SIZE": "1"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
    return [_SCRIPT] if has_gpu else ["-m", f"{__package__}.on_cpu"], variables


class Job:
    def __init__(self, engine: str, config: Path, max_norm: float, *, has_gpu: bool) -> None:
        self._directory = config.with_name(f"{config.stem}.{engine}")
        self._directory.mkdir()
        command, variables = _launcher(engine, has_gpu)
        with (self._directory / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *command, config, self._directory, str(max_norm)],
                cwd=_ROOT,
                env={"OMP_NUM_THREADS": "1", **os.environ, **_LOOPBACK, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def stop(self) -> None:
        """The ranks of `fastoffload run` die with it."""
        self._process.kill()
        self._process.wait()

    def finish(self, deadline: float) -> dict[str, Any]:
        """A job that fails or is too late still gives the steps that it took."""
        status: int | str
        try:
            status = self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.stop()
            status = "out of time"
        file = self._directory / "steps.jsonl"
        lines = file.read_text().splitlines() if file.exists() else []
        output = (self._directory / "log").read_text(errors="replace")
        return {"status": status, "steps": list(map(json.loads, lines)), "output": output}
