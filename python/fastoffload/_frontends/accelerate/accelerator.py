"""An Accelerator with the engine in place of device moves, DDP and GradScaler."""

import warnings
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._engine.optimizer_part import OptimizerPart
from fastoffload._engine.prepare import engines_of
from fastoffload._frontends import pinned_batches
from fastoffload._frontends.companions import Companions
from fastoffload._frontends.deepspeed import checkpoints as deepspeed
from fastoffload._frontends.optimizers import offload, parameters_of
from fastoffload._frontends.refusal import Facts
from fastoffload._frontends.saving import load_checkpoint, save_checkpoint
from fastoffload._optim.loss_scale import Hysteresis
from fastoffload._optim.mixed import check_disjoint, members_of
from fastoffload._ranks.world import Ranks
from fastoffload.config import Config, _from_keywords
from fastoffload.errors import ConfigError, UnsupportedError

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_FOLDER = "pytorch_model"  # In a saved state, as under DeepSpeed.


class WrappedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Accelerate's wrapper, which waits out accumulation, with `OffloadOptimizer`'s methods."""

    @property
    def step_was_skipped(self) -> bool:
        return getattr(self.optimizer, "step_was_skipped", False)

    def __getattr__(self, name: str) -> Any:
        inner = vars(self).get("optimizer")
        return getattr(inner if hasattr(inner, name) else _whole(inner), name)


def _whole(optimizer: Any) -> Any:
    return optimizer.whole if isinstance(optimizer, OptimizerPart) else optimizer


def check(accelerator: Any) -> None:
    """What `accelerate launch` and its variables may ask for."""
    state = accelerator.state
    kind, compiler = state.distributed_type.value, state.dynamo_plugin.backend.value
    if kind in ("DEEPSPEED", "FSDP", "MEGATRON_LM") or compiler != "NO":
        raise UnsupportedError(
            f"accelerate's distributed_type={kind} with dynamo_backend={compiler} is not supported "
            "by fastoffload. Set both to NO."
        )
    if getattr(state, "parallelism_config", None):
        raise UnsupportedError("parallelism_config is not supported by fastoffload. Remove it.")
    if accelerator.mixed_precision == "fp8":
        raise UnsupportedError("mixed_precision='fp8' is not supported by fastoffload. Use bf16.")


class OffloadAccelerator(Accelerator):  # type: ignore[misc]
    """A script builds its own Accelerator, which `take_over` then turns into one of these."""

    offload_config: Config
    offload_dtype: torch.dtype | None
    _scale_rule: Hysteresis | None = None
    _companions: Companions
    _optimizers: list[Any]
    _started: "weakref.ref[OffloadOptimizer] | None" = None  # The last that `_join` made.

    @classmethod
    def take_over(cls, accelerator: Any, config: Config) -> None:
        check(accelerator)
        own = type(accelerator)
        is_subclass = own is not Accelerator and not issubclass(own, OffloadAccelerator)
        accelerator.__class__ = type(own.__name__, (own, cls), {}) if is_subclass else cls
        scaling = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
        if "init_scale" in scaling:
            config = _from_keywords(config, {"initial_loss_scale": scaling.pop("init_scale")})
        if scaling:
            warnings.warn(f"fastoffload: the loss scale does not follow {scaling}.", stacklevel=2)
        accelerator.offload_config = config
        accelerator.offload_dtype = _DTYPES.get(accelerator.mixed_precision)
        accelerator._companions = Companions()
        accelerator.scaler = None  # The optimizer scales the loss.
        if accelerator.mixed_precision == "fp16":
            accelerator.native_amp = True  # On a CPU too, since the weights are fp16 there as well.

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """The plan needs a model and its optimizers together, so the optimizers go first."""
        models = [arg for arg in args if isinstance(arg, nn.Module)]
        check_disjoint({arg for arg in args if isinstance(arg, torch.optim.Optimizer)})
        args = tuple(
            self._take(arg, models) if isinstance(arg, torch.optim.Optimizer) else arg
            for arg in args
        )
        self._join(models)
        prepared = super().prepare(*args, device_placement=device_placement)
        pinned_batches.stop_if_refused(self._dataloaders)
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        optimizer = self._take(optimizer, ())
        self._join(())
        return optimizer

    def _take(self, optimizer: Any, models: Sequence[nn.Module]) -> Any:
        """It takes the place of any that shares a parameter with it."""
        if optimizer not in self._optimizers:
            params = set(parameters_of(optimizer))
            others = [each for each in self._optimizers if params.isdisjoint(parameters_of(each))]
            if not isinstance(optimizer, WrappedOptimizer):
                optimizer = WrappedOptimizer(optimizer, device_placement=False)
            self._optimizers = [*others, optimizer]
        return optimizer

    def _trained(self, more: Sequence[nn.Module] = ()) -> list[nn.Module]:
        params = {param for each in self._optimizers for param in parameters_of(each)}
        models = dict.fromkeys([*self._models, *more])
        return [model for model in models if not params.isdisjoint(model.parameters())]

    def _join(self, more: Sequence[nn.Module]) -> None:
        """Start the engine, if the optimizers and all of their models have now come."""
        wrappers, models = self._optimizers, self._trained(more)
        held = {param for model in models for param in model.parameters()}
        if not self._is_waiting() or not all(held.issuperset(parameters_of(w)) for w in wrappers):
            return
        originals = [self._original(wrapper.optimizer) for wrapper in wrappers]
        self._companions.remove(models)
        given = originals if originals[1:] else originals[0]
        whole = self._offload(_as_one(models), given, self.gradient_accumulation_steps)
        self._started = weakref.ref(whole)
        for position, wrapper in enumerate(wrappers):
            wrapper.optimizer = OptimizerPart(whole, position) if originals[1:] else whole

    def _original(self, optimizer: Any) -> Any:
        """The script's own, to be prepared again beside another."""
        if not isinstance(whole := _whole(optimizer), OffloadOptimizer):
            return optimizer
        if whole.state or not (self._started and self._started() is whole):
            raise UnsupportedError(
                "An optimizer cannot join one that has state on the engine, or that came from "
                "fastoffload.prepare(). Pass them all to one call of prepare()."
            )
        original = whole._original
        return original if optimizer is whole else members_of(original)[optimizer.position]

    def _wholes(self) -> set[Any]:
        return {_whole(getattr(each, "optimizer", each)) for each in self._optimizers}

    def _is_waiting(self) -> bool:
        wholes = self._wholes()
        return len(wholes) > 1 or not all(isinstance(each, OffloadOptimizer) for each in wholes)

    def _facts(self) -> Facts:
        """For a refusal's remedies."""
        return dict

    def _offload(self, model: nn.Module, optimizer: Any, steps: int | None) -> OffloadOptimizer:
        options = {"dtype": self.offload_dtype, "device": self.device, "accumulation_steps": steps}
        with self._companions.what_is_left(self.offload_config) as config:
            offloaded = offload(
                model, optimizer, config, self._scale_rule, self._facts(), **options
            )
        if buffers := offloaded._engine.buffers:
            buffers.is_on = getattr(self.ddp_handler, "broadcast_buffers", True) is not False
        return offloaded

    def _place(self, model: nn.Module, evaluation_mode: bool) -> None:
        self._join([model])
        if None in engines_of(model):  # It keeps its dtype, since an optimizer may follow.
            self._companions.add(model, self.offload_config, None, self.device)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        self._place(model, evaluation_mode)
        pinned_batches.stop_if_refused(self._dataloaders)
        # What remains of it is autocast: evaluation mode leaves out the DDP wrapper.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Accelerate would look for the scheduler's optimizer, which the engine's has replaced."""
        with mock.patch.object(self, "_optimizers", []):
            prepared = super().prepare_scheduler(scheduler)
        groups = {id(group) for group in scheduler.optimizer.param_groups}
        own = [each for each in self._optimizers if id(each.param_groups[0]) in groups]
        prepared.optimizers = own or self._optimizers
        return prepared

    @property
    def _offloaded(self) -> OffloadOptimizer:
        if self._is_waiting():
            raise ConfigError(
                "The optimizer has parameters that no prepared model has. Pass every module that "
                "it trains to accelerator.prepare()."
            )
        optimizer: OffloadOptimizer = self._wholes().pop()
        return optimizer

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if not self._optimizers and self._models:
            raise ConfigError("No optimizer has been prepared. Pass it to accelerator.prepare().")
        super().backward(self._offloaded.scale(loss) if self._optimizers else loss, **kwargs)

    def unscale_gradients(self, optimizer: object = None) -> None:
        """The update does it."""

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        if norm_type != 2:
            raise UnsupportedError(
                f"norm_type={norm_type} is not implemented. Clip by the L2 norm."
            )
        return self._offloaded.clip_grad_norm_(max_norm, parameters=parameters)

    def _parts(self) -> list[tuple[Any, ...]]:
        """The checkpoints of a saved state: what is trained, and then each other model."""
        trained = self._trained()
        parts: list[Any] = [(_as_one(trained), self._offloaded)] if trained else []
        parts += [(model, None) for model in self._models if model not in trained]
        names = (f"{_FOLDER}_{index}" if index else _FOLDER for index in range(len(parts)))
        return [(Path(name), *part) for name, part in zip(names, parts, strict=True)]

    def _without_models(self, hooks: str, hook: Any) -> Any:
        """Accelerate still chooses the directory, and moves schedulers, samplers and seeds."""
        replaced: dict[str, Any] = {"_models": [], "_optimizers": [], hooks: {0: hook}}
        return mock.patch.multiple(self, **replaced)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        models, hooks, parts = self._models, self._save_model_state_pre_hook, self._parts()

        def save(_models: object, _weights: object, directory: str) -> None:
            weights = [model.state_dict() for model in models] if hooks else []
            for hook in hooks.values():
                hook(models, weights, directory)
            root = Ranks.current().gather(directory)[0]  # As under DDP, rank 0's has it all.
            for name, model, optimizer in parts:
                save_checkpoint(root / name, model, optimizer)

        with self._without_models("_save_model_state_pre_hook", save):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        models, hooks, parts = list(self._models), self._load_model_state_pre_hook, self._parts()

        def load(_models: object, directory: str) -> None:
            for hook in hooks.values():
                hook(models, directory)
            root = Path(directory)
            is_ours = (root / _FOLDER).is_dir() and not deepspeed.has_shards(root)
            for name, model, optimizer in parts:  # Stock Accelerate saves into the root.
                load_checkpoint(root / name if is_ours or parts[1:] else root, model, optimizer)

        with self._without_models("_load_model_state_pre_hook", load):
            return super().load_state(*args, **kwargs)


def _as_one(models: Sequence[nn.Module]) -> nn.Module:
    return nn.ModuleList(models) if models[1:] else models[0]
