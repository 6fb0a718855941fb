"""Python's own error for a thread that cannot start names no cause."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastoffload.errors import EngineError


@contextmanager
def starting_thread(purpose: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise EngineError(
            f"Cannot start a thread for {purpose} ({error}). Raise `ulimit -u` or `-v`, or the "
            "container's limit on processes."
        ) from error
