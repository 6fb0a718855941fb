"""One run on the engine: AdamW, clipping, a linear warm-up and a linear decay to zero."""

import argparse
import time
from collections.abc import Callable, Iterator

import torch
import transformers

import fastoffload

from .curves import Curve

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Loss = Callable[[torch.Tensor], torch.Tensor]

_WARM_UP_PARTS = 20
_DIGITS = 5


def train(
    model: torch.nn.Module,
    loss_of: Loss,
    batches: torch.Tensor,
    held_out: torch.Tensor,
    args: argparse.Namespace,
    seed: int,
    config: fastoffload.Config,
    dtype: torch.dtype | None = None,
) -> Iterator[Curve]:
    """Yield the curve so far after each evaluation. `held_out` is batched as `batches` is."""
    adamw = torch.optim.AdamW(model.parameters(), args.learning_rate)
    _, optimizer = fastoffload.prepare(model, adamw, config, dtype=dtype)
    warm_up = args.steps // _WARM_UP_PARTS
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warm_up, args.steps)
    batches, held_out = batches.to(DEVICE), held_out.to(DEVICE)
    curve = Curve(seed=seed, moments=config.moments)

    def evaluate() -> Curve:
        model.eval()
        with torch.no_grad():
            loss = torch.stack([loss_of(batch) for batch in held_out]).mean().item()
        model.train()
        curve.held_out_steps.append(len(curve.train))
        curve.held_out.append(round(loss, _DIGITS))
        where = f"seed {seed}, {curve.moments}, step {len(curve.train)}"
        print(f"{time.strftime('%T')} {where}: held-out loss {loss:.4f}", flush=True)
        return curve

    yield evaluate()
    for step, batch in enumerate(batches, start=1):
        loss = loss_of(batch)
        loss.backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        curve.train.append(round(loss.item(), _DIGITS))
        if step % args.every == 0 or step == args.steps:
            yield evaluate()
