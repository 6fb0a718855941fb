"""Every key of a configuration: its type if it is used, or that it is not needed, or refused."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from os import PathLike, fspath
from typing import Any

from fastoffload._frontends.deepspeed.syntax import as_number

AUTO = "auto"


class BadValue(Exception):
    """Its text says what was expected."""


@dataclass(frozen=True, slots=True)
class Used:
    convert: Callable[[Any], Any]
    is_filled: bool = False  # Whether "auto" takes an argument's value, rather than the default.


@dataclass(frozen=True, slots=True)
class Refused:
    """Changes the result, unless its value is harmless."""

    remedy: str
    is_harmless: Callable[[Any], bool]


@dataclass(frozen=True, slots=True)
class Only:
    """A type name. Any other than these is one that DeepSpeed may have, and the engine has not."""

    names: tuple[str, ...]
    remedy: str


NOT_NEEDED = object()  # It tunes DeepSpeed's own machinery, or its logs.


def switch(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise BadValue("true or false")
    return text in ("true", "yes", "on", "1")


def _real(value: Any) -> float:
    number = as_number(value) if isinstance(value, str) else value
    is_real = isinstance(number, Real) and not isinstance(number, bool)
    return float(number) if is_real and abs(number) < 1e308 else math.nan  # type: ignore[arg-type]


def _number(value: Any) -> float:
    if not _real(value) >= 0:
        raise BadValue("a number that is 0 or more")
    return _real(value)


def _whole(least: int, most: float = math.inf) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        number = _real(value)
        if not (number.is_integer() and least <= number <= most):
            limit = f"to {most}" if most < math.inf else "up"
            raise BadValue(f"a whole number from {least} {limit}")
        return int(number)

    return convert


def _betas(value: Any) -> tuple[float, ...]:
    betas = tuple(map(_real, value)) if isinstance(value, list | tuple) else ()
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise BadValue("two numbers from 0 to below 1, as [0.9, 0.999]")
    return betas


def _one_of(*names: str) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        if (name := str(value).strip().lower()) not in names:
            raise BadValue(" or ".join(map(repr, names)))
        return name

    return convert


def _path(value: Any) -> str:
    if not isinstance(value, str | PathLike) or "\0" in fspath(value):
        raise BadValue("a directory's path")
    return str(fspath(value))


def is_off(value: Any) -> bool:
    """A feature's block is off if it says so, or if all of the blocks in it do."""
    if not isinstance(value, Mapping):
        return str(value).strip().lower() in ("false", "no", "off", "0", "none", AUTO)
    if "enabled" in value:
        return is_off(value["enabled"])
    blocks = [each for each in value.values() if isinstance(each, Mapping)]
    return all(map(is_off, blocks)) if blocks else not value


def _is_disabled(value: Any) -> bool:
    """For a feature that is off until it is enabled."""
    return is_off(value.get("enabled") if isinstance(value, Mapping) else value)


def _is_unsplit(value: Any) -> bool:
    sizes = value if isinstance(value, Mapping) else {"autotp_size": value}
    return all(_real(sizes.get(key, 1)) <= 1 for key in ("autotp_size", "autoep_size", "tp_size"))


def _not_needed(names: str) -> dict[str, object]:
    return dict.fromkeys(names.split(), NOT_NEEDED)


def _refused(names: str, remedy: str, is_harmless: Callable[[Any], bool]) -> dict[str, object]:
    return dict.fromkeys(names.split(), Refused(remedy, is_harmless))


