"""The public `prepare`: the engine's, which also works beside an Accelerator."""

import functools
import sys
from typing import Any

from fastoffload._engine import prepare as engine
from fastoffload._frontends.optimizers import offload


@functools.wraps(engine.prepare)
def prepare(model: Any, optimizer: Any, config: Any = None, **options: Any) -> Any:
    if "accelerate" in sys.modules:
        from fastoffload._frontends.accelerate import patches

        patches.adopt_prepared_models()
        if patches.is_wrapped(optimizer):
            return model, patches.offload_wrapped(model, optimizer, config, **options)
    if optimizer is None:
        return engine.prepare(model, None, config, **options)
    return model, offload(model, optimizer, config, **options)
