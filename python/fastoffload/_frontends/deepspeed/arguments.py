"""`deepspeed=` under enable(): transformers never sees it, and the engine does what it asks."""

import functools
import os
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from typing import Any

import accelerate.utils.deepspeed
import torch
from torch.optim.lr_scheduler import LambdaLR

from fastoffload._frontends import hooks
from fastoffload._frontends.deepspeed import meaning, syntax
from fastoffload._frontends.deepspeed.reading import Reading, read, read_accelerate
from fastoffload._frontends.deepspeed.schedules import Schedule
from fastoffload._optim.loss_scale import Hysteresis
from fastoffload._optim.optimizer import OffloadOptimizer
from fastoffload.config import Config, _from_keywords, _given
from fastoffload.errors import ConfigError, _warn_fallbacks

# On the arguments. Plain data, since Trainer pickles them into every checkpoint.
_READING = "_fastoffload_deepspeed"
_VARIABLES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS")


def _read(source: object) -> Reading | None:
    return read(source) if source else read_accelerate()


def reading_of(args: Any) -> Reading | None:
    """None unless the arguments were made under enable(), and ask for DeepSpeed."""
    if not hasattr(args, _READING):
        return None
    source, fields = getattr(args, _READING)
    if source != args.deepspeed:  # The script has set it since.
        return _read(args.deepspeed)
    return Reading(**fields) if fields else None


@contextmanager
def hidden(args: Any, reading: Reading | None) -> Iterator[None]:
    """From transformers and accelerate, which would import DeepSpeed."""
    if reading is None:
        yield
        return
    source, args.deepspeed = args.deepspeed, None
    variables = {name: os.environ.pop(name) for name in _VARIABLES if name in os.environ}
    try:
        yield
    finally:
        args.deepspeed = source
        os.environ.update(variables)


def _not_imported() -> AbstractContextManager[object]:
    """To unwrap any model, accelerate imports an installed DeepSpeed, which is slow or broken.

    It wants only the engine's class, and no model is of a class that was never imported.
    """
    return hooks.patch(
        "accelerate.utils.other:is_deepspeed_available",
        lambda original: lambda: "deepspeed" in sys.modules and original(),
    )


def _no_partitioned_loading() -> AbstractContextManager[object]:
    """A script makes an HfDeepSpeedConfig so that DeepSpeed loads its model in parts. The engine
    loads it within the budgets unasked, so the object only answers questions about the file."""

    def __init__(self: Any, config_file_or_dict: object) -> None:
        root, _ = syntax.load(config_file_or_dict)
        # transformers derives its class from that one only where DeepSpeed is installed.
        self.__class__ = accelerate.utils.deepspeed.HfDeepSpeedConfig
        self.__init__(dict(root))

    return hooks.patch(
        "transformers.integrations.deepspeed:HfDeepSpeedConfig.__init__", lambda _: __init__
    )


@contextmanager
def reading_arguments(on_read: Callable[[Reading], None]) -> Iterator[None]:
    """A file is read with the arguments, so that a mistake shows before the model is loaded."""

    def post_init(self: Any, original: Any) -> None:
        reading = _read(self.deepspeed)
        with hidden(self, reading):
            original(self)
        setattr(self, _READING, (self.deepspeed, reading and asdict(reading)))
        if reading:
            on_read(reading)

    with (
        hooks.patch(
            "transformers:TrainingArguments.__post_init__",
            lambda original: functools.partialmethod(post_init, original),
        ),
        _not_imported(),
        _no_partitioned_loading(),
    ):
        yield


def _arguments(args: Any) -> meaning.Arguments:
    """What transformers fills "auto" from."""
    batch, steps = args.per_device_train_batch_size, args.gradient_accumulation_steps
    total = f"{args.world_size} ranks x per_device_train_batch_size x gradient_accumulation_steps"
    return {
        "train_batch_size": (total, args.world_size * batch * steps),
        "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", batch),
        "gradient_accumulation_steps": ("gradient_accumulation_steps", steps),
        "gradient_clipping": ("max_grad_norm", args.max_grad_norm or 0.0),
        "optimizer.params.lr": ("learning_rate", args.learning_rate),
        "optimizer.params.betas": ("(adam_beta1, adam_beta2)", (args.adam_beta1, args.adam_beta2)),
        "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
        "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
        "scheduler.params.warmup_max_lr": ("learning_rate", args.learning_rate),
    }


def _precision(args: Any) -> str:
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    asked = "fp16" if args.fp16 else "bf16" if args.bf16 else launched
    return asked if asked in ("fp16", "bf16") else "fp32"


class _Scheduler(LambdaLR):
    """Its functions give the rate itself. It is saved as Trainer's own schedulers are."""

    def get_lr(self) -> list[Any]:
        return [rate(self.last_epoch) for rate in self.lr_lambdas]


