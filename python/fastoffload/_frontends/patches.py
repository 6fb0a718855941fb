"""enable() and disable(): `loading` and every front end, for the whole process."""

import functools
from contextlib import ExitStack
from typing import Any

from fastoffload._frontends import device_map, hooks, model_files, optimizers
from fastoffload._frontends.accelerate import patches as accelerate
from fastoffload._frontends.deepspeed import arguments as deepspeed
from fastoffload._frontends.deepspeed import modules
from fastoffload._frontends.deepspeed.meaning import configure
from fastoffload._frontends.deepspeed.reading import Reading
from fastoffload._frontends.trainer.mixin import TrainerMixin, check_taken_over, enabled, on_engine
from fastoffload._load.loading import loading
from fastoffload.config import Config, _from_keywords

_undo = ExitStack()
_loading = ExitStack()


def _adding_mixin(original: Any) -> Any:
    """In place, so that it holds for a Trainer imported or subclassed before enable()."""

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(self, TrainerMixin):
            self.__class__ = on_engine(self.__class__)
            self._offload = enabled[0]
        original(self, *args, **kwargs)
        check_taken_over(self)

    return __init__


def _load_into_nvme_path(reading: Reading) -> None:
    config = configure(reading, enabled[0])[0]
    if config.swap_dir != enabled[0].swap_dir:
        _loading.close()
        _loading.enter_context(loading(config))


def enable(config: Config | None = None, /, **settings: Any) -> None:
    """From here on, model loading, Trainer, Accelerate and `import deepspeed` use the engine.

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
    _undo.enter_context(device_map.left_to_the_engine())
    _undo.enter_context(accelerate.taking_over(config))
    _undo.enter_context(modules.provided(config))
    _undo.enter_context(optimizers.watching_steps())
    _undo.enter_context(hooks.patch("transformers:Trainer.__init__", _adding_mixin))


def disable() -> None:
    """Undo `enable`. Trainers and models that are already on the engine stay on it."""
    _undo.close()
