"""What fastoffload raises and warns with."""

import warnings
from typing import NoReturn


class FastOffloadError(Exception):
    """The base of every error below."""


class ConfigError(FastOffloadError, ValueError):
    """A setting or an argument has a value that cannot be used."""


class BudgetError(FastOffloadError, RuntimeError):
    """The job does not fit in the memory or the disk it was given."""


class UnsupportedError(FastOffloadError, RuntimeError):
    """An optimizer, a mode or an operation that the engine cannot honour."""


class EngineError(FastOffloadError, RuntimeError):
    """Training cannot go on: a system call, a disk or the GPU failed, or the loss is not finite."""


class FallbackWarning(UserWarning):
    """The engine took a slower path. Results are the same."""


_reported: set[str] = set()


def _warn_fallbacks(lines: str) -> None:
    # Python's own once-per-place filter forgets whenever any library edits the warning filters.
    for line in lines.splitlines():
        if line not in _reported:
            _reported.add(line)
            warnings.warn(f"fastoffload: {line}", FallbackWarning, stacklevel=2)


def _raise_budget_error(message: str) -> NoReturn:
    raise BudgetError(message)


def _raise_engine_error(message: str) -> NoReturn:
    raise EngineError(message)
