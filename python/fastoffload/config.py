"""The settings, their environment variables and their flags."""

import argparse
import contextlib
import difflib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from fastoffload._sizes import GIB, KIB, parse_size
from fastoffload.errors import ConfigError

__all__ = ["Config"]

# In the order of the C header's enums.
_IO_BACKENDS = ("auto", "io_uring", "threads")
_ISAS = ("auto", "portable", "avx2", "avx512")

# A check takes the name to blame and a value, which is text if it came from a variable or a flag.
_Check = Callable[[str, Any], Any]
_UNSET: Any = object()


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _directories(name: str, value: Any) -> tuple[Path, ...] | None:
    if value is None:
        return None
    if isinstance(value, str) and not Path(value).is_dir():
        items = value.split(os.pathsep)
    else:
        items = list(value) if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, str | os.PathLike) and str(item) for item in items):
        raise ConfigError(f"{name}={value!r} is not a path. Give one or a list of them, or None.")
    paths = tuple(Path(item).expanduser().absolute() for item in items)
    for path in paths:
        # Only the last part: a missing parent is more likely a typo or a disk that is not mounted.
        with contextlib.suppress(OSError):
            path.mkdir(mode=0o700)
        if not os.path.lexists(path.parent):
            raise ConfigError(
                f"{name}={str(path)!r} cannot be made, since {str(path.parent)!r} does not exist. "
                "Check the path and that its disk is mounted, or make that directory."
            )
        if not path.is_dir():
            raise ConfigError(
                f"{name}={str(path)!r} is not a directory and cannot be made. Choose one on a "
                "local SSD, or leave swap_dir unset to keep everything in memory."
            )
        if not os.access(path, os.W_OK | os.X_OK):
            raise ConfigError(f"{name}={str(path)!r} is not writable. Choose a directory you own.")
    return paths


def _file(name: str, value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ConfigError(
            f"{name}={value!r} is not a path. Give one such as 'trace.json', or None."
        )
    path = Path(value).expanduser().absolute()
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK | os.X_OK)):
        raise ConfigError(
            f"{name}={value!r} cannot be written. Name a file in a directory that you own."
        )
    return path


def _budget(name: str, value: Any) -> int | str:
    if _is_auto(value):
        return "auto"
    size = parse_size(name, value)
    if isinstance(size, int) and 0 < size < KIB:
        raise ConfigError(f"{name}={value!r} means {size} bytes. Add a unit, as in '{size}GiB'.")
    return size if isinstance(size, int) else str(value).strip()


def _threshold(name: str, value: Any) -> int | str:
    return "never" if str(value).strip().lower() == "never" else _budget(name, value)


def _block_size(name: str, value: Any) -> int:
    size = parse_size(name, value)
    if not isinstance(size, int) or not 0 < size <= GIB or size % 4096:
        raise ConfigError(
            f"{name}={value!r} cannot be used for direct I/O. Give a multiple of 4 KiB up to "
            "1 GiB, such as '1MiB'."
        )
    return size


def _count(most: int, *, auto: bool = False) -> _Check:
    def check(name: str, value: Any) -> int | str:
        if auto and _is_auto(value):
            return "auto"
        text = str(value).strip()
        if not text.isdecimal() or not 1 <= int(text) <= most:
            others = ", or 'auto'" if auto else ""
            raise ConfigError(f"{name}={value!r} is not a count. Give 1 to {most}{others}.")
        return int(text)

    return check


def _choice(*choices: str) -> _Check:
    def check(name: str, value: Any) -> str:
        text = str(value).strip().lower()
        if text not in choices:
            raise ConfigError(
                f"{name}={value!r} is not available. Use {' or '.join(map(repr, choices))}."
            )
        return text

    return check


def _loss_scale(name: str, value: Any) -> float:
    try:
        scale = float(value)
    except (TypeError, ValueError):
        scale = math.nan
    if not 0 < scale < math.inf:
        raise ConfigError(f"{name}={value!r} is not a positive number. Try 65536.")
    return scale


