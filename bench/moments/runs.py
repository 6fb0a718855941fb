"""Every combination of rate, dtype, format and seed, in processes that share the GPU."""

import argparse
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed

import numpy as np
import torch
import transformers

from . import curves, loop, source_text
from .small_gpt import HEAD_WIDTH


def text(args: argparse.Namespace) -> list[np.ndarray]:
    """The sequences to train on, and those to hold out."""
    if args.command == "finetune":
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model).backend_tokenizer
    elif args.width % HEAD_WIDTH:
        raise SystemExit(f"--width {args.width} is not a multiple of {HEAD_WIDTH}")
    else:
        tokenizer = source_text.new_tokenizer(args.vocabulary)
    counts = args.steps * args.batch, args.held_out
    return [s.int().numpy() for s in source_text.sequences(*counts, args.sequence + 1, tokenizer)]


def main(args: argparse.Namespace) -> None:
    wanted = itertools.product(args.rates, range(args.seeds), args.dtypes, args.formats)
    blanks = [curves.Curve(rate=r, seed=s, dtype=d, format=f) for r, s, d, f in wanted]
    args.processes = min(args.processes, len(blanks))
    title = "A small GPT, from scratch"
    if args.command == "finetune":
        title = f"{args.model.split('/')[-1]}, fine-tuned"
    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    settings = vars(args) | {"machine": machine, "torch": torch.__version__}
    rows, done = text(args), []
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        for run in as_completed(pool.submit(loop.train, each, args, *rows) for each in blanks):
            done.append(run.result())
            if args.json:
                curves.write(args.json, title, settings, done)
    print(curves.compare(done))
