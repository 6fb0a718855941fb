"""A remedy as flags of ``fastoffload plan``, as code to paste, and as lines for people."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from fastoffload._planning.remedies import Change, Remedy
from fastoffload._planning.step_time import predict_step
from fastoffload._sizes import GIB, format_size

SIZES = (
    *("ram", "disk_free", "process_memory", "gpu_capacity"),
    *("host_memory", "gpu_memory", "activation_memory", "tile_above"),
)
SETTINGS = (
    *("host_memory", "gpu_memory", "activation_memory", "tile_above"),
    *("moments", "master_weights", "micro_batch_group", "update_in_backward", "threads"),
)
SHORT_OF = {"gpu": "GPU memory", "ram": "RAM", "disk": "disk space"}
ENABLE, CONFIG = "fastoffload.enable", "config = fastoffload.Config"  # What takes the settings.
_MOST_SHOWN = 4  # Of the remedies that are not exact.
_TORCH_DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}
_TRAINING_ARGUMENTS = {
    "batch": "per_device_train_batch_size",
    "accumulate": "gradient_accumulation_steps",
    "gradient_checkpointing": "gradient_checkpointing",
}


def format_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name == "swap_dir" and value:
        return value[0] if len(value) == 1 else list(value)
    is_gib = name in SIZES and isinstance(value, int) and value % GIB == 0
    return f"{value // GIB}GiB" if is_gib else value


def arguments(change: Change) -> list[str]:
    words = []
    for name, value in change.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif name not in ("ram_in_use", "card_nbytes"):
            words += [flag, "false" if value is False else str(_plain(name, value))]
    return words


def _keywords(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={value if isinstance(value, bool | None) else json.dumps(_plain(name, value))}"
        for name, value in values.items()
    )


def code(remedy: Remedy, given: Change, call: str | None = None) -> list[str]:
    """`given` has the settings that the job has already, since one call must have them all."""
    change, is_trainer = remedy.change, remedy.forecast.scenario.loop == "trainer"
    lines = []
    if settings := {name: change[name] for name in ("swap_dir", *SETTINGS) if name in change}:
        call = call or (ENABLE if is_trainer else CONFIG)
        lines.append(f"{call}({_keywords({**given, **settings})})")
    if is_trainer:
        job = {word: change[name] for name, word in _TRAINING_ARGUMENTS.items() if name in change}
        job |= {change["dtype"]: True} if "dtype" in change else {}
        lines += [f"TrainingArguments(..., {_keywords(job)})"] if job else []
        return lines
    if "gradient_checkpointing" in change:
        lines.append("model.gradient_checkpointing_enable()")
    if "dtype" in change:
        lines.append(f"fastoffload.prepare(..., dtype={_TORCH_DTYPES[change['dtype']]})")
    return lines


def as_json(remedy: Remedy, given: Change) -> dict[str, Any]:
    return {
        "arguments": arguments(remedy.change),
        "code": code(remedy, given),
        "needs_hardware": remedy.needs_hardware,
        "exact": not remedy.effects,
        "effects": remedy.effects,
        "step_seconds": predict_step(remedy.forecast).seconds,
        "tokens_per_second": remedy.tokens_per_second,
        "peak_ram_bytes": remedy.forecast.peak_ram,
        "peak_swap_bytes": remedy.forecast.peak_swap,
    }


def _as_lines(remedy: Remedy, given: Change, call: str | None) -> Iterator[str]:
    forecast = remedy.forecast
    swap = f", {format_size(forecast.peak_swap)} of swap" if forecast.peak_swap else ""
    yield f"  {shlex.join(arguments(remedy.change))}"
    yield (
        f"      {format_seconds(predict_step(forecast).seconds)} a step, "
        f"{remedy.tokens_per_second:,.0f} tokens/s, {format_size(forecast.peak_ram)} of RAM{swap}."
    )
    effects = " and ".join(remedy.effects)
    yield f"      Not exact: it {effects}." if effects else "      Exact."
    yield from (f"      {line}" for line in code(remedy, given, call))


def _shortlist(remedies: Sequence[Remedy]) -> list[Remedy]:
    """All that are exact, the fastest of the others, and the one that changes least."""
    inexact = [remedy for remedy in remedies if remedy.effects]
    mildest = min(inexact, key=lambda remedy: len(remedy.effects), default=None)
    kept = set(map(id, [*inexact[:_MOST_SHOWN], mildest]))
    return [remedy for remedy in remedies if not remedy.effects or id(remedy) in kept]


def remedy_lines(
    remedies: Sequence[Remedy], given: Change, call: str | None = None
) -> Iterator[str]:
    if not remedies:
        yield "No change was found that makes it fit."
    for is_bought, alike in groupby(remedies, lambda remedy: remedy.needs_hardware):
        machine = "with more hardware" if is_bought else "on this hardware"
        yield f"\nIt fits {machine}, with any one of these. The fastest is first."
        for remedy in _shortlist(list(alike)):
            yield from _as_lines(remedy, given, call)


def speedup_lines(
    speedups: Sequence[Remedy], given: Change, call: str | None = None
) -> Iterator[str]:
    yield "It trains more tokens a second with:"
    for remedy in _shortlist(speedups):
        yield from _as_lines(remedy, given, call)