def _switch(name: str, value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ConfigError(f"{name}={value!r} is neither on nor off. Use true or false.")
    return text in ("1", "true", "yes", "on")


def _setting(default: object, check: _Check, help_text: str) -> Any:
    return field(default=_UNSET, metadata={"default": default, "check": check, "help": help_text})


class _Origins:
    __slots__ = ("_given",)  # Beside the fields, so that it is neither a setting nor compared.


@dataclass(frozen=True, kw_only=True, slots=True)
class Config(_Origins):
    """How much memory the engine may use, and where the rest goes.

    A field that is not given takes its `FASTOFFLOAD_<NAME>` variable, and failing that its default.
    Sizes are bytes, or text such as "64GiB", "64 GB" or "80%". docs/settings.md has the details.
    """

    swap_dir: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = _setting(
        None, _directories, "where what does not fit in memory goes; several are striped"
    )
    host_memory: int | str = _setting("auto", _budget, "the most RAM that the engine holds")
    gpu_memory: int | str = _setting(
        "auto", _budget, "the most GPU memory in use, activations included"
    )
    activation_memory: int | str = _setting(
        "auto", _budget, "the part of gpu_memory that is left for activations"
    )
    moments: str = _setting(
        "fp32", _choice("fp32", "8bit", "4bit"), "the precision of Adam's moments"
    )
    master_weights: bool = _setting(
        True, _switch, "train 16-bit weights in fp32, or else round each step at random"
    )
    tile_above: int | str = _setting(
        "auto", _threshold, "the size from which logits and MLPs are computed in tiles, or never"
    )
    initial_loss_scale: float = _setting(65536.0, _loss_scale, "where fp16 loss scaling starts")
    micro_batch_group: int | str = _setting(
        "auto", _count(1024, auto=True), "how many of Trainer's micro-batches pass a block together"
    )
    update_in_backward: bool = _setting(
        False, _switch, "keep no gradients, where there is no clipping, scaling or accumulation"
    )
    threads: int | str = _setting("auto", _count(2048, auto=True), "threads that run Adam")
    isa: str = _setting("auto", _choice(*_ISAS), "the instruction set for Adam")
    io_backend: str = _setting("auto", _choice(*_IO_BACKENDS), "how swap is read and written")
    swap_block_size: int | str = _setting("1MiB", _block_size, "the largest single swap request")
    swap_queue_depth: int = _setting(32, _count(4096), "swap requests in flight per directory")
    timeline: str | os.PathLike[str] | None = _setting(
        None, _file, "where to write a Perfetto trace of the first steps"
    )
    verbose: bool = _setting(True, _switch, "print where the bytes go")

    def __post_init__(self) -> None:
        given = {setting.name for setting in fields(self)}
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if value is _UNSET:
                variable = f"FASTOFFLOAD_{name.upper()}"
                if os.environ.get(variable):
                    name, value = variable, os.environ[variable]
                else:
                    value = setting.metadata["default"]
                    given.remove(name)
            object.__setattr__(self, setting.name, setting.metadata["check"](name, value))
        object.__setattr__(self, "_given", given)


def _given(config: Config) -> set[str]:
    """The settings that an argument or a variable chose. A copy knows only what differs."""
    if hasattr(config, "_given"):
        return set(config._given)
    defaults = {s.name: s.metadata["check"](s.name, s.metadata["default"]) for s in fields(config)}
    return {name for name, default in defaults.items() if getattr(config, name) != default}


def _swap_dirs(config: Config) -> tuple[Path, ...]:
    return config.swap_dir if isinstance(config.swap_dir, tuple) else ()


def _or_default(config: Config | None) -> Config:
    if config is not None and not isinstance(config, Config):
        raise ConfigError(f"{config!r} is not a Config. Pass fastoffload.Config(...).")
    return config or Config()


def _from_keywords(base: Config | None, keywords: dict[str, Any]) -> Config:
    names = [setting.name for setting in fields(Config)]
    for name in keywords.keys() - names:
        nearest = difflib.get_close_matches(name, names, n=1) or names
        raise ConfigError(f"{name!r} is not a setting. Use {' or '.join(nearest)}.")
    if base is None:
        return Config(**keywords)
    config = replace(_or_default(base), **keywords)
    object.__setattr__(config, "_given", _given(base) | keywords.keys())
    return config


def _add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine settings (also FASTOFFLOAD_<NAME> variables)")
    for setting in fields(Config):
        group.add_argument(
            f"--{setting.name.replace('_', '-')}",
            help=f"{setting.metadata['help']} (default: {setting.metadata['default']})",
        )


def _from_flags(namespace: argparse.Namespace) -> dict[str, Any]:
    given = {setting.name: getattr(namespace, setting.name) for setting in fields(Config)}
    return {name: value for name, value in given.items() if value is not None}
