"""Trainer on the engine. Its training loop runs unchanged."""

import functools
import gc
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn
from transformers.training_args import OptimizerNames

from fastoffload._compute import scope
from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._engine.prepare import engines_of
from fastoffload._frontends import device_map, hooks
from fastoffload._frontends.deepspeed import arguments as deepspeed
from fastoffload._frontends.deepspeed.engine import DeepSpeedEngine
from fastoffload._frontends.trainer import grouping
from fastoffload._frontends.trainer.accelerator import TrainerAccelerator
from fastoffload._frontends.trainer.checkpointing import Checkpointing
from fastoffload._frontends.trainer.figures import Figures
from fastoffload._frontends.trainer.group_size import GroupSize
from fastoffload._load.loading import loading
from fastoffload._optim.lion import Lion
from fastoffload._optim.rules import accepted_names
from fastoffload._ranks.connection import explaining_lost_ranks
from fastoffload.config import Config, _or_default
from fastoffload.errors import UnsupportedError, _warn_fallbacks

if TYPE_CHECKING:
    _Base: Any = transformers.Trainer
else:
    _Base = object

_STOCK = ("adamw_torch", "adamw_torch_fused", "sgd", "adafactor")
_ADAMS_32BIT = ("paged_adamw_32bit", "adamw_apex_fused")
_ADAMS_8BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
_PACKED_ADAMS = {**dict.fromkeys(_ADAMS_8BIT, "8bit"), "adamw_torch_4bit": "4bit"}
_LIONS = ("lion_32bit", "paged_lion_32bit")
_DTYPE_MISMATCH = re.compile("same dtype|expected scalar type|and (weight|bias) type")

# The config of enable(), for Trainers that are given none.
enabled: list[Config] = []


def _refuse_any(refused: dict[str, tuple[object, str]]) -> None:
    for name, (value, remedy) in refused.items():
        if value:
            raise UnsupportedError(f"{name}={value!r} is not supported by fastoffload. {remedy}.")


def _check_arguments(args: Any) -> None:
    before = "Call fastoffload.enable() before the TrainingArguments are made, or remove it"
    replaced = "Remove it: the engine takes its place"
    _refuse_any(
        {
            "deepspeed": (args.deepspeed or args.deepspeed_plugin, before),
            "fsdp": (args.fsdp, before),
            "parallelism_config": (getattr(args, "parallelism_config", None), replaced),
            "torch_compile": (
                args.torch_compile,
                "Turn it off: it cannot follow weights that move",
            ),
        }
    )


def _check_model(model: object) -> None:
    _refuse_any(
        {
            "quantization": (getattr(model, "quantization_method", None), "Load plain weights"),
            "device_map": (
                getattr(model, "hf_device_map", None),
                "Load the model without it, or after fastoffload.enable()",
            ),
        }
    )


def check_taken_over(trainer: object) -> None:
    if not isinstance(getattr(trainer, "accelerator", None), TrainerAccelerator):
        hooks.refuse("transformers", "did not call Trainer.create_accelerator_and_postprocess")


@contextmanager
def _explaining_mismatches(dtype: torch.dtype) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _DTYPE_MISMATCH.search(str(error)):
            error.args = (
                f"{error}\nfastoffload: the weights are {dtype}, where stock Trainer keeps fp32. "
                "Use one outside its module under `with self.accelerator.autocast():`.",
            )
        raise


def _script() -> str:
    return sys.argv[0] if sys.argv and sys.argv[0].endswith(".py") else "script.py"


def _dtype(fp16: bool, bf16: bool) -> torch.dtype | None:
    return torch.float16 if fp16 else torch.bfloat16 if bf16 else None


