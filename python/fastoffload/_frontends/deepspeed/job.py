"""What a configuration, with its "auto" values filled, makes of one training run."""

import functools
import sys
import textwrap
import warnings
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from fastoffload._frontends.deepspeed import meaning
from fastoffload._frontends.deepspeed.reading import Reading
from fastoffload._frontends.deepspeed.schedules import Schedule
from fastoffload._optim.loss_scale import Hysteresis
from fastoffload.config import Config, _from_keywords, _given
from fastoffload.errors import _warn_fallbacks


class Scheduler(LambdaLR):
    """Its functions give the rate itself. It is saved as Trainer's own schedulers are."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        peaks = (group.get("initial_lr", group["lr"]) for group in optimizer.param_groups)
        rates: list[Any] = [functools.partial(schedule.rate, float(peak)) for peak in peaks]
        super().__init__(optimizer, rates)

    def get_lr(self) -> list[Any]:
        return [rate(self.last_epoch) for rate in self.lr_lambdas]


class Job:
    def __init__(self, reading: Reading, precision: str, config: Config) -> None:
        self._reading, self._precision = reading, precision
        meaning.check_dtype(reading, precision)
        self.config, self._notes, failures = meaning.configure(reading, config)
        self.scale_rule = self._scale_rule() if precision == "fp16" else None
        self._adam = meaning.adam(reading)
        _warn_fallbacks("\n".join(failures))
        if reading.unknown:
            warnings.warn(
                f"fastoffload: {reading.label} has keys that are not known and have no effect: "
                f"{', '.join(reading.unknown)}. Check their spelling and the braces around them.",
                stacklevel=2,
            )

    def _scale_rule(self) -> Hysteresis:
        block = meaning.scaler(self._reading)
        if "initial_loss_scale" in _given(self.config):
            self._notes.append("initial_loss_scale is set, and wins over the fp16 block")
        else:
            start = {"initial_loss_scale": meaning.initial_scale(self._reading)}
            self.config = _from_keywords(self.config, start)
        return Hysteresis(
            is_fixed=bool(block["loss_scale"]),
            window=block["loss_scale_window"],
            patience=block["hysteresis"],
            is_consecutive=block["consecutive_hysteresis"],
            least=block["min_loss_scale"],
        )

    def announce(self, whose: str, limit: float | None) -> None:
        """`whose` is who makes what the file leaves out."""
        reading, used = self._reading, [self._precision]
        if self.scale_rule:
            kind = "fixed at" if self.scale_rule.is_fixed else "from"
            used[0] += f" with a loss scale {kind} {self.config.initial_loss_scale:g}"
        if self._adam:
            decoupled, params = self._adam
            listed = ", ".join(f"{name}={value}" for name, value in params.items())
            used.append(f"{'AdamW' if decoupled else 'Adam'}({listed}) on all parameters")
        else:
            used.append(f"{whose} optimizer")
        used.append(reading.values.get("scheduler.type", f"{whose} schedule"))
        used.append(f"clipping at {limit:g}" if limit else "no clipping")
        idle = ["the ZeRO stage and its tuning (the planner places the state)"]
        idle += (key for key in reading.not_needed if not key.startswith("zero_optimization."))
        parts = f"Used: {'; '.join(used + self._notes)}.", f"Not needed: {', '.join(idle)}."
        lines = (textwrap.indent(textwrap.fill(part, 98), "  ") for part in parts)
        title = f"fastoffload: following {reading.label}, without DeepSpeed."
        print(title, *lines, sep="\n", file=sys.stderr, flush=True)

    def adam(self, params: Any) -> torch.optim.Optimizer | None:
        """That of the `optimizer` block, if there is one."""
        if self._adam is None:
            return None
        decoupled, settings = self._adam
        return (torch.optim.AdamW if decoupled else torch.optim.Adam)(params, **settings)