_FP32_STATE = "Remove it; moments='8bit' is the way to a smaller optimizer state"
_SCALER = {
    "loss_scale": Used(_number),
    "initial_scale_power": Used(_whole(0)),
    "loss_scale_window": Used(_whole(1)),
    "hysteresis": Used(_whole(1)),
    "consecutive_hysteresis": Used(switch),
    "min_loss_scale": Used(_number),
}
_BF16 = {
    "enabled": Used(switch, is_filled=True),
    **dict.fromkeys(_SCALER, NOT_NEEDED),
    **_not_needed("immediate_grad_update auto_cast"),
    **_refused("bf16_master_weights_and_grads bf16_optimizer_states", _FP32_STATE, is_off),
    **_refused("check_grad_overflow check_overflow", "Remove it: bf16 skips no step", is_off),
}
_OFFLOAD = {
    "device": Used(_one_of("none", "cpu", "nvme")),
    "nvme_path": Used(_path),
    **_not_needed(
        "pin_memory buffer_count buffer_size max_in_cpu pipeline pipeline_read pipeline_write "
        "fast_init ratio super_offload cpuadam_cores_perc"
    ),
}
_STAGE_3 = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold "
    "max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save "
    "gather_fp16_weights_on_model_save module_granularity_threshold "
    "use_all_reduce_for_fetch_params allgather_sequential"
)
_ZERO = {
    "stage": Used(_whole(0, 3)),
    "offload_optimizer": _OFFLOAD,
    "offload_param": _OFFLOAD,
    **_not_needed(_STAGE_3),
    **_not_needed(" ".join(f"stage3_{name}" for name in _STAGE_3.split())),
    **_not_needed(
        "cpu_offload cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory "
        "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce "
        "allgather_partitions allgather_bucket_size overlap_comm load_from_fp32_weights "
        "elastic_checkpoint sub_group_size ignore_unused_parameters legacy_stage1 "
        "round_robin_gradients zero_hpz_partition_size mics_shard_size "
        "mics_hierarchical_params_gather memory_efficient_linear pipeline_loading_checkpoint "
        "override_module_apply log_trace_cache_warnings enable_sanity_checks leaf_module "
        "parameter_alignment compute_grad_norm retain_gpu_grad_partition_until_step "
        "save_muon_momentum_buffer_in_memory"
    ),
    **_refused(
        "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients "
        "zeropp_loco_param",
        "Remove it: weights and gradients travel as they are",
        is_off,
    ),
    **_refused("zenflow reflow", "Remove it: each step updates every weight", lambda _: False),
}
_OPTIMIZER = {
    "type": Only(("Adam", "AdamW"), "Use 'AdamW' or 'Adam'"),
    "legacy_fusion": NOT_NEEDED,
    "params": {
        "lr": Used(_number, is_filled=True),
        "betas": Used(_betas, is_filled=True),
        "eps": Used(_number, is_filled=True),
        "weight_decay": Used(_number, is_filled=True),
        "adam_w_mode": Used(switch),
        "torch_adam": Used(switch),
        **_not_needed("fused foreach set_grad_none"),
        **_refused("amsgrad maximize", "Remove it", is_off),
        **_refused("max_grad_norm", "Use gradient_clipping", is_off),
        **_refused("bias_correction", "Remove it", lambda value: not is_off(value)),
        **_refused("fp32_optimizer_states", _FP32_STATE, lambda value: not is_off(value)),
    },
}
_SCHEDULER = {
    "type": Only(
        ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR"),
        "Use WarmupLR, WarmupDecayLR or WarmupCosineLR, or remove the block and set "
        "lr_scheduler_type",
    ),
    "params": {
        "warmup_min_lr": Used(_number),
        "warmup_max_lr": Used(_number, is_filled=True),
        "warmup_num_steps": Used(_whole(0), is_filled=True),
        "total_num_steps": Used(_whole(0), is_filled=True),
        "warmup_type": Used(_one_of("log", "linear")),
        "warmup_min_ratio": Used(_number),
        "cos_min_ratio": Used(_number),
        **_refused(
            "last_batch_iteration",
            "Remove it: resume_from_checkpoint restores the schedule",
            lambda value: _real(value) == -1,
        ),
    },
}

ROOT: dict[str, Any] = {
    "train_batch_size": Used(_whole(1), is_filled=True),
    "train_micro_batch_size_per_gpu": Used(_whole(1), is_filled=True),
    "gradient_accumulation_steps": Used(_whole(1), is_filled=True),
    "gradient_clipping": Used(_number, is_filled=True),
    "optimizer": _OPTIMIZER,
    "scheduler": _SCHEDULER,
    "fp16": {
        "enabled": Used(switch, is_filled=True),
        **_SCALER,
        **_not_needed("auto_cast opt_level"),
        **_refused("fp16_master_weights_and_grads", _FP32_STATE, is_off),
    },
    "bf16": _BF16,
    "bfloat16": _BF16,
    "zero_optimization": _ZERO,
    "aio": {
        "block_size": Used(_whole(1)),
        "queue_depth": Used(_whole(1)),
        "intra_op_parallelism": Used(_whole(1)),
        **_not_needed("thread_count single_submit overlap_events use_gds"),
    },
    "data_types": {
        "grad_accum_dtype": Used(_one_of("fp32", "fp16", "bf16")),
        **_refused(
            "param_dtype buffer_dtype keep_in_fp32_modules",
            "Remove it: fp16 and bf16 set the weights' dtype",
            is_off,
        ),
    },
    **_not_needed(
        "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers "
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients "
        "gradient_predivide_factor sparse_gradients disable_allgather disable_python_gc "
        "communication_data_type seq_parallel_communication_data_type fp32_allreduce "
        "activation_checkpointing flops_profiler comms_logger tensorboard wandb comet csv_monitor "
        "checkpoint nebula datastates dataloader_drop_last vocabulary_size graph_harvesting "
        "compile managed_gradient_accumulation use_data_before_expert_parallelism"
    ),
    **_refused("amp torch_autocast", "Remove it, and use fp16 or bf16", _is_disabled),
    **_refused(
        "autotuning curriculum_learning data_efficiency eigenvalue elasticity hybrid_engine "
        "progressive_layer_drop quantize_training",
        "Remove it",
        _is_disabled,
    ),
    **_refused(
        "compression_training sparse_attention weight_quantization pipeline", "Remove it", is_off
    ),
    **_refused(
        "tensor_parallel sequence_parallel_size expert_parallel",
        "Remove it: each rank runs the whole model",
        _is_unsplit,
    ),
    **_refused(
        "gradient_allreduce_op",
        "Remove it: gradients are averaged",
        lambda value: str(value).lower() == "mean",
    ),
}
# DeepSpeed passes over what it does not know in these blocks, and refuses it in the others.
LENIENT = ("", "aio.")
