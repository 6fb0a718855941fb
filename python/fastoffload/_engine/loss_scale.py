"""Dynamic fp16 loss scaling, on the schedule of torch.amp.GradScaler."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000
_LARGEST = 2.0**127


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
