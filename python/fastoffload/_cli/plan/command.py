"""``fastoffload plan``: will a job fit, and how fast will it be?"""

import argparse
import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fastoffload import _native
from fastoffload._cli.plan import rates
from fastoffload._forecast.advice import SETTINGS
from fastoffload._planning.hardware import CARDS, PCIE_RATES
from fastoffload._planning.summary import TYPICAL_ENDURANCE_TB
from fastoffload._sizes import MIB, parse_size
from fastoffload.config import Config
from fastoffload.errors import ConfigError, UnsupportedError

if TYPE_CHECKING:
    from fastoffload._frontends.deepspeed.reading import Reading

SUMMARY = "predict whether a model fits, its RAM and its step time, from config.json"

EXIT_DOES_NOT_FIT = 1


def main(argv: Sequence[str]) -> int:
    args = _make_parser().parse_args(argv)
    reading = None if args.deepspeed is None else _take_deepspeed(args)
    given = {name: value for name in SETTINGS if (value := getattr(args, name)) is not None}
    config = Config(swap_dir=None, **given)  # It would make the directory.
    measured = [row for path in args.rates for row in rates.read_rows(path)]
    total, available, _ = _native.read_limits()  # Before torch takes its part.
    try:
        from fastoffload._cli.plan import inputs, report
        from fastoffload._frontends.deepspeed import meaning
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers"):
            raise
        raise UnsupportedError(
            f"planning needs {error.name}, which is not installed. "
            "Run `pip install torch transformers`."
        ) from None
    question = inputs.Question(args, config, measured, total, available)
    if reading:
        meaning.check_dtype(reading, question.scenario.dtype)
    answer = report.Report(question, args.ssd_endurance)
    if args.json:
        extra = {"deepspeed": asdict(reading)} if reading else {}
        print(json.dumps(answer.as_json() | extra, indent=2))
    else:
        print(*([*reading.lines(), ""] if reading else []), answer.as_text(), sep="\n")
    return 0 if answer.forecast.fits else EXIT_DOES_NOT_FIT


def _take_deepspeed(args: argparse.Namespace) -> "Reading":
    """The file stands in for the flags that are not given."""
    from fastoffload._frontends.deepspeed.reading import read

    reading = read(args.deepspeed)
    dtypes = [name for name in ("fp16", "bf16") if reading.given(f"{name}.enabled")]
    args.dtype = args.dtype or next(iter(dtypes), None)
    args.batch = args.batch or reading.given("train_micro_batch_size_per_gpu")
    args.accumulate = args.accumulate or reading.given("gradient_accumulation_steps")
    if args.swap_dir is None and not os.environ.get("FASTOFFLOAD_SWAP_DIR"):
        args.swap_dir = os.pathsep.join(filter(None, reading.nvme_paths)) or None
    return reading


def _count(most: int, text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count. Give 1 to {most:,}.")
    return int(text)


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1e-6 <= number <= 1e6:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number from 0.000001 to 1,000,000. Give it with no unit."
        )
    return number


def _size(text: str) -> int:
    try:
        size = parse_size("size", text)
    except ConfigError:
        size = -1
    if not isinstance(size, int) or (size < MIB and size != 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Give one like 64GiB or '64 GB'.")
    return size


def _pcie(text: str) -> str:
    if text not in [f"{gen}x{lanes}" for gen in PCIE_RATES for lanes in (1, 2, 4, 8, 16)]:
        raise argparse.ArgumentTypeError(f"{text!r} is not a generation and lanes, such as 4x8.")
    return text


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastoffload plan",
        description="Predict where a fine-tuning job's bytes go, its peak RAM and its step "
        "time. It needs no weights and no GPU. What is not described is taken from this machine, "
        "or assumed, and the answer says which.",
        epilog="The exit status is 0 if the job fits, 1 if it does not, and 2 for bad input.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a hub name, a directory or a config.json")
    parser.add_argument("--json", action="store_true", help="answer in JSON")

    def count(most: int) -> dict[str, object]:
        return {"type": partial(_count, most), "metavar": "N"}

    size = {"type": _size, "metavar": "SIZE"}
    number = {"type": _positive, "metavar": "X"}
    switch = {"action": "store_true", "default": None}
    groups: dict[str, dict[str, tuple[str, dict]]] = {  # type: ignore[type-arg]
        "the job": {
            "deepspeed": (
                "a DeepSpeed configuration: show how it is read, and plan with it",
                {"metavar": "FILE"},
            ),
            "dtype": ("default: bf16 where the GPU has it", {"choices": ["bf16", "fp16", "fp32"]}),
            "optimizer": (
                "muon: with AdamW for all but the layers' matrices (default: adamw)",
                {"choices": ["adamw", "adafactor", "lion", "muon", "sgd"]},
            ),
            "lora": ("train only LoRA adapters of this rank, which needs PEFT", count(1 << 12)),
            "lora-targets": (
                "the modules that get one, such as q_proj,v_proj (default: all-linear)",
                {"metavar": "NAMES"},
            ),
            "batch": ("sequences in each GPU's micro-batch (default: 1)", count(1 << 16)),
            "seq-len": ("tokens in a sequence (default: 1024)", count(1 << 24)),
            "accumulate": ("micro-batches in a step (default: 1)", count(1 << 16)),
            "gradient-checkpointing": ("recompute each layer in backward", switch),
            "evaluate": ("evaluate one micro-batch after every step", switch),
            "loop": (
                "manual: prepare() with no autocast (default: trainer)",
                {"choices": ["trainer", "manual"]},
            ),
        },
        "the machine (default: this one)": {
            "gpu": (
                f"one of {', '.join(CARDS)}",
                {"type": str.lower, "choices": CARDS, "metavar": "NAME"},
            ),
            "gpu-capacity": ("the card's memory, for one that is not listed", size),
            "gpu-peak-tflops": ("its data sheet's dense TFLOP/s in 16 bits", number),
            "gpu-bandwidth": ("its memory's GB/s", number),
            "gpus": ("GPUs in each machine, with a rank each", count(64)),
            "share-gpu": ("those ranks all use one GPU, and divide its rates", switch),
            "pcie": ("each slot's generation and lanes", {"type": _pcie, "metavar": "4x8"}),
            "gpus-per-switch": ("GPUs that share one PCIe link to the CPU", count(64)),
            "nvlink": ("the GPUs have NVLink between them", switch),
            "machines": ("machines, all alike (default: 1)", count(1024)),
            "ram": ("each machine's RAM, for the whole job", size),
            "process-memory": ("the RAM that each rank needs beside the engine's", size),
            "disk-free": ("free space for swap on each machine", size),
            "ssd-endurance": (
                "the terabytes that the SSD is rated to write (default: %(default)s)",
                {"type": _positive, "metavar": "TB", "default": TYPICAL_ENDURANCE_TB},
            ),
        },
        "engine settings (also FASTOFFLOAD_<NAME> variables)": {
            setting.name.replace("_", "-"): (setting.metadata["help"], {})
            for setting in fields(Config)
            if setting.name in ("swap_dir", *SETTINGS)
        },
        "rates (default: those of --rates, or else typical ones)": {
            "rates": (
                "what `fastoffload bench --json` printed; may be repeated",
                {"type": Path, "metavar": "FILE", "action": "append", "default": []},
            ),
            **{
                name.replace("_", "-"): (f"{unit} {what}", number)
                for name, (unit, what) in rates.RATES.items()
            },
        },
    }
    for title, flags in groups.items():
        group = parser.add_argument_group(title)
        for flag, (help_text, options) in flags.items():
            group.add_argument(f"--{flag}", help=help_text, **options)
    return parser
