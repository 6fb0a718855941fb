"""Dynamic fp16 loss scaling, on the schedule of torch.amp.GradScaler or on DeepSpeed's."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fastoffload.errors import EngineError

_GROWTH_INTERVAL = 2000
_LARGEST = 2.0**127
_MOST_BAD_LOSSES = 16  # They have then taken the default scale down to 1.
_REMEDY = (
    "No loss scale can help, since the forward pass itself overflows fp16 or the batch has no "
    "labels. Train in bf16 or fp32, or keep the module that overflows in fp32: before training, "
    "set model._keep_in_fp32_modules = ['its_name']. Trainer's debug='underflow_overflow' finds it."
)


@dataclass(slots=True)
class LossScale:
    value: float
    clean_steps: int = 0
    forgiven: int = 0  # Overflows that a `Hysteresis` has let pass.

    def record(self, *, overflow: bool) -> None:
        self.clean_steps += 1
        if overflow:
            self.value, self.clean_steps = self.value / 2, 0
        elif self.clean_steps >= _GROWTH_INTERVAL:
            self.value, self.clean_steps = min(self.value * 2, _LARGEST), 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Hysteresis:
    """DeepSpeed's way to move a scale. It is a setting, so a checkpoint does not replace it."""

    is_fixed: bool
    window: int
    patience: int  # The overflow that first halves the scale.
    is_consecutive: bool
    least: float

    def record(self, scale: LossScale, *, overflow: bool) -> None:
        if self.is_fixed:
            return
        if not overflow:
            grows = scale.clean_steps > 0 and scale.clean_steps % self.window == 0
            if grows:
                scale.value = min(scale.value * 2, _LARGEST)
            if grows or self.is_consecutive:
                scale.forgiven = 0
        elif scale.forgiven + 1 < self.patience:
            scale.forgiven += 1
        elif scale.value == self.least:
            raise EngineError(
                f"fp16 gradients still overflow at min_loss_scale={self.least:g}. Train in bf16 or "
                "fp32, or lower the learning rate."
            )
        else:
            scale.value = max(scale.value / 2, self.least)
        scale.clean_steps = 0 if overflow else scale.clean_steps + 1


class LossWatch:
    """Tells a loss that is not finite from gradients that overflow, which a smaller scale cures."""

    def __init__(self) -> None:
        self._is_finite: torch.Tensor | None = None  # On the device: a clean step never reads it.
        self._bad_steps = 0
        self._steps_since_bad = 0

    def see(self, loss: torch.Tensor) -> None:
        is_finite = loss.detach().isfinite().all()
        self._is_finite = is_finite if self._is_finite is None else is_finite & self._is_finite

    def end_step(self, overflow: bool, gather: Callable[[bool], list[bool]]) -> None:
        """Collective when `overflow`, which all ranks must agree on."""
        is_finite, self._is_finite = self._is_finite, None
        if not overflow or all(gather(is_finite is None or bool(is_finite))):
            self._steps_since_bad += 1
            if self._steps_since_bad >= _GROWTH_INTERVAL:  # The scale can recover at this rate.
                self._bad_steps = 0
            return
        self._bad_steps, self._steps_since_bad = self._bad_steps + 1, 0
        if self._bad_steps >= _MOST_BAD_LOSSES:
            raise EngineError(f"The loss was not finite in {self._bad_steps} steps. {_REMEDY}")
        if self._bad_steps == 1:
            warnings.warn(
                f"fastoffload: the loss is not finite, and the step is skipped. {_REMEDY}",
                stacklevel=2,
            )
