"""Data loaders do without pinned memory where the driver has refused the engine more of it."""

from collections.abc import Iterable
from typing import Any

from fastoffload._system.pinning import Pinner
from fastoffload.errors import _warn_fallbacks


def stop_if_refused(loaders: Iterable[Any]) -> None:
    """Or the first batch would fail with "CUDA error: out of memory"."""
    if not Pinner.any_refused:
        return
    for wrapper in loaders:
        loader = getattr(wrapper, "base_dataloader", wrapper)
        if loader.pin_memory:
            loader.pin_memory = False
            _warn_fallbacks("batches are not pinned, since the driver has little more to pin")
