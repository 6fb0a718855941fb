"""DeepSpeed's three warm-up schedules, quirks included."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Schedule:
    """The fields and their defaults are the `scheduler` block's."""

    type: str
    total_num_steps: int
    warmup_num_steps: int = 1000
    warmup_type: str = "log"
    warmup_min_lr: float = 0.0
    warmup_max_lr: float | None = None
    warmup_min_ratio: float = 0.0
    cos_min_ratio: float = 1e-4

    def rate(self, optimizer_lr: float, updates: int) -> float:
        """The learning rate once `updates` updates have been applied."""
        index = updates - 1  # DeepSpeed starts at -1, so two updates run at the lowest rate.
        warmup = max(2, self.warmup_num_steps)
        decay = max(1, self.total_num_steps - warmup)
        if self.type == "WarmupCosineLR":
            if index < 0:
                return 0.0
            if index < warmup:
                least, share = self.warmup_min_ratio, self._warmed(index, warmup)
            else:
                progress = min(1.0, (index - warmup + 1) / decay)
                least, share = self.cos_min_ratio, (1 + math.cos(math.pi * progress)) / 2
            return optimizer_lr * (least + (1 - least) * share)
        decays, peak = self.type == "WarmupDecayLR", self.warmup_max_lr
        if peak is None:
            peak = 1e-3 if decays else optimizer_lr
        if index < warmup:
            share = self._warmed(max(index, 0), warmup)
        else:
            share = max(0.0, (self.total_num_steps - index) / decay) if decays else 1.0
        return self.warmup_min_lr + (peak - self.warmup_min_lr) * share

    def _warmed(self, index: int, warmup: int) -> float:
        if self.warmup_type == "linear":
            return index / warmup
        return 1 / math.log(warmup) * math.log(index + 1)
