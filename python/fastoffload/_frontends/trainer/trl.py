"""TRL's trainers load models by name, and by default with a device_map that fills the GPU."""

from collections.abc import Mapping, Sequence
from typing import Any


def avoid_device_map(settings: Any) -> None:
    if hasattr(settings, "model_init_kwargs"):
        settings.model_init_kwargs = {"device_map": None, **(settings.model_init_kwargs or {})}


def will_load_models(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Given a trainer's arguments, which this readies for it."""
    configs = [value for value in (*args, *kwargs.values()) if hasattr(value, "model_init_kwargs")]
    # Beside a model that is already built they draw a warning, so its reference's are set later.
    if configs and isinstance(args[0] if args else kwargs.get("model"), str):
        avoid_device_map(configs[0])
    return bool(configs)
