"""A configuration checked key by key, and reduced to the values that matter."""

import difflib
import os
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastoffload._frontends.deepspeed import keys, syntax
from fastoffload._frontends.deepspeed.keys import AUTO
from fastoffload.errors import ConfigError, UnsupportedError

_OFFLOADS = ("optimizer", "param")
_NOT_TAKEN = {
    "WarmupLR": ("total_num_steps", "warmup_min_ratio", "cos_min_ratio"),
    "WarmupDecayLR": ("warmup_min_ratio", "cos_min_ratio"),
    "WarmupCosineLR": ("warmup_min_lr", "warmup_max_lr"),
}


@dataclass(slots=True)
class Reading:
    """Plain data. Keys are dotted, and a value is "auto" only where an argument fills it."""

    label: str
    values: dict[str, Any] = field(default_factory=dict)
    not_needed: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)

    def given(self, key: str) -> Any:
        """None if it is missing or "auto"."""
        return None if self.values.get(key) == AUTO else self.values.get(key)

    def block(self, prefix: str) -> dict[str, Any]:
        found = self.values.items()
        return {key.removeprefix(prefix): value for key, value in found if key.startswith(prefix)}

    @property
    def nvme_paths(self) -> list[str]:
        blocks = (self.block(f"zero_optimization.offload_{name}.") for name in _OFFLOADS)
        paths = (each.get("nvme_path", "") for each in blocks if each.get("device") == "nvme")
        return list(dict.fromkeys(paths))

    def lines(self) -> Iterator[str]:
        yield f"{self.label} is read as:"
        yield from (f"  {key} = {value}" for key, value in self.values.items())
        for title, names in (("Not needed", self.not_needed), ("Not known", self.unknown)):
            if names:
                yield textwrap.fill(f"{title}: {', '.join(names)}.", 100, subsequent_indent="  ")


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _walk(reading: Reading, block: Mapping[Any, Any], known: dict[str, Any], prefix: str) -> None:
    # The type first: another type's parameters are not spelling mistakes.
    for key in sorted(block, key=lambda key: key != "type"):
        value, name = block[key], f"{prefix}{key}"
        line = block.lines[key] if isinstance(block, syntax.Block) else None
        where = f"{reading.label}, line {line}" if line else reading.label
        if syntax.is_comment(str(key)):
            continue
        if key not in known:
            _unknown(reading, where, prefix, str(key), value, known)
        elif value is not None:
            _take(reading, where, name, value, known[key])


def _unknown(
    reading: Reading, where: str, prefix: str, key: str, value: Any, known: dict[str, Any]
) -> None:
    is_lenient, name = prefix in keys.LENIENT, f"{prefix}{key}"
    nearest = difflib.get_close_matches(key[:99].lower(), known, 1, 0.75 if is_lenient else 0.5)
    if nearest:
        raise ConfigError(f"{where}: {_shown(name)} is not a key. Did you mean {nearest[0]!r}?")
    if not is_lenient:
        raise ConfigError(
            f"{where}: {_shown(name)} is not a key. Remove it, or check the braces around it."
        )
    if isinstance(value, Mapping) and not keys.is_off(value.get("enabled")):
        raise UnsupportedError(f"{where}: {name} is not supported by fastoffload. Remove it.")
    reading.unknown.append(name)


def _take(reading: Reading, where: str, name: str, value: Any, kind: Any) -> None:
    is_auto = isinstance(value, str) and value.strip().lower() == AUTO
    said = f"{where}: {name}={_shown(value)}"
    if isinstance(kind, dict):
        if name == "zero_optimization" and isinstance(value, bool):
            value = {"stage": int(value)}
        if not isinstance(value, Mapping):
            raise ConfigError(f'{said} is not a block. Write it as {{"{next(iter(kind))}": ...}}.')
        if "type" in kind and value and value.get("type") is None:
            raise ConfigError(f"{where}: {name} has no type. {kind['type'].remedy}.")
        _walk(reading, value, kind, f"{name}.")
    elif isinstance(kind, keys.Only):
        matches = [each for each in kind.names if each.lower() == str(value).strip().lower()]
        if not matches:
            raise UnsupportedError(f"{said} is not supported by fastoffload. {kind.remedy}.")
        reading.values[name] = matches[0]
    elif isinstance(kind, keys.Used):
        try:
            if not is_auto or kind.is_filled:
                reading.values[name] = AUTO if is_auto else kind.convert(value)
        except keys.BadValue as expected:
            raise ConfigError(f"{said} cannot be used. Give {expected}.") from None
    elif isinstance(kind, keys.Refused) and not (is_auto or kind.is_harmless(value)):
        raise UnsupportedError(
            f"{said} would change the training and is not supported by fastoffload. {kind.remedy}."
        )
    else:
        reading.not_needed.append(name)


def _check_together(reading: Reading) -> None:
    if reading.given("fp16.enabled") and reading.given("bf16.enabled"):
        raise ConfigError(f"{reading.label} enables both fp16 and bf16. Keep one of them.")
    kind = reading.values.get("scheduler.type", "")
    for name in _NOT_TAKEN.get(kind, ()):
        if reading.given(key := f"scheduler.params.{name}") is not None:
            raise ConfigError(f"{reading.label}: {kind} takes no {key}. Remove it.")
        reading.values.pop(key, None)


def read(source: object) -> Reading:
    """`source` is a path, a dict, or the configuration's text."""
    root, label = syntax.load(source)
    reading = Reading(label)
    _walk(reading, root, keys.ROOT, "")
    for name, value in reading.block("bfloat16.").items():
        del reading.values[f"bfloat16.{name}"]
        if "bf16" not in root:
            reading.values[f"bf16.{name}"] = value
    if not (reading.values or reading.not_needed):
        raise ConfigError(f"{label} has none of DeepSpeed's keys. Give a DeepSpeed configuration.")
    _check_together(reading)
    reading.values = dict(sorted(reading.values.items()))
    reading.not_needed.sort()
    return reading


def read_accelerate() -> Reading | None:
    """What `accelerate launch` passes on in variables, if it was told to use DeepSpeed."""

    def variable(name: str) -> str | None:
        value = os.environ.get(f"ACCELERATE_{name.upper()}", "")
        return None if value.lower() in ("", "none") else value

    if keys.is_off(variable("use_deepspeed")):
        return None
    zero: dict[str, Any] = {"stage": variable("deepspeed_zero_stage") or 2}
    for name in _OFFLOADS:
        parts = ("device", "nvme_path")
        zero[f"offload_{name}"] = {p: variable(f"deepspeed_offload_{name}_{p}") for p in parts}
    scalars = {key: variable(key) for key in ("gradient_accumulation_steps", "gradient_clipping")}
    launched = Reading("accelerate's DeepSpeed settings")
    _walk(launched, {"zero_optimization": zero, **scalars}, keys.ROOT, "")
    if not (path := variable("deepspeed_config_file")):
        return launched
    reading = read(path)
    reading.values |= {k: v for k, v in launched.values.items() if reading.given(k) is None}
    return reading
