"""Full fine-tuning of models that do not fit: GPU, RAM and swap as one memory.

Importing this patches nothing, and imports neither torch nor transformers until they are needed.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fastoffload.config import Config
from fastoffload.errors import (
    BudgetError,
    ConfigError,
    EngineError,
    FallbackWarning,
    FastOffloadError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from fastoffload._engine.cpu_adam import CPUAdam
    from fastoffload._engine.loading import loading
    from fastoffload._engine.optimizer import OffloadOptimizer
    from fastoffload._engine.prepare import prepare, release
    from fastoffload._hf.patches import disable, enable
    from fastoffload._hf.trainer import Seq2SeqTrainer, Trainer, TrainerMixin
    from fastoffload._saving import export_fp32, load_checkpoint, save_checkpoint

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "CPUAdam",
    "Config",
    "ConfigError",
    "EngineError",
    "FallbackWarning",
    "FastOffloadError",
    "OffloadOptimizer",
    "Seq2SeqTrainer",
    "Trainer",
    "TrainerMixin",
    "UnsupportedError",
    "disable",
    "enable",
    "export_fp32",
    "load_checkpoint",
    "loading",
    "prepare",
    "release",
    "save_checkpoint",
]

_LAZY = {
    "CPUAdam": "_engine.cpu_adam",
    "OffloadOptimizer": "_engine.optimizer",
    "loading": "_engine.loading",
    "prepare": "_engine.prepare",
    "release": "_engine.prepare",
    "disable": "_hf.patches",
    "enable": "_hf.patches",
    "Seq2SeqTrainer": "_hf.trainer",
    "Trainer": "_hf.trainer",
    "TrainerMixin": "_hf.trainer",
    "export_fp32": "_saving",
    "load_checkpoint": "_saving",
    "save_checkpoint": "_saving",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fastoffload' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastoffload.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
