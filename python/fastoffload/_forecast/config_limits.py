"""Limits on the counts in a config.json, which cost time and memory even with no weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from torch.nn.modules.module import register_module_module_registration_hook

from fastoffload.errors import ConfigError

MOST_FILE_NBYTES = 16 << 20
MOST_MODULES = 200_000  # 61 layers of 384 experts, each of five modules, have 117,000.
# By a key's name. The first match counts.
_LIMITS = (
    (re.compile(r"(layers|blocks|depths?|^n_layer)$"), 1024),
    (re.compile(r"experts$"), 65_536),
    (re.compile(r"^num_labels$"), 200_000),
    (re.compile(r"^(num|n)_"), 1 << 24),
    (re.compile(r"(_size|_dim|_embeddings|_positions)$|^d_"), 1 << 30),
)


def check_counts(name: str, fields: object) -> None:
    """`fields` is the file's content, before transformers makes a list or a dict of any count."""
    pending = [("", fields)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((key, each) for each in value)
        elif isinstance(value, int | float):
            most = next((most for pattern, most in _LIMITS if pattern.search(key)), value)
            if value > most:
                raise ConfigError(
                    f"{name!r} has {key}={value:,}, and planning takes {most:,} at most. Check its "
                    "config.json."
                )


@contextmanager
def bounded_modules() -> Iterator[None]:
    """For counts that multiply, or have other names."""
    made = count(1)

    def note(*_: object) -> None:
        if next(made) > MOST_MODULES:
            raise ConfigError(f"it has more than {MOST_MODULES:,} modules")

    with register_module_module_registration_hook(note):
        yield
