"""Dynamic fp16 loss scaling, on the schedule of torch.amp.GradScaler."""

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

    def record(self, *, overflow: bool) -> None:
        self.clean_steps += 1
        if overflow:
            self.value, self.clean_steps = self.value / 2, 0
        elif self.clean_steps == _GROWTH_INTERVAL:
            self.value, self.clean_steps = min(self.value * 2, _LARGEST), 0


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
