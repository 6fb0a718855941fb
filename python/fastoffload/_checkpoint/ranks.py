"""The processes that save and load a checkpoint together."""

from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

_T = TypeVar("_T")


class Ranks:
    rank = local_rank = 0
    size = local_size = machine_count = 1

    @classmethod
    def current(cls) -> "Ranks":
        return cls()

    def gather(self, value: _T) -> list[_T]:
        return [value]

    def barrier(self) -> None:
        """One process is always level with itself."""

    def together(self) -> AbstractContextManager[None]:
        return nullcontext()
