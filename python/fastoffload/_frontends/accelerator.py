"""The Accelerator that Trainer talks to: the engine in place of device moves and GradScaler."""

import math
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from fastoffload._engine.prepare import engines_of, prepare
from fastoffload._frontends import pinned_batches
from fastoffload._frontends.companions import Companions
from fastoffload._frontends.trainer.group_size import GroupSize
from fastoffload._optim import in_backward
from fastoffload._optim.loss_scale import Hysteresis
from fastoffload._optim.optimizer import OffloadOptimizer
from fastoffload.config import Config
from fastoffload.errors import UnsupportedError


class OffloadAccelerator(Accelerator):  # type: ignore[misc]
    """Trainer builds its own Accelerator, which `take_over` then turns into one of these."""

    offload_config: Config
    offload_dtype: torch.dtype | None
    _scale_rule: Hysteresis | None = None
    _trainer: "weakref.ref[Any]"
    _companions: Companions
    _optimizers: list[OffloadOptimizer]

    @classmethod
    def take_over(cls, trainer: Any, config: Config, dtype: torch.dtype | None) -> None:
        accelerator = trainer.accelerator
        accelerator.__class__ = cls
        accelerator.offload_config = config
        accelerator.offload_dtype = dtype
        accelerator._trainer = weakref.ref(trainer)
        accelerator._companions = Companions()
        accelerator.scaler = None  # The optimizer scales the loss.
        if accelerator.mixed_precision == "fp16":
            accelerator.native_amp = True  # On a CPU too, since the weights are fp16 there as well.

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """The plan needs the model and its optimizer together, so it is made here."""
        models = [arg for arg in args if isinstance(arg, nn.Module)] or self._models
        if optimizers := [arg for arg in args if isinstance(arg, torch.optim.Optimizer)]:
            if len(optimizers) > 1 or not models:
                raise UnsupportedError(
                    f"{len(optimizers)} optimizers for {len(models)} models cannot be offloaded "
                    "together. Prepare each model with its one optimizer."
                )
            offloaded = self._offload(models[0], optimizers[0])
            args = tuple(offloaded if arg is optimizers[0] else arg for arg in args)
        return super().prepare(*args, device_placement=device_placement)

    def _offload(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> OffloadOptimizer:
        if isinstance(optimizer, OffloadOptimizer):  # train() again, or the user prepared it.
            return optimizer
        trainer = self._trainer()
        group = GroupSize.of(self.offload_config).most or 1  # Its gradients leave as one.
        steps = -(-trainer.args.gradient_accumulation_steps // group) if trainer else None
        if self.offload_config.update_in_backward and trainer:
            steps = trainer.args.gradient_accumulation_steps
            if (limit := trainer.args.max_grad_norm) and limit != math.inf:
                raise in_backward.refusal(f"max_grad_norm={limit:g} needs the whole gradient")
        with self._companions.what_is_left(self.offload_config) as config:
            dtype, device = self.offload_dtype, self.device
            _, offloaded = prepare(
                model, optimizer, config, dtype=dtype, device=device, accumulation_steps=steps
            )
        offloaded._scale_rule = self._scale_rule
        return offloaded

    def offload_for_inference(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        """By default the dtype stays, so that later training finds the checkpoint's precision."""
        engines = engines_of(model)
        differs = dtype is not None and all(param.dtype != dtype for param in model.parameters())
        if not any(engine and engine.is_training for engine in engines):
            if None in engines or differs:
                with self._companions.what_is_left(self.offload_config) as config:
                    prepare(model, None, config, dtype=dtype, device=self.device)
        elif differs:
            warnings.warn(
                f"fastoffload: evaluating in the dtype of training, since a cast to {dtype} would "
                "discard the optimizer's state. Call fastoffload.release(model) first to cast.",
                stacklevel=2,
            )

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        is_companion = evaluation_mode and model is not getattr(self._trainer(), "model", model)
        if is_companion and engines_of(model) == {None}:
            self._companions.add(model, self.offload_config, self.offload_dtype, self.device)
        self.offload_for_inference(model)
        pinned_batches.stop_if_refused(self, self._trainer())
        # What remains of it is autocast: evaluation mode leaves out the DDP wrapper.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: Any = None
    ) -> Any:
        if not isinstance(optimizer, OffloadOptimizer):
            return self.prepare(optimizer)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Accelerate would look for each optimizer inside its own wrapper, which ours lack."""
        optimizers, self._optimizers = self._optimizers, []
        try:
            prepared = super().prepare_scheduler(scheduler)
        finally:
            self._optimizers = optimizers
        prepared.optimizers = optimizers
        return prepared

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        super().backward(self._optimizers[0].scale(loss) if self._optimizers else loss, **kwargs)

    def unscale_gradients(self, optimizer: object = None) -> None:
        """The update does it."""

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        if norm_type != 2:
            raise UnsupportedError(
                f"norm_type={norm_type} is not implemented. Clip by the L2 norm."
            )
        optimizer: OffloadOptimizer = self._optimizers[0]
        params = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        return optimizer.clip_grad_norm_(max_norm, parameters=params)

    def clip_grad_value_(self, parameters: Iterable[torch.Tensor], clip_value: float) -> None:
        nn.utils.clip_grad_value_(parameters, clip_value * self._optimizers[0].loss_scale)
