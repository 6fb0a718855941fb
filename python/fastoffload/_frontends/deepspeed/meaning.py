"""What a reading asks of the training and of the engine, given the script's own arguments."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastoffload._frontends.deepspeed.keys import AUTO
from fastoffload._frontends.deepspeed.reading import Reading
from fastoffload._frontends.deepspeed.schedules import Schedule
from fastoffload.config import Config, _from_keywords, _given
from fastoffload.errors import ConfigError, UnsupportedError

# For a key, the name of the argument that fills it and that argument's value.
Arguments = Mapping[str, tuple[str, Any]]

_SCALER = {
    "loss_scale": 0.0,
    "initial_scale_power": 16,
    "loss_scale_window": 1000,
    "hysteresis": 2,
    "consecutive_hysteresis": False,
    "min_loss_scale": 1.0,
}


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, tuple):
        return all(map(_agree, ours, theirs))
    return math.isclose(ours, theirs, rel_tol=1e-12)


def fill(reading: Reading, arguments: Arguments) -> Reading:
    """With the arguments in place of "auto". A missing key stays missing."""
    values, conflicts = dict(reading.values), []
    for key in sorted(arguments.keys() & values.keys()):
        name, value = arguments[key]
        if values[key] == AUTO:
            values[key] = value
        elif not _agree(values[key], value):
            conflicts.append(f"{key}={values[key]} against {name}={value}")
    if conflicts:
        raise ConfigError(
            f"{reading.label} contradicts the TrainingArguments: {'; '.join(conflicts)}. Make them "
            'equal, or write "auto" in the DeepSpeed configuration.'
        )
    return replace(reading, values=values)


def check_dtype(reading: Reading, dtype: str) -> None:
    if (asked := reading.values.get("data_types.grad_accum_dtype", dtype)) != dtype:
        raise UnsupportedError(
            f"{reading.label}: data_types.grad_accum_dtype={asked!r} is not supported by "
            f"fastoffload, which accumulates in the weights' dtype, {dtype}. Remove it."
        )


def adam(reading: Reading) -> tuple[bool, dict[str, Any]] | None:
    """Whether the decay is decoupled, and the optimizer's keyword arguments."""
    if "optimizer.type" not in reading.values:
        return None
    params = reading.block("optimizer.params.")
    decoupled = params.pop("adam_w_mode", True) or reading.values["optimizer.type"] == "AdamW"
    decay = 0.01 if params.pop("torch_adam", False) and decoupled else 0.0
    defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": decay}
    return decoupled, defaults | params


def schedule(reading: Reading, total_steps: int, warmup_steps: int) -> Schedule:
    steps = {
        "scheduler.params.total_num_steps": ("the number of training steps", total_steps),
        "scheduler.params.warmup_num_steps": ("warmup_steps", warmup_steps),
    }
    params = fill(reading, steps).block("scheduler.params.")
    params.setdefault("total_num_steps", total_steps)
    return Schedule(reading.values["scheduler.type"], **params)


def schedule_as_written(reading: Reading) -> Schedule:
    kind, params = reading.values["scheduler.type"], reading.block("scheduler.params.")
    if kind != "WarmupLR" and "total_num_steps" not in params:
        raise ConfigError(f"{reading.label}: {kind} needs total_num_steps. Add it.")
    return Schedule(kind, params.pop("total_num_steps", 0), **params)


def batch_sizes(reading: Reading, rank_count: int) -> tuple[int, int]:
    """The micro-batch and the accumulation steps, of which `train_batch_size` may imply one."""
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    total, micro, steps = map(reading.given, names)
    steps = steps or (total // (micro * rank_count) if total and micro else 1)
    micro = micro or (total // (steps * rank_count) if total else 1)
    if total and total != micro * steps * rank_count:
        raise ConfigError(
            f"{reading.label}: train_batch_size={total} is not {rank_count} ranks x a micro-batch "
            f"of {micro} x {steps} accumulation steps. Correct it, or leave it out."
        )
    return micro, steps


def scaler(reading: Reading) -> dict[str, Any]:
    """The `fp16` block over DeepSpeed's defaults."""
    return _SCALER | reading.block("fp16.")


def _engine_settings(reading: Reading) -> dict[str, tuple[str, Any]]:
    """For a setting, the key that it comes from and its value."""
    settings: dict[str, tuple[str, Any]] = {}
    if reading.nvme_paths:
        settings["swap_dir"] = "nvme_path", [path for path in reading.nvme_paths if path]
    aio = reading.block("aio.")
    if "block_size" in aio:
        settings["swap_block_size"] = "aio.block_size", aio["block_size"]
    if "queue_depth" in aio:
        depth = aio["queue_depth"] * aio.get("intra_op_parallelism", 1)
        settings["swap_queue_depth"] = "aio.queue_depth", depth
    return settings


def configure(reading: Reading, config: Config) -> tuple[Config, list[str], list[str]]:
    """`config` with the file's settings where it has none, what became of each, and what failed.

    These change only speed and room, so a file from another machine still trains.
    """
    notes, failures = [], []
    for name, (key, value) in _engine_settings(reading).items():
        if name in _given(config):
            notes.append(f"{name} is set, and wins over {key}")
            continue
        try:
            config = _from_keywords(config, {name: value})
        except ConfigError as error:
            cause = error if value else 'a device is "nvme", but it has no path. Set swap_dir.'
            failures.append(f"{key} of {reading.label} is not used: {cause}")
        else:
            notes.append(f"{key} as {name}={value}")
    return config, notes, failures


def initial_scale(reading: Reading) -> float:
    block = scaler(reading)
    if not block["loss_scale"] and block["initial_scale_power"] > 127:
        raise ConfigError(
            f"{reading.label}: fp16.initial_scale_power={block['initial_scale_power']} is beyond "
            "fp32's range. Try 16."
        )
    return float(block["loss_scale"] or 2 ** block["initial_scale_power"])
