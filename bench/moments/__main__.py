"""Train with fp32 and with 8-bit moments, and compare the losses."""

import argparse
import importlib
from pathlib import Path


def _positive(text: str) -> int:
    if int(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text} is not above zero")
    return int(text)


def _new_file(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{Path(text).parent} is not a directory")
    return Path(text)


def _add_training(
    parser: argparse.ArgumentParser, steps: int, batch: int, sequence: int, learning_rate: float
) -> None:
    add = parser.add_argument
    add("--steps", type=_positive, default=steps)
    add("--every", type=_positive, default=100, help="steps between evaluations")
    add("--batch", type=_positive, default=batch)
    add("--sequence", type=_positive, default=sequence)
    add("--learning-rate", type=float, default=learning_rate, help="at its peak")
    add("--json", type=_new_file, metavar="FILE", help="for every step's loss")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.moments", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    finetune = commands.add_parser("finetune", help="a pretrained model, on Python's reference")
    _add_training(finetune, steps=300, batch=1, sequence=96, learning_rate=5e-5)
    finetune.add_argument("--model", default="openai-community/gpt2")
    finetune.add_argument("--seed", type=int, default=0)

    scratch = commands.add_parser("scratch", help="a small new model, on Python source, for a GPU")
    _add_training(scratch, steps=2000, batch=32, sequence=128, learning_rate=1e-3)
    scratch.add_argument("--seeds", type=_positive, default=3, help="all runs go on at once")
    scratch.add_argument("--width", type=_positive, default=256, help="a multiple of 64")
    scratch.add_argument("--layers", type=_positive, default=4)
    scratch.add_argument("--vocabulary", type=_positive, default=4096)
    scratch.add_argument("--held-out", type=_positive, default=512, help="sequences")

    plot = commands.add_parser("plot", help="draw the others' JSON files; needs matplotlib")
    plot.add_argument("files", type=Path, nargs="+")
    plot.add_argument("--output", type=_new_file, required=True, metavar="FILE")

    args = parser.parse_args()
    importlib.import_module(f".{args.command}", __package__).run(args)


if __name__ == "__main__":
    main()
