"""What fastoffload relies on in other libraries without their promise, checked at start-up.

An override of a method that is gone would never be called, and the model would go to the GPU whole
or train without the engine.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NoReturn
from unittest import mock

import torch

from fastoffload.errors import UnsupportedError

# The oldest and the newest release that the tests have run on.
TRIED = {"transformers": ("4.57", "5.27"), "accelerate": ("1.4", "1.16"), "torch": ("2.7", "2.14")}

# All that the front ends replace in other libraries, until disable() or the end of a save.
# Beside these, `deepspeed/modules.py` answers `import deepspeed`. The layers below change the
# classes of a prepared model's own modules and parameters, and make three lasting changes:
# `_system/attention.py` to transformers' `use_gqa_in_sdpa`, `_params/view.py` to `x.data = view`,
# and `_params/offloaded_parameter.py` to an old torch's `backward(inputs=...)`.
PATCHES = {
    "transformers:Trainer.__init__": "adds the mixin",
    "transformers:TrainingArguments.__post_init__": "reads deepspeed= and fsdp=",
    "transformers:PreTrainedModel.from_pretrained": "puts off a device_map",
    "transformers.integrations.deepspeed:HfDeepSpeedConfig.__init__": "leaves loading to us",
    "accelerate:Accelerator.__init__": "puts it on the engine",
    "accelerate:Accelerator.prepare": "the same for a prepared model; prepare() sets it, for good",
    "accelerate.state:AcceleratorState.deepspeed_plugin": "shows Trainer's settings",
    "torch.distributed.launcher.api:launch_agent": "only in a rank: starts no further ranks",
    "transformers.modeling_utils:safe_save_file": "streams weights to the file",
    "transformers.modeling_utils:revert_weight_conversion": "splits fused weights as they stream",
    "accelerate.utils.other:safe_save_file": "streams weights to the file",
    "peft.peft_model:safe_save_file": "streams weights to the file, if PEFT is imported",
    "safetensors.torch:save_file": "the same, only while Trainer saves a plain nn.Module",
}

TRAINER = (
    "_get_output_dir",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_maybe_log_save_evaluate",
    "_move_model_to_device",
    "_push_from_checkpoint",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "call_model_init",
    "compute_loss_context_manager",
    "create_accelerator_and_postprocess",
    "evaluation_loop",
    "get_batch_samples",
)
_ACCELERATOR = ("prepare_model", "prepare_optimizer", "unscale_gradients", "clip_grad_norm_")
_ACCELERATOR_STATE = (
    "_models",
    "_optimizers",
    "_save_model_state_pre_hook",
    "_load_model_state_pre_hook",
    "native_amp",
    "scaler",
    "scaler_handler",
)
_MODULE = ("_compiled_call_impl", "_call_impl")
_TORCH_C = ("_current_graph_task_id", "_disabled_torch_function_impl")


def refuse(library: str, what: str) -> NoReturn:
    remedy = "Upgrade fastoffload"
    if library in TRIED:
        oldest, newest = TRIED[library]
        remedy += (
            f", or install {library} {oldest} to {newest}: pip install '{library}=={newest}.*'"
        )
    version = sys.modules[library].__version__
    raise UnsupportedError(f"{library} {version} {what}, which fastoffload needs. {remedy}")


def _require(library: str, owner: object, label: str, names: Iterable[str]) -> None:
    if missing := [f"{label}.{name}" for name in names if not hasattr(owner, name)]:
        refuse(library, f"has no {', '.join(missing)}")


def patch(target: str, wrap: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Within the block, one of `PATCHES` is what `wrap` makes of it."""
    assert target in PATCHES, target
    module, _, path = target.partition(":")
    holder, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    _require(module.partition(".")[0], owner, holder or module, [name])
    return mock.patch.object(owner, name, wrap(getattr(owner, name)))


def add(owner: object, names: dict[str, Any]) -> AbstractContextManager[Any]:
    """Within the block, `owner` has what it would have if DeepSpeed were installed."""
    return mock.patch.multiple(owner, create=True, **names)  # type: ignore[no-any-return]


def check_classes() -> None:
    import accelerate
    import transformers

    _require("transformers", transformers.Trainer, "Trainer", TRAINER)
    _require("accelerate", accelerate.Accelerator, "Accelerator", _ACCELERATOR)
    _require("torch", torch.nn.Module, "nn.Module", _MODULE)
    _require("torch", torch._C, "torch._C", _TORCH_C)


def check_arguments(args: object) -> None:
    _require("transformers", args, "TrainingArguments", ["_n_gpu"])


def check_accelerator(accelerator: object) -> None:
    _require("accelerate", accelerator, "Accelerator", _ACCELERATOR_STATE)