class Job:
    """One Trainer's configuration, with its "auto" values filled."""

    def __init__(self, reading: Reading, args: Any, config: Config) -> None:
        self._precision = precision = _precision(args)
        flags = {f"{name}.enabled": (name, precision == name) for name in ("fp16", "bf16")}
        self._reading = reading = meaning.fill(reading, {**_arguments(args), **flags})
        meaning.check_dtype(reading, precision)
        self.config, self._notes, failures = meaning.configure(reading, config)
        self.scale_rule = self._scale_rule() if precision == "fp16" else None
        self._adam = meaning.adam(reading)
        self._has_made_optimizer = False
        _warn_fallbacks("\n".join(failures))
        if reading.unknown:
            warnings.warn(
                f"fastoffload: {reading.label} has keys that are not known and have no effect: "
                f"{', '.join(reading.unknown)}. Check their spelling and the braces around them.",
                stacklevel=2,
            )
        if config.verbose and args.process_index == 0:
            print(self._note(args), file=sys.stderr, flush=True)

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

    def _note(self, args: Any) -> str:
        reading, used = self._reading, [self._precision]
        if self.scale_rule:
            kind = "fixed at" if self.scale_rule.is_fixed else "from"
            used[0] += f" with a loss scale {kind} {self.config.initial_loss_scale:g}"
        if self._adam:
            decoupled, params = self._adam
            listed = ", ".join(f"{name}={value}" for name, value in params.items())
            used.append(f"{'AdamW' if decoupled else 'Adam'}({listed}) on all parameters")
        else:
            used.append("Trainer's optimizer")
        used.append(reading.values.get("scheduler.type", "Trainer's schedule"))
        used.append(f"clipping at {args.max_grad_norm:g}" if args.max_grad_norm else "no clipping")
        idle = ["the ZeRO stage and its tuning (the planner places the state)"]
        idle += (key for key in reading.not_needed if not key.startswith("zero_optimization."))
        parts = f"Used: {'; '.join(used + self._notes)}.", f"Not needed: {', '.join(idle)}."
        lines = (textwrap.indent(textwrap.fill(part, 98), "  ") for part in parts)
        return "\n".join([f"fastoffload: following {reading.label}, without DeepSpeed.", *lines])

    def make_optimizer(self, trainer: Any) -> bool:
        """False if the file leaves it to Trainer. As under DeepSpeed, there is a single group."""
        if self._adam is None:
            return False
        if trainer.optimizer is None and not trainer.optimizer_cls_and_kwargs:
            decoupled, params = self._adam
            trained = [param for param in trainer.model.parameters() if param.requires_grad]
            kind = torch.optim.AdamW if decoupled else torch.optim.Adam
            trainer.optimizer, self._has_made_optimizer = kind(trained, **params), True
        elif not (self._has_made_optimizer or isinstance(trainer.optimizer, OffloadOptimizer)):
            raise ConfigError(
                f"{self._reading.label} has an optimizer block, and the Trainer was given an "
                "optimizer too. Remove one of the two."
            )
        return True

    def make_scheduler(self, trainer: Any, steps: int, optimizer: Any) -> bool:
        """False if the file leaves it to Trainer. One that the Trainer was given wins."""
        if self._adam and not self._has_made_optimizer:  # A subclass has made its own.
            self._warn_of_own("optimizer")
        if "scheduler.type" not in self._reading.values:
            return False
        if trainer.lr_scheduler is None:
            schedule = meaning.schedule(self._reading, steps, trainer.args.get_warmup_steps(steps))
            peaks = (group.get("initial_lr", group["lr"]) for group in optimizer.param_groups)
            rates: list[Any] = [functools.partial(schedule.rate, float(peak)) for peak in peaks]
            trainer.lr_scheduler = _Scheduler(optimizer, rates)
            trainer._created_lr_scheduler = True
            self._warn_of_default_rate(schedule, trainer.args.learning_rate)
        elif not isinstance(trainer.lr_scheduler, _Scheduler):
            self._warn_of_own("scheduler")
        return True

    def _warn_of_default_rate(self, schedule: Schedule, asked: float) -> None:
        if schedule.type == "WarmupDecayLR" and schedule.warmup_max_lr is None and asked != 1e-3:
            warnings.warn(
                f"fastoffload: {self._reading.label} has no warmup_max_lr, so as under DeepSpeed "
                f"the rate peaks at 0.001, not at learning_rate={asked:g}. Set it to 'auto'.",
                stacklevel=2,
            )

    def _warn_of_own(self, what: str) -> None:
        warnings.warn(
            f"fastoffload: the script's own {what} is used, and not the {what} block of "
            f"{self._reading.label}.",
            stacklevel=2,
        )
