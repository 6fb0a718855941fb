"""enable() and disable(): `loading` and `TrainerMixin`, for the whole process."""

import functools
from contextlib import ExitStack
from typing import Any

import transformers

from fastoffload._frontends import hooks, model_files
from fastoffload._frontends.deepspeed import arguments as deepspeed
from fastoffload._frontends.deepspeed.meaning import configure
from fastoffload._frontends.deepspeed.reading import Reading
from fastoffload._frontends.trainer.mixin import TrainerMixin, check_taken_over, enabled
from fastoffload._load.loading import loading
from fastoffload.config import Config, _from_keywords

_undo = ExitStack()
_loading = ExitStack()


@functools.cache
def _with_mixin(cls: type) -> type:
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (TrainerMixin, cls), namespace)


def _patch_trainer() -> None:
    # In place, so that it holds for a Trainer imported or subclassed before enable().
    stock: Any = transformers.Trainer
    original = stock.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(self, TrainerMixin):
            self.__class__ = _with_mixin(self.__class__)
            self._offload = enabled[0]
        original(self, *args, **kwargs)
        check_taken_over(self)

    stock.__init__ = __init__
    _undo.callback(setattr, stock, "__init__", original)


def _load_into_nvme_path(reading: Reading) -> None:
    config = configure(reading, enabled[0])[0]
    if config.swap_dir != enabled[0].swap_dir:
        _loading.close()
        _loading.enter_context(loading(config))


def enable(config: Config | None = None, /, **settings: Any) -> None:
    """From here on, model loading and every Trainer use the engine.

    Takes `Config`'s fields, a `Config`, or both. Calling it again replaces the settings.
    """
    config = _from_keywords(config, settings)
    hooks.check_classes()
    disable()
    enabled.append(config)
    _undo.callback(enabled.clear)
    _undo.enter_context(_loading).enter_context(loading(config))
    _undo.enter_context(deepspeed.reading_arguments(_load_into_nvme_path))
    _undo.enter_context(model_files.streaming_saves())
    _patch_trainer()


def disable() -> None:
    """Undo `enable`. Trainers and models that are already on the engine stay on it."""
    _undo.close()
