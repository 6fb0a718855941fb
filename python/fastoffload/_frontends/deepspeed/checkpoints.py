"""Directories that DeepSpeed saved. Their shards are pickles of its own classes, and stay shut."""

import shlex
from pathlib import Path

from fastoffload._checkpoint import weights
from fastoffload.errors import ConfigError


def are_shards(folder: Path) -> bool:
    return any(folder.glob("*_model_states.pt"))


def has_shards(directory: Path) -> bool:
    return any(directory.glob("*/*_model_states.pt"))


def check_weights(directory: Path) -> None:
    if has_shards(directory) and not weights.files(directory):
        path = shlex.quote(str(directory))
        raise ConfigError(
            f"{str(directory)!r} was saved by DeepSpeed, and has its weights only as ZeRO shards. "
            "Gather them where DeepSpeed is installed, and try again: "
            f"python {path}/zero_to_fp32.py {path} {path}"
        )


def why_no_state(directory: Path) -> str:
    if has_shards(directory):
        return f"{directory} has its optimizer's state as DeepSpeed's shards, which cannot be read"
    return f"{directory} has only the model"
