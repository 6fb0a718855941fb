"""Train with fp32 state and with smaller formats, and compare the losses."""

import argparse
import importlib
from pathlib import Path

from .curves import DTYPES, EXACT, FORMATS, SMALLEST


def _positive(text: str) -> int:
    if int(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text} is not above zero")
    return int(text)


def _new_file(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{Path(text).parent} is not a directory")
    return Path(text)


def _add_training(parser: argparse.ArgumentParser, steps: int, batch: int, held_out: int) -> None:
    add = parser.add_argument
    add("--formats", nargs="+", choices=FORMATS, default=[EXACT, SMALLEST])
    add("--dtypes", nargs="+", choices=DTYPES, default=["fp16", "bf16"])
    add("--weights", choices=DTYPES, default="fp32", help="the model is first rounded to this")
    add("--rates", nargs="+", type=float, default=[1e-5], help="at their peak")
    add("--seeds", type=_positive, default=3)
    add("--steps", type=_positive, default=steps)
    add("--every", type=_positive, default=steps // 10, help="steps between evaluations")
    add("--batch", type=_positive, default=batch)
    add("--sequence", type=_positive, default=128)
    add("--held-out", type=_positive, default=held_out, help="sequences")
    add("--processes", type=_positive, default=12, help="runs that go on at once")
    add("--json", type=_new_file, metavar="FILE", help="for every step's loss")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="python -m bench.moments", description=__doc__)
    commands = top.add_subparsers(dest="command", required=True)

    finetune = commands.add_parser("finetune", help="a pretrained model, on Python source")
    _add_training(finetune, steps=1000, batch=4, held_out=256)
    finetune.add_argument("--model", default="openai-community/gpt2")

    scratch = commands.add_parser("scratch", help="a small new model, on Python source")
    _add_training(scratch, steps=2000, batch=32, held_out=512)
    scratch.add_argument("--width", type=_positive, default=256, help="a multiple of 64")
    scratch.add_argument("--layers", type=_positive, default=4)
    scratch.add_argument("--vocabulary", type=_positive, default=4096)

    plot = commands.add_parser("plot", help="draw the others' JSON files; needs matplotlib")
    plot.add_argument("files", type=Path, nargs="+")
    plot.add_argument("--output", type=_new_file, required=True, metavar="FILE")
    return top


if __name__ == "__main__":
    args = parser().parse_args()
    importlib.import_module(".plot" if args.command == "plot" else ".runs", __package__).main(args)
