"""Putting a new scheduler where a checkpoint's run had got to."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch

# These move on a metric, after an evaluation.
_ON_METRIC = ("ReduceLROnPlateau", "GreedyLR")


def load(scheduler: Any, optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """A scheduler leaves the current rates to the optimizer's state, which may be missing."""
    scheduler.load_state_dict(saved)
    for group, rate in zip(optimizer.param_groups, saved.get("_last_lr", ()), strict=False):
        group["lr"] = rate


def replay(scheduler: Any, progress: Any, args: Any) -> None:
    """Make the calls that Trainer made, as far as its state tells."""
    logs = progress.log_history
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the optimizer has not stepped yet.
        if any(cls.__name__ in _ON_METRIC for cls in type(scheduler).__mro__):
            metric = f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"
            for value in (log[metric] for log in logs if metric in log):
                scheduler.step(value)
            return
        overflows = sum(not math.isfinite(log.get("grad_norm") or 0) for log in logs)
        for _ in range(progress.global_step - (overflows if args.fp16 else 0)):
            scheduler.step()
