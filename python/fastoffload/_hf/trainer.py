"""Trainer on the engine. Its training loop runs unchanged."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn
from transformers.training_args import OptimizerNames

from fastoffload._engine import scope
from fastoffload._engine.loading import loading
from fastoffload._hf.accelerator import OffloadAccelerator
from fastoffload._hf.checkpointing import Checkpointing
from fastoffload.config import Config, _or_default
from fastoffload.errors import UnsupportedError, _warn_fallbacks

if TYPE_CHECKING:
    _Base: Any = transformers.Trainer
else:
    _Base = object

_ADAMS = ("adamw_torch", "adamw_torch_fused")
_ADAMS_8BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")

# The config of enable(), for Trainers that are given none.
enabled: list[Config] = []


def _check_arguments(args: Any, model: object) -> None:
    refused = {
        "deepspeed": (
            args.deepspeed or args.deepspeed_plugin,
            "Remove it: the engine takes its place",
        ),
        "fsdp": (args.fsdp, "Remove it: the engine takes its place"),
        "torch_compile": (args.torch_compile, "Turn it off: it cannot follow weights that move"),
        "device_map": (getattr(model, "hf_device_map", None), "Load the model without it"),
        "quantization": (getattr(model, "quantization_method", None), "Load plain weights"),
    }
    for name, (value, remedy) in refused.items():
        if value:
            raise UnsupportedError(f"{name}={value!r} is not supported by fastoffload. {remedy}.")


def _check_accelerator(accelerator: Any) -> None:
    """What `accelerate launch` and its variables ask for, past the arguments."""
    kind, compiler = (
        accelerator.distributed_type.value,
        accelerator.state.dynamo_plugin.backend.value,
    )
    if kind in ("DEEPSPEED", "FSDP", "MEGATRON_LM") or compiler != "NO":
        raise UnsupportedError(
            f"accelerate's distributed_type={kind} with dynamo_backend={compiler} is not supported "
            "by fastoffload. Set both to NO."
        )


def _script() -> str:
    return sys.argv[0] if sys.argv and sys.argv[0].endswith(".py") else "script.py"


def _dtype(fp16: bool, bf16: bool) -> torch.dtype | None:
    return torch.float16 if fp16 else torch.bfloat16 if bf16 else None


class TrainerMixin(_Base):  # type: ignore[misc]
    """Put this before any Trainer among a class's bases to run it on the engine.

    It adds one keyword argument, `offload`: a `Config`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        Checkpointing.insert_into(cls)

    def __init__(self, *args: Any, offload: Config | None = None, **kwargs: Any) -> None:
        self._offload = _or_default(enabled[0] if offload is None and enabled else offload)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        _check_arguments(args, getattr(self, "model", None))
        if args.n_gpu > 1:
            _warn_fallbacks(
                f"{args.n_gpu} GPUs are visible; training uses {args.device} alone. To use all, "
                f"start it with: torchrun --nproc-per-node {args.n_gpu} {_script()}"
            )
            args._n_gpu = 1  # Or Trainer would wrap the model in DataParallel.
        super().create_accelerator_and_postprocess()
        _check_accelerator(self.accelerator)
        OffloadAccelerator.take_over(self.accelerator, self._offload, _dtype(args.fp16, args.bf16))

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        with loading(self._offload):
            return super().call_model_init(*args, **kwargs)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """It would not fit. The plan decides what goes there."""

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The engine makes the cast for a full 16-bit evaluation, where Trainer would move all."""
        settings = self.args
        flags = settings.fp16_full_eval, settings.bf16_full_eval
        dtype = None if self.is_in_train else _dtype(*flags)
        self.accelerator.offload_for_inference(self.model, dtype)
        settings.fp16_full_eval = settings.bf16_full_eval = False
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            settings.fp16_full_eval, settings.bf16_full_eval = flags

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Names that need bitsandbytes or torchao get torch's AdamW, to be run in 8 bits."""
        asked = self.args.optim
        name = getattr(asked, "value", asked)
        if self.optimizer or self.optimizer_cls_and_kwargs or name in _ADAMS:
            return super().create_optimizer(*args, **kwargs)
        if name in _ADAMS_8BIT:
            self.accelerator.offload_config = replace(self._offload, moments="8bit")
            self.args.optim = OptimizerNames.ADAMW_TORCH
        elif super().create_optimizer.__func__ is transformers.Trainer.create_optimizer:
            # Asked here, or a missing third-party package would hide the real obstacle.
            raise UnsupportedError(
                f"optim={name!r} is not supported: the engine computes Adam and AdamW. Use "
                "optim='adamw_torch' or 'adamw_8bit'."
            )
        try:
            return super().create_optimizer(*args, **kwargs)
        finally:
            self.args.optim = asked

    def compute_loss_context_manager(self) -> ExitStack:
        """A loss may read weights itself, as fused cross-entropy kernels read the head's."""
        stack = ExitStack()
        stack.enter_context(super().compute_loss_context_manager())
        stack.enter_context(scope.forward())
        return stack


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` on the engine, with `offload=Config(...)`."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` on the engine, with `offload=Config(...)`."""
