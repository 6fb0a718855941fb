"""Which Accelerators go on the engine.

One with DeepSpeed settings stays as it is, and reaches the engine by `deepspeed.initialize`.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import accelerate
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import deepspeed as helpers
from torch import nn

from fastoffload._engine.prepare import engines_of
from fastoffload._frontends import hooks
from fastoffload._frontends.accelerate.accelerator import OffloadAccelerator, WrappedOptimizer
from fastoffload._frontends.optimizers import offload
from fastoffload.config import Config
from fastoffload.errors import UnsupportedError

# Accelerate imports these only where DeepSpeed is installed.
_HELPERS = (
    *("DeepSpeedEngineWrapper", "DeepSpeedOptimizerWrapper", "DeepSpeedSchedulerWrapper"),
    *("DummyOptim", "DummyScheduler", "HfDeepSpeedConfig", "get_active_deepspeed_plugin"),
)


def _any_plugin(stock: property) -> property:
    """Trainer's is there to be read, though its `distributed_type` is not DEEPSPEED."""
    return property(lambda state: stock.__get__(state) or vars(state).get("deepspeed_plugins"))


@contextmanager
def taking_over(config: Config) -> Iterator[None]:
    def wrap(stock: Any) -> Any:
        @functools.wraps(stock)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("fsdp_plugin", None)  # The engine takes FSDP's place.
            os.environ.pop("ACCELERATE_USE_FSDP", None)
            stock(self, *args, **kwargs)
            if self.distributed_type != "DEEPSPEED":
                hooks.check_accelerator(self)
                OffloadAccelerator.take_over(self, config)

        return __init__

    os.environ.pop("ACCELERATE_USE_FSDP", None)  # Or transformers would load on one rank alone.
    with ExitStack() as undo:
        undo.enter_context(hooks.patch("accelerate:Accelerator.__init__", wrap))
        undo.enter_context(
            hooks.patch("accelerate.state:AcceleratorState.deepspeed_plugin", _any_plugin)
        )
        names = {name: getattr(helpers, name) for name in _HELPERS}
        names["map_pytorch_optim_to_deepspeed"] = lambda optimizer: optimizer
        for module in (accelerate.utils, accelerate.accelerator):
            undo.enter_context(hooks.add(module, names))
        yield


@functools.cache
def adopt_prepared_models() -> None:
    """From here on, an Accelerator that is given a model on the engine leaves it there."""

    def wrap(stock: Any) -> Any:
        @functools.wraps(stock)
        def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
            models = (arg for arg in args if isinstance(arg, nn.Module))
            if isinstance(self, OffloadAccelerator) or not any(any(engines_of(m)) for m in models):
                return stock(self, *args, **kwargs)
            OffloadAccelerator.take_over(self, Config())
            return self.prepare(*args, **kwargs)

        return prepare

    hooks.patch("accelerate:Accelerator.prepare", wrap).__enter__()


def is_wrapped(optimizer: object) -> bool:
    return isinstance(optimizer, AcceleratedOptimizer)


def offload_wrapped(model: nn.Module, wrapper: Any, config: Config | None, **options: Any) -> Any:
    if wrapper.scaler is not None:
        raise UnsupportedError(
            "The Accelerator already scales this optimizer's fp16 loss. Call fastoffload.prepare() "
            "before accelerator.prepare(), or fastoffload.enable() in its place."
        )
    wrapper.optimizer = offload(model, wrapper.optimizer, config, **options)
    wrapper.__class__ = WrappedOptimizer
    return wrapper
