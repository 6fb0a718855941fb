"""The script's training as a plain torch loop, which measures what 16 bits cost."""

import copy
from typing import Any

import torch

from .train import ACCUMULATION, WEIGHT_DECAY, make_data, make_model

Steps = list[dict[str, Any]]


def _replay(steps: Steps, dtype: torch.dtype, device: str, max_norm: float) -> Steps:
    """With the rates, scales and skips of `steps`, and fp32 master weights."""
    master = make_model().to(device)
    model = copy.deepcopy(master).to(dtype)
    pairs = list(zip(master.parameters(), model.parameters(), strict=True))
    adam = torch.optim.AdamW(master.parameters(), weight_decay=WEIGHT_DECAY)
    rows: Steps = []
    for step, *data in zip(steps, *(each.to(device) for each in make_data()), strict=True):
        losses = [model(a, labels=b).loss / ACCUMULATION for a, b in zip(*data, strict=True)]
        rows.append({"losses": [loss.item() for loss in losses], "log": {}})
        if step["skipped"]:
            continue
        scale = step["scales"][0]
        for loss in losses:
            (loss * scale).backward()
        for weight, rounded in pairs:
            weight.grad, rounded.grad = rounded.grad.float() / scale, None
        norm = torch.nn.utils.clip_grad_norm_(master.parameters(), max_norm)
        rows[-1]["log"]["grad_norm"] = norm.item()
        adam.param_groups[0]["lr"] = step["rate"]
        adam.step()
        for weight, rounded in pairs:
            rounded.data.copy_(weight.data)
    return rows


def replays(steps: Steps, device: str, max_norm: float) -> dict[str, Steps]:
    """Two that are right, and two with a mistake that the comparison should be able to see."""
    applied = [step for step in steps if not step["skipped"]]
    earlier = iter([0.0, *(step["rate"] for step in applied)])
    late = [step if step["skipped"] else step | {"rate": next(earlier)} for step in steps]
    return {
        "fp32": _replay(steps, torch.float32, device, max_norm),
        "fp16": _replay(steps, torch.float16, device, max_norm),
        "no clipping": _replay(steps, torch.float32, device, float("inf")),
        "rates one step late": _replay(late, torch.float32, device, max_norm),
    }
