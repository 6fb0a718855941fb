"""python -m bench.examples JOB --json FILE [flags for the script]"""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..training.memory import meminfo
from ..training.sizes import GIB
from ..training.supervisor import supervise


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    ranks: int
    gpu_gib: int  # 2 GiB less than the card, which also holds the CUDA context and NCCL's buffers.
    batch: int
    length: int
    flags: str


# Each evaluates once, after its last step. {steps} is the number of steps.
JOBS = {
    "whisper": Job(
        ranks=2,
        gpu_gib=14,
        batch=16,
        length=64,
        flags="--warmup_steps 0 --generation_max_length 64 --save_steps {steps}",
    ),
    "glm": Job(
        ranks=2,
        gpu_gib=30,
        batch=1,
        length=512,
        flags="--save_only_model --save_total_limit 1 --save_steps {steps}",
    ),
    "flan_t5": Job(
        ranks=1,
        gpu_gib=78,
        batch=4,
        length=512,
        flags="--learning_rate 1e-5 --generation_max_length 64 --save_strategy no",
    ),
}
_COMMON_FLAGS = (
    "--max_steps {steps} --eval_strategy steps --eval_steps {steps} --logging_steps 1 "
    "--lr_scheduler_type constant --report_to none --disable_tqdm true"
)
_LOSS_SCALE = 1024  # So that a short run does not spend its steps finding one.
_TINY_LENGTH = 16


def _parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="python -m bench.examples",
        description="Run an example at full shape. Other flags go to its script.",
        allow_abbrev=False,
    )
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--json", type=Path, help="where the result goes")
    parser.add_argument("--steps", type=int, default=5, help="all but two are measured")
    parser.add_argument("--timeout", type=float, default=600, help="in seconds")
    parser.add_argument("--scratch", help="a directory with room for the saved models")
    parser.add_argument("--tiny", action="store_true", help="a model small enough for a CPU")
    return parser.parse_known_args()


def main() -> int:
    options, script_flags = _parse()
    job = JOBS[options.job]
    flags = f"{_COMMON_FLAGS} {job.flags}".format(steps=options.steps).split() + script_flags
    os.environ.setdefault("FASTOFFLOAD_INITIAL_LOSS_SCALE", str(_LOSS_SCALE))
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        request = {
            **dataclasses.asdict(job),
            "job": options.job,
            "shape": options.job + ("-tiny" if options.tiny else ""),
            "length": _TINY_LENGTH if options.tiny else job.length,
            "flags": flags,
            "scratch": scratch,
        }
        command = [sys.executable, "-m", f"{__package__}.child", json.dumps(request)]
        # Ended short of the machine's RAM, before the kernel picks a process of its own.
        ram_cap = meminfo()["MemAvailable"] - 2 * GIB
        result = supervise(
            options.job, command, ranks=job.ranks, ram_cap=ram_cap, timeout=options.timeout
        )
    summary = {
        "job": options.job,
        "peak_ram_bytes": result.peak_ram_bytes,
        "peak_gpu_bytes": result.facts.get("gpu_reserved_bytes"),
        "step_seconds": result.step_seconds if result.measured_steps else None,
        "losses": result.losses,
        "error": result.error,
    }
    print(json.dumps(summary))
    if options.json:
        details = {"request": request, "result": dataclasses.asdict(result)}
        options.json.write_text(json.dumps(summary | details, indent=1))
    return bool(result.error)


if __name__ == "__main__":
    sys.exit(main())
