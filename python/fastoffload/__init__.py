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
    from fastoffload._engine.optimizer import OffloadOptimizer
    from fastoffload._engine.prepare import prepare, release
    from fastoffload._frontends.lightning import LightningStrategy as LightningStrategy
    from fastoffload._frontends.patches import disable, enable
    from fastoffload._frontends.saving import export_fp32, load_checkpoint, save_checkpoint
    from fastoffload._frontends.trainer.mixin import Seq2SeqTrainer, Trainer, TrainerMixin
    from fastoffload._load.loading import loading
    from fastoffload._optim.cpu_adam import CPUAdam
    from fastoffload._optim.lion import Lion
    from fastoffload._optim.mixed import MixedOptimizer

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "CPUAdam",
    "Config",
    "ConfigError",
    "EngineError",
    "FallbackWarning",
    "FastOffloadError",
    "Lion",
    "MixedOptimizer",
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
    "CPUAdam": "_optim.cpu_adam",
    "LightningStrategy": "_frontends.lightning",  # Not in __all__, since Lightning may be absent.
    "Lion": "_optim.lion",
    "MixedOptimizer": "_optim.mixed",
    "OffloadOptimizer": "_engine.optimizer",
    "loading": "_load.loading",
    "prepare": "_frontends.loop",
    "release": "_engine.prepare",
    "disable": "_frontends.patches",
    "enable": "_frontends.patches",
    "Seq2SeqTrainer": "_frontends.trainer.mixin",
    "Trainer": "_frontends.trainer.mixin",
    "TrainerMixin": "_frontends.trainer.mixin",
    "export_fp32": "_frontends.saving",
    "load_checkpoint": "_frontends.saving",
    "save_checkpoint": "_frontends.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fastoffload' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastoffload.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
