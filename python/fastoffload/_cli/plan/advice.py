"""A remedy as flags of ``fastoffload plan``, as code to paste, and as a line of the answer."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from fastoffload._planning.remedies import Change, Remedy
from fastoffload._planning.step_time import predict_step
from fastoffload._sizes import GIB, format_size

SIZES = (
    *("ram", "disk_free", "process_memory", "gpu_capacity"),
    *("host_memory", "gpu_memory", "activation_memory"),
)
SETTINGS = (
    *("host_memory", "gpu_memory", "activation_memory"),
    *("moments", "micro_batch_group", "update_in_backward", "threads"),
)
_TRAINING_ARGUMENTS = {
    "batch": "per_device_train_batch_size",
    "accumulate": "gradient_accumulation_steps",
    "gradient_checkpointing": "gradient_checkpointing",
}


def format_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def _plain(name: str, value: Any) -> Any:
    if name == "swap_dir":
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
        f"{name}={value if isinstance(value, bool) else json.dumps(_plain(name, value))}"
        for name, value in values.items()
    )


def code(remedy: Remedy, given: Change) -> list[str]:
    """`given` has the settings that the job has already, since one call must have them all."""
    change, is_trainer = remedy.change, remedy.forecast.scenario.loop == "trainer"
    lines = []
    if settings := {name: change[name] for name in ("swap_dir", *SETTINGS) if name in change}:
        call = "fastoffload.enable" if is_trainer else "config = fastoffload.Config"
        lines.append(f"{call}({_keywords({**given, **settings})})")
    if is_trainer:
        job = {word: change[name] for name, word in _TRAINING_ARGUMENTS.items() if name in change}
        job |= {change["dtype"]: True} if "dtype" in change else {}
        lines += [f"TrainingArguments(..., {_keywords(job)})"] if job else []
    elif "gradient_checkpointing" in change:
        lines.append("model.gradient_checkpointing_enable()")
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


def as_lines(remedy: Remedy, given: Change) -> Iterator[str]:
    forecast = remedy.forecast
    swap = f", {format_size(forecast.peak_swap)} of swap" if forecast.peak_swap else ""
    yield f"  {shlex.join(arguments(remedy.change))}"
    yield (
        f"      {format_seconds(predict_step(forecast).seconds)} a step, "
        f"{remedy.tokens_per_second:,.0f} tokens/s, {format_size(forecast.peak_ram)} of RAM{swap}."
    )
    effects = " and ".join(remedy.effects)
    yield f"      Not exact: it {effects}." if effects else "      Exact."
    yield from (f"      {line}" for line in code(remedy, given))
