"""The DeepSpeed files that are compared."""

import json
from pathlib import Path
from typing import Any

_IN_A_FOLDER = (
    "huggingface__community-events__ds_config",
    "huggingface__transformers__ds_config_zero3",
)


def _own(zero: dict[str, Any], scheduler: str, **params: Any) -> dict[str, Any]:
    params |= dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
    adam = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
    automatic = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    return {
        **dict.fromkeys(automatic, "auto"),
        "fp16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": adam},
        "scheduler": {"type": scheduler, "params": params},
        "zero_optimization": {"offload_optimizer": {"device": "cpu"}, **zero},
    }


def choose(paths: list[Path], window: int) -> dict[str, dict[str, Any]]:
    """By name. Each gets this `loss_scale_window`, and is otherwise as it was written."""
    files: list[Path] = []
    for path in paths:
        files += [path / f"{name}.json" for name in _IN_A_FOLDER] if path.is_dir() else [path]
    configs = {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in files} or {
        "zero2": _own({"stage": 2}, "WarmupLR"),
        "zero3": _own(
            {"stage": 3, "offload_param": {"device": "cpu"}},
            "WarmupDecayLR",
            warmup_type="linear",
            total_num_steps="auto",
        ),
    }
    for config in configs.values():
        config.setdefault("fp16", {"enabled": "auto"})["loss_scale_window"] = window
    return configs
