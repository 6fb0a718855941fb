"""``fastoffload demo``: fine-tune a pretrained model under a budget that forces swap."""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path

from fastoffload._cli.demo import corpus
from fastoffload.config import Config, _add_flags, _from_flags
from fastoffload.errors import BudgetError, ConfigError, UnsupportedError

SUMMARY = "fine-tune a small pretrained model through RAM and swap"

# Prose has about four characters to a token, so this leaves plenty to hold out and to shuffle.
CHARACTERS_PER_TOKEN = 16
FEWEST_CHARACTERS = 1 << 20
RAM_FILE_SYSTEMS = ("tmpfs", "ramfs")


def main(argv: Sequence[str]) -> int:
    args = _make_parser().parse_args(argv)
    settings = _from_flags(args)
    if Config(**settings).swap_dir is None:
        settings["swap_dir"] = default_swap_dir()
    if args.data is None:
        text = corpus.python_reference()
    else:
        tokens = args.steps * args.batch_size * args.sequence_length
        text = corpus.read_text(args.data, max(FEWEST_CHARACTERS, CHARACTERS_PER_TOKEN * tokens))

    try:
        from fastoffload._cli.demo import finetune
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers", "accelerate"):
            raise
        raise UnsupportedError(
            f"the demo needs {error.name}, which is not installed. "
            "Run `pip install torch transformers accelerate`."
        ) from None
    try:
        finetune.run(args, text, settings)
    except BudgetError as error:  # The lines after the first are code for a script.
        raise BudgetError(str(error).splitlines()[0]) from None
    return 0


def default_swap_dir() -> Path:
    """A directory on a disk. Swap files have no name, so nothing is made there or left behind."""
    home = Path(os.path.expanduser("~"))
    candidates = [Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache"), home, Path("/var/tmp")]
    for path in candidates:
        usable = os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)
        if usable and _file_system(path) not in RAM_FILE_SYSTEMS:
            return path
    raise ConfigError(
        f"none of {', '.join(map(str, candidates))} is a writable directory on a disk. "
        "Pass --swap-dir with a directory on a local SSD."
    )


def _file_system(path: Path) -> str | None:
    device = path.stat().st_dev
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return None
    for mount in mounts:
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return mount.partition(" - ")[2].split()[0]
    return None


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count. Give 1 or more.")
    return int(text)


def _sequence_length(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} leaves no token to predict. Give 2 or more.")
    return int(text)


def _learning_rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 < rate < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number. Try 1e-4.")
    return rate


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastoffload demo",
        description="Fine-tune a pretrained causal language model in fp32 with Trainer, and show "
        "the loss on held-out text before and after. Nothing is saved.",
        epilog="Settings left at their defaults are chosen to force swap: --host-memory is 40% of "
        "the training state, --gpu-memory has room for a few blocks, and --swap-dir is your cache "
        "directory.",
    )
    add = parser.add_argument
    add(
        "--model", default="distilbert/distilgpt2", help="hub name or folder (default: %(default)s)"
    )
    add("--data", type=Path, metavar="FILE", help="UTF-8 text (default: Python's own reference)")
    add("--steps", type=_count, default=12, help="optimizer steps (default: %(default)s)")
    add("--batch-size", type=_count, default=2, help="sequences a step (default: %(default)s)")
    add("--sequence-length", type=_sequence_length, default=128, help="(default: %(default)s)")
    add("--learning-rate", type=_learning_rate, default=1e-4, help="(default: %(default)s)")
    _add_flags(parser)
    return parser
