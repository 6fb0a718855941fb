"""A small GPT from random weights, for one epoch. Every seed and format has a process."""

import argparse
import copy
import dataclasses
import multiprocessing
import os
import queue
from multiprocessing.queues import Queue

import numpy as np
import torch

import fastoffload

from . import curves, loop, source_text
from .small_gpt import HEAD_WIDTH, SmallGPT

_HELD_OUT_BATCH = 64
_PADDING_NBYTES = 1 << 18


def run(args: argparse.Namespace) -> None:
    if args.width % HEAD_WIDTH:
        raise SystemExit(f"--width {args.width} is not a multiple of {HEAD_WIDTH}")
    runs = [(seed, moments) for seed in range(args.seeds) for moments in curves.MOMENTS]
    context = multiprocessing.get_context("spawn")
    texts, reports = context.Queue(), context.Queue()
    texts.cancel_join_thread()  # A worker that has failed takes none.
    workers = [
        context.Process(target=_train, args=(args, *each, texts, reports), daemon=True)
        for each in runs
    ]
    for worker in workers:  # They import torch while the text is tokenized.
        worker.start()
    train, held_out = source_text.sequences(
        args.steps * args.batch, args.held_out, args.sequence + 1, args.vocabulary
    )
    for _ in workers:
        texts.put((train.int().numpy(), held_out.int().numpy()))

    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    settings = vars(args) | {"machine": machine, "torch": torch.__version__}
    latest: dict[tuple[int, str], curves.Curve] = {}
    while sum(len(curve.train) for curve in latest.values()) < len(runs) * args.steps:
        try:
            curve = reports.get(timeout=1)
        except queue.Empty:
            curve = None
        if any(worker.exitcode for worker in workers):
            raise SystemExit("A run failed, so the others were ended.")
        if curve is not None:
            latest[curve.seed, curve.moments] = curve
            if args.json:
                curves.write(args.json, "A small GPT, from scratch", settings, [*latest.values()])
    print(curves.compare([*latest.values()]))


def _weights_only_nbytes(model: SmallGPT, dtype: torch.dtype) -> int:
    """Room for the weights and one layer's gradient on its way, so that the state stays in RAM.

    Tensors this small take longer to update by torch's kernels, which give the same bits.
    """
    whole, *layers = (
        sum(p.numel() for p in part.parameters()) for part in (model, model.head, model.blocks[0])
    )
    return (whole + max(layers)) * dtype.itemsize + _PADDING_NBYTES


def _train(
    args: argparse.Namespace,
    seed: int,
    moments: str,
    texts: "Queue[tuple[np.ndarray, np.ndarray]]",
    reports: "Queue[curves.Curve]",
) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = SmallGPT(args.vocabulary, args.sequence, args.width, args.layers)
    train, held_out = (torch.from_numpy(rows).long() for rows in texts.get())
    batches = train[torch.randperm(len(train))].view(args.steps, args.batch, -1)
    size = max(n for n in range(1, _HELD_OUT_BATCH + 1) if len(held_out) % n == 0)
    held_out = held_out.view(-1, size, held_out.shape[1])

    runs = args.seeds * len(curves.MOMENTS)
    threads = max(len(os.sched_getaffinity(0)) // runs, 1)
    config = fastoffload.Config(moments=moments, threads=threads, verbose=seed == 0)
    dtype = None
    if loop.DEVICE.type == "cuda":
        dtype = torch.bfloat16
        share = torch.cuda.get_device_properties(0).total_memory // (2 * runs)
        rest = share - _weights_only_nbytes(model, dtype)
        config = dataclasses.replace(config, gpu_memory=share, activation_memory=rest)
    for curve in loop.train(model, model, batches, held_out, args, seed, config, dtype):
        reports.put(copy.deepcopy(curve))  # A thread pickles it later, while it grows.
