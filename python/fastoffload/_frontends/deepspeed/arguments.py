"""`deepspeed=` and `fsdp=` under enable(): Trainer never sees them, and scripts can read them."""

import copy
import functools
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DeepSpeedPlugin, DistributedType
from accelerate.utils.deepspeed import HfDeepSpeedConfig as ConfigBase
from torch import nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, HfTrainerDeepSpeedConfig

from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._frontends import hooks
from fastoffload._frontends.deepspeed import meaning, syntax
from fastoffload._frontends.deepspeed.engine import DeepSpeedEngine
from fastoffload._frontends.deepspeed.job import Job, Scheduler
from fastoffload._frontends.deepspeed.reading import Reading, read, read_accelerate
from fastoffload._frontends.deepspeed.schedules import Schedule
from fastoffload.config import Config
from fastoffload.errors import ConfigError

# On the arguments. Plain data, since Trainer pickles them into every checkpoint.
_READING = "_fastoffload_deepspeed"
_VARIABLES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS")


def _read(source: object) -> Reading | None:
    return read(source) if source else read_accelerate()


def reading_of(args: Any) -> Reading | None:
    """None unless the arguments were made under enable(), and ask for DeepSpeed."""
    if not hasattr(args, _READING):
        return None
    source, fields, shown = getattr(args, _READING)
    if source != args.deepspeed:  # The script has set it since.
        return _read(args.deepspeed)
    if shown and shown != args.hf_deepspeed_config.config:
        return read(args.hf_deepspeed_config.config)
    return Reading(**fields) if fields else None


def _undo_distributed_type() -> None:
    """A script may set it to DEEPSPEED by hand, and an earlier PartialState by the variable."""
    for state in (PartialState._shared_state, AcceleratorState._shared_state):
        if state.get("distributed_type") == DistributedType.DEEPSPEED:
            kind = "MULTI_CPU" if state["device"].type == "cpu" else "MULTI_GPU"
            is_distributed = state["backend"] and dist.is_initialized()
            state["distributed_type"] = DistributedType(kind if is_distributed else "NO")
        if state.get("deepspeed_plugins"):
            state["deepspeed_plugins"] = None


@contextmanager
def hidden(args: Any, reading: Reading | None) -> Iterator[None]:
    """From transformers and accelerate, which would take their own paths for DeepSpeed."""
    if hasattr(args, _READING):
        _undo_distributed_type()
    if reading is None:
        yield
        return
    variables = {name: os.environ.pop(name) for name in _VARIABLES if name in os.environ}
    try:
        with mock.patch.multiple(args, deepspeed=None, deepspeed_plugin=None, create=True):
            yield
    finally:
        os.environ.update(variables)


def _only_answer_questions(self: Any, config_file_or_dict: object) -> None:
    """An HfDeepSpeedConfig would have DeepSpeed load models in parts. The engine needs none."""
    root = json.loads(json.dumps(syntax.load(config_file_or_dict)[0], default=str))
    if not isinstance(zero := root.get("zero_optimization"), dict):
        root["zero_optimization"] = {"stage": int(bool(zero))}
    ConfigBase.__init__(self, root)


def _show(args: Any) -> dict[str, Any]:
    """Give the arguments what transformers would, and return a copy of what that holds."""
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    source = args.deepspeed or (path if path.lower() not in ("", "none") else None)
    shown: Any = HfTrainerDeepSpeedConfig(source or DeepSpeedPlugin().deepspeed_config)
    shown.trainer_config_process(args)
    plugin = DeepSpeedPlugin(hf_ds_config=shown.config, zero3_init_flag=False)
    plugin.hf_ds_config, plugin.deepspeed_config = shown, shown.config
    args.hf_deepspeed_config, args.deepspeed_plugin = shown, plugin
    return copy.deepcopy(shown.config)  # type: ignore[no-any-return]


def _replace_fsdp(args: Any) -> None:
    """The engine takes its place. Of its settings, only activation checkpointing still applies."""
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    settings = args.fsdp and args.fsdp_config
    settings = json.loads(Path(settings).read_text()) if isinstance(settings, str) else settings
    asked = [(settings or {}).get(f"{prefix}activation_checkpointing") for prefix in ("", "fsdp_")]
    if "true" in (
        str(each).lower() for each in (*asked, os.getenv("FSDP_ACTIVATION_CHECKPOINTING"))
    ):
        name = "activation" if hasattr(args, "activation_checkpointing") else "gradient"
        setattr(args, f"{name}_checkpointing", True)
    if args.fsdp:
        print(f"fastoffload: the engine takes the place of fsdp={args.fsdp!r}.", file=sys.stderr)
        args.fsdp, args.fsdp_config = "", None


@contextmanager
def reading_arguments(on_read: Callable[[Reading], None]) -> Iterator[None]:
    """A file is read with the arguments, so that a mistake shows before the model is loaded."""

    def wrap(stock: Any) -> Any:
        @functools.wraps(stock)
        def __post_init__(self: Any) -> None:
            _replace_fsdp(self)
            reading = _read(self.deepspeed)
            with hidden(self, reading):
                stock(self)
            shown = reading and _show(self)
            setattr(self, _READING, (self.deepspeed, reading and asdict(reading), shown))
            if reading:
                on_read(reading)

        return __post_init__

    # transformers derives its class from accelerate's only where DeepSpeed is installed.
    methods = {name: each for name, each in vars(ConfigBase).items() if not name.startswith("_")}
    target = "transformers.integrations.deepspeed:HfDeepSpeedConfig.__init__"
    with (
        hooks.patch("transformers:TrainingArguments.__post_init__", wrap),
        hooks.patch(target, lambda _: _only_answer_questions),
        hooks.add(HfDeepSpeedConfig, methods),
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


class TrainerJob(Job):
    def __init__(self, reading: Reading, args: Any, config: Config) -> None:
        precision = _precision(args)
        flags = {f"{name}.enabled": (name, precision == name) for name in ("fp16", "bf16")}
        super().__init__(meaning.fill(reading, {**_arguments(args), **flags}), precision, config)
        self._has_made_optimizer = False
        if config.verbose and args.process_index == 0:
            self.announce("Trainer's", args.max_grad_norm)

    def engine(self, args: Any) -> DeepSpeedEngine:
        """With no model yet."""
        shown = getattr(args, "hf_deepspeed_config", None)
        return DeepSpeedEngine(nn.Module(), shown.config if shown else args.deepspeed, args.device)

    def make_optimizer(self, trainer: Any) -> bool:
        """False if the file leaves it to Trainer. As under DeepSpeed, there is a single group."""
        if self._adam is None:
            return False
        if trainer.optimizer is None and not trainer.optimizer_cls_and_kwargs:
            trained = [param for param in trainer.model.parameters() if param.requires_grad]
            trainer.optimizer, self._has_made_optimizer = self.adam(trained), True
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
            trainer.lr_scheduler = Scheduler(optimizer, schedule)
            trainer._created_lr_scheduler = True
            self._warn_of_default_rate(schedule, trainer.args.learning_rate)
        elif not isinstance(trainer.lr_scheduler, Scheduler):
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
