"""python -m bench.parity [FILE or FOLDER ...] --out DIR"""

import argparse
import importlib.metadata
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from . import files
from .jobs import ENGINES, Job

_PACKAGES = "deepspeed", "torch", "transformers", "accelerate"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.parity")
    add = parser.add_argument
    add("paths", nargs="*", type=Path, help="DeepSpeed files, or their folder (default: its own)")
    add("--out", type=Path, required=True, help="the folder for parity.json, with every step")
    add("--window", type=int, default=6, help="fp16.loss_scale_window, in place of the files'")
    # DeepSpeed halves the gradient when its scale doubles. Clipping this hard cancels that.
    add("--max-grad-norm", type=float, default=0.5, help="Trainer's argument")
    add("--timeout", type=float, default=900, help="seconds until the jobs are ended")
    add("--saved", action="store_true", help="judge the parity.json that is there, with no jobs")
    return parser


def _train(configs: dict[str, Any], max_norm: float, timeout: float) -> dict[str, Any]:
    deadline, has_gpu = time.monotonic() + timeout, torch.cuda.is_available()
    records = {name: {"config": config} for name, config in configs.items()}
    with tempfile.TemporaryDirectory(prefix="parity-") as directory, ExitStack() as stack:
        jobs = {}
        for name, config in configs.items():
            file = Path(directory, f"{name}.json")
            file.write_text(json.dumps(config, indent=2))
            for engine in ENGINES:
                jobs[name, engine] = job = Job(engine, file, max_norm, has_gpu=has_gpu)
                stack.callback(job.stop)
        importlib.import_module(".train", __package__).make_model()  # Imports, while they run.
        for (name, engine), job in jobs.items():
            records[name][engine] = job.finish(deadline)
    return records


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    saved, has_gpu = options.out / "parity.json", torch.cuda.is_available()
    try:
        if options.saved:
            result = json.loads(saved.read_text())
        else:
            versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
            configs = files.choose(options.paths, options.window)
            options.out.mkdir(parents=True, exist_ok=True)
    except importlib.metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed, and the comparison runs it. Install it.")
    except (OSError, ValueError) as error:
        parser.error(f"{error}. Give files of plain JSON, and a folder that can be written.")
    if not options.saved:
        result = {"versions": versions, "max_grad_norm": options.max_grad_norm}
        result["files"] = _train(configs, options.max_grad_norm, options.timeout)
        result["device"] = torch.cuda.get_device_name() if has_gpu else "CPU"
        saved.write_text(json.dumps(result))  # At once, in case what follows is cut short.

    from . import plain, verdict  # transformers takes seconds, which the jobs need not wait for.

    print(result["device"], *(f"{name} {v}" for name, v in result["versions"].items()), sep=", ")
    verdicts, max_norm = [], result["max_grad_norm"]
    for name, record in result["files"].items():
        if "plain" not in record and verdict.is_whole(record["deepspeed"]):
            steps = record["deepspeed"]["steps"]
            record["plain"] = plain.replays(steps, "cuda" if has_gpu else "cpu", max_norm)
            if not options.saved:
                saved.write_text(json.dumps(result))
        verdicts.append(verdict.agrees(name, record, max_norm))
    print("The engines agree." if all(verdicts) else f"The check failed. Every step is in {saved}.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
