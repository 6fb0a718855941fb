"""What the training thread has waited for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Cause = Literal["weights", "gradients", "reduction", "gpu_update", "sharing"]


class Stalls:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(get_args(Cause), 0.0)
        self.log: list[tuple[str, int, int]] | None = None  # Each wait, while a timeline wants it.

    @contextmanager
    def on(self, cause: Cause) -> Iterator[None]:
        start = time.monotonic_ns()
        try:
            yield
        finally:
            end = time.monotonic_ns()
            self.seconds[cause] += (end - start) / 1e9
            if self.log is not None:
                self.log.append((cause, start, end))