class TrainerMixin(_Base):  # type: ignore[misc]
    """Put this before any Trainer among a class's bases to run it on the engine.

    It adds one keyword argument, `offload`: a `Config`.
    """

    optimizer_cls_and_kwargs: Any
    model_wrapped: Any
    deepspeed: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(on_engine(cls))  # type: ignore[arg-type]

    def __init__(self, *args: Any, offload: Config | None = None, **kwargs: Any) -> None:
        self._offload = _or_default(enabled[0] if offload is None and enabled else offload)
        hooks.check_classes()
        loads = any(hasattr(each, "model_init_kwargs") for each in (*args, *kwargs.values()))
        with ExitStack() as stack:
            if loads and not enabled:  # TRL loads models by name, and by default onto the GPU.
                stack.enter_context(loading(self._offload))
                stack.enter_context(device_map.left_to_the_engine())
            super().__init__(*args, **kwargs)
        check_taken_over(self)

    def create_accelerator_and_postprocess(self) -> None:
        # Not in __init__, which a stock Trainer under enable() never runs.
        self._group_size = GroupSize.of(self._offload)
        reading = deepspeed.reading_of(self.args)
        with deepspeed.hidden(self.args, reading):
            self._create_accelerator()
        self._deepspeed = job = reading and deepspeed.TrainerJob(reading, self.args, self._offload)
        if job:
            self.accelerator.offload_config = job.config
            self.accelerator._scale_rule = job.scale_rule
            self.accelerator.state.deepspeed_plugins = self.args.deepspeed_plugin

    def _create_accelerator(self) -> None:
        args = self.args
        _check_arguments(args)
        _check_model(getattr(self, "model", None))
        if args.n_gpu > 1:
            _warn_fallbacks(
                f"{args.n_gpu} GPUs are visible; training uses {args.device} alone, so a batch "
                f"is 1/{args.n_gpu} of stock Trainer's. To use all GPUs and the whole batch, "
                f"start it with: torchrun --nproc-per-node {args.n_gpu} {_script()}"
            )
            args._n_gpu = 1  # Or Trainer would wrap the model in DataParallel.
        super().create_accelerator_and_postprocess()
        hooks.check_arguments(args)
        hooks.check_accelerator(accelerator := self.accelerator)
        TrainerAccelerator.take_over(accelerator, self._offload)
        accelerator._trainer = weakref.ref(self)
        accelerator.offload_dtype = _dtype(args.fp16, args.bf16) or accelerator.offload_dtype
        self._figures = Figures()
        self._sizes: dict[object, int] = {}

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self, "callback_handler"):
            self._drop_model()
        with loading(self.accelerator.offload_config):
            model = super().call_model_init(*args, **kwargs)
        _check_model(model)
        return model

    def _drop_model(self) -> None:
        """Trainer would hold the last trial's model, and its state, while it builds the next."""
        for holder in (self, self.callback_handler):
            holder.model = holder.optimizer = holder.lr_scheduler = None
        self.model_wrapped = self.deepspeed = None
        self.accelerator.free_memory()
        gc.collect()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """It would not fit. The plan decides what goes there."""

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """Trainer would read each `.grad` to see, and an update in backward has left none."""
        return False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.model_wrapped, DeepSpeedEngine):
            self.model_wrapped, self.deepspeed = self.model, None
        engine = self._deepspeed and self._deepspeed.engine(self.args)
        self._sizes.clear()
        try:
            with explaining_lost_ranks():
                output = super().train(*args, **kwargs)
        except torch.OutOfMemoryError:
            with getattr(self.optimizer, "_explaining", nullcontext)():
                raise
        if engine:  # For scripts that save through it. In training, they take their plain path.
            engine.module, engine.global_steps = self.model, self.state.global_step
            engine.optimizer, engine.lr_scheduler = self.optimizer, self.lr_scheduler
            self.model_wrapped = self.deepspeed = engine
        return output

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The engine makes the cast for a full 16-bit evaluation, where Trainer would move all."""
        settings = self.args
        flags = settings.fp16_full_eval, settings.bf16_full_eval
        dtype = None if self.is_in_train else _dtype(*flags)
        self.accelerator.offload_for_inference(self.model, dtype)
        settings.fp16_full_eval = settings.bf16_full_eval = False
        try:
            with explaining_lost_ranks(), ExitStack() as stack:
                for engine in engines_of(self.model):
                    if engine and engine.buffers:
                        stack.enter_context(engine.buffers.paused())
                return super().evaluation_loop(*args, **kwargs)
        finally:
            settings.fp16_full_eval, settings.bf16_full_eval = flags

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """generate() calls the encoder past the model's autocast, with fp32 audio or pixels."""
        generates = getattr(self.args, "predict_with_generate", False)
        with self.accelerator.autocast() if generates else nullcontext():
            return super().prediction_step(*args, **kwargs)

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """TRL may run the model before training, and expects to find it on the GPU."""
        if getattr(self, "ref_model", None) is None:
            self.accelerator.offload_for_inference(self.model)
        return super().compute_ref_log_probs(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Each step begins here."""
        if not isinstance(self.optimizer, OffloadOptimizer):
            hooks.refuse("transformers", "did not pass its optimizer to Accelerator.prepare")
        self._figures.start_step(self.optimizer)
        grouping.GroupedSteps.remove_from(self)
        samples = super().get_batch_samples(*args, **kwargs)
        if (size := self._group_size.begin_step(samples[0])) > 1:
            grouping.GroupedSteps(self, samples[0], size, self._group_size)
        return samples

    def floating_point_ops(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer walks over the whole model for each micro-batch, though it cannot change size."""
        model: Any = self.model
        if (count := getattr(model, "num_parameters", None)) is None:
            return super().floating_point_ops(*args, **kwargs)

        def counted(*flags: bool, **named: bool) -> int:
            if (key := (*flags, *named.items())) not in self._sizes:
                self._sizes[key] = count(*flags, **named)
            return self._sizes[key]

        try:
            vars(model)["num_parameters"] = counted
            return super().floating_point_ops(*args, **kwargs)
        finally:
            vars(model).pop("num_parameters", None)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            self._group_size.save(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._group_size = GroupSize.resumed(Path(checkpoint), self._offload)
        super()._load_optimizer_and_scheduler(checkpoint)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Each step ends here, on every rank. log() itself may be called by one alone."""
        self._figures.end_step(self.optimizer, will_log=self.control.should_log)
        self._group_size.end_step(self, verbose=self._offload.verbose)
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._figures.take())
        super().log(logs, *args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Names that need bitsandbytes or torchao get torch's AdamW, in as many bits."""
        if self._deepspeed and self._deepspeed.make_optimizer(self):
            return self.optimizer
        asked = self.args.optim
        name = getattr(asked, "value", asked)
        if name in _LIONS and not self.optimizer_cls_and_kwargs:
            betas = self.args.adam_beta1, self.args.adam_beta2
            self.optimizer_cls_and_kwargs = Lion, {"lr": self.args.learning_rate, "betas": betas}
            try:
                return super().create_optimizer(*args, **kwargs)
            finally:
                self.optimizer_cls_and_kwargs = None
        if self.optimizer or self.optimizer_cls_and_kwargs or name in _STOCK:
            return super().create_optimizer(*args, **kwargs)
        if name in _PACKED_ADAMS:
            self.accelerator.offload_config = replace(
                self.accelerator.offload_config, moments=_PACKED_ADAMS[name]
            )
        if name in (*_ADAMS_32BIT, *_PACKED_ADAMS):
            self.args.optim = OptimizerNames.ADAMW_TORCH
        elif super().create_optimizer.__func__ is transformers.Trainer.create_optimizer:
            # Asked here, or a missing third-party package would hide the real obstacle.
            raise UnsupportedError(
                f"optim={name!r} is not supported: the engine computes {accepted_names()}. Use "
                "optim='adamw_torch', 'adamw_8bit', 'adafactor', 'lion_32bit' or 'sgd'."
            )
        try:
            return super().create_optimizer(*args, **kwargs)
        finally:
            self.args.optim = asked

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        if self._deepspeed:
            optimizer = (args[0] if args else kwargs.get("optimizer")) or self.optimizer
            if self._deepspeed.make_scheduler(self, num_training_steps, optimizer):
                return self.lr_scheduler
        return super().create_scheduler(num_training_steps, *args, **kwargs)

    def compute_loss_context_manager(self) -> ExitStack:
        """A loss may read weights itself, as fused cross-entropy kernels read the head's."""
        stack = ExitStack()
        stack.enter_context(super().compute_loss_context_manager())
        stack.enter_context(scope.forward())
        if dtype := self.accelerator.offload_dtype:
            # The model's outputs are widened to fp32, and a loss may feed them to a part of it.
            stack.enter_context(scope.autocasting_calls(dtype))
            stack.enter_context(_explaining_mismatches(dtype))
        return stack


@functools.cache
def on_engine(cls: type) -> type:
    """`cls` between the mixin and `Checkpointing`, in a subclass if it lacks either."""
    first = () if issubclass(cls, TrainerMixin) else (TrainerMixin,)
    if issubclass(cls, Checkpointing):
        return cls
    bases = (*first, *(() if cls is transformers.Trainer else (cls,)), Checkpointing)
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, bases, namespace)  # type: ignore[misc, no-any-return]


class Trainer(TrainerMixin, Checkpointing):
    """`transformers.Trainer` on the engine, with `offload=Config(...)`."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer, Checkpointing):
    """`transformers.Seq2SeqTrainer` on the engine, with `offload=Config(...)`."""
