"""One run on the engine: AdamW, clipping, a linear warm-up and a linear decay to zero."""

import argparse
import time
from typing import Any

import numpy as np
import torch
import transformers

import fastoffload

from .curves import DTYPES, FORMATS, Curve
from .small_gpt import SmallGPT

_WARM_UP_PARTS = 20
_HELD_OUT_BATCHES = 32
_LOSS_SCALE = 1024  # Low enough that no run skips a step which its twin takes.
_DIGITS = 4


class _Pretrained(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()  # No dropout.

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        logits = self.model(batch[:, :-1], use_cache=False).logits.flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits.float(), batch[:, 1:].flatten())


def _config(curve: Curve, processes: int) -> fastoffload.Config:
    settings: dict[str, Any] = {"threads": 1, "initial_loss_scale": _LOSS_SCALE, "verbose": False}
    if torch.cuda.is_available():  # The rest is for the processes' contexts.
        share = torch.cuda.get_device_properties(0).total_memory * 3 // (4 * processes)
        settings |= {"gpu_memory": share, "activation_memory": share // 3}
    return fastoffload.Config(**settings | FORMATS[curve.format])


def train(curve: Curve, args: argparse.Namespace, rows: np.ndarray, held_out: np.ndarray) -> Curve:
    """Fill in the losses of `curve`."""
    torch.set_num_threads(1)
    torch.manual_seed(curve.seed)
    model: torch.nn.Module
    if args.command == "scratch":
        model = SmallGPT(args.vocabulary, args.sequence, args.width, args.layers)
    else:
        model = _Pretrained(args.model)
    model.to(getattr(torch, DTYPES[args.weights])).float()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batches = torch.tensor(rows)[torch.randperm(len(rows))].to(device).long().split(args.batch)
    unseen = torch.tensor(held_out, device=device).long().chunk(_HELD_OUT_BATCHES)

    adamw = torch.optim.AdamW(model.parameters(), curve.rate)
    dtype = getattr(torch, DTYPES[curve.dtype])
    _, optimizer = fastoffload.prepare(model, adamw, _config(curve, args.processes), dtype=dtype)
    warm_up = args.steps // _WARM_UP_PARTS
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warm_up, args.steps)

    @torch.no_grad()
    def evaluate(step: int) -> None:
        loss = float(sum(model(batch) * len(batch) for batch in unseen)) / len(held_out)
        curve.held_out_steps.append(step)
        curve.held_out.append(round(loss, _DIGITS))
        print(f"{time.strftime('%T')} {curve.name}, step {step}: held out {loss:.4f}", flush=True)

    evaluate(0)
    losses = []
    for step, batch in enumerate(batches, start=1):
        loss = model(batch)
        optimizer.scale(loss).backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
        if step % args.every == 0 or step == args.steps:
            evaluate(step)
    curve.train = [round(loss, _DIGITS) for loss in torch.stack(losses).tolist()]
    return curve
