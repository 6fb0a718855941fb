"""What the training thread has waited for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Cause = Literal["weights", "gradients", "reduction", "gpu_update", "sharing"]


class Stalls:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(get_args(Cause), 0.0)

    @contextmanager
    def on(self, cause: Cause) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[cause] += time.perf_counter() - start
