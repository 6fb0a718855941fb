"""A Lightning strategy: DDP's ranks, with the engine in place of its wrapper."""

import base64
import io
import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from fastoffload._engine.prepare import engines_of, prepare
from fastoffload._frontends import saving
from fastoffload._frontends.optimizers import offload
from fastoffload.config import Config
from fastoffload.errors import UnsupportedError

_DTYPES = {"32": None, "16": torch.float16, "bf16": torch.bfloat16}
_KEY = "lightning"  # In a checkpoint's `extra`: all that Lightning saves beside the engine's state.


class _Caller(nn.Module):
    """Lightning runs a step method inside the module's call, if a wrapper makes that call."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class LightningStrategy(DDPStrategy):  # type: ignore[misc]
    """`lightning.Trainer(strategy=LightningStrategy(config))`. `options` are DDPStrategy's."""

    strategy_name = "fastoffload"
    optimizers: list[Any]

    def __init__(self, config: Config | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._config = config

    def setup_distributed(self) -> None:
        if self.world_size > 1:
            super().setup_distributed()

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        module, plugin = self.lightning_module, self.precision_plugin
        if (kind := plugin.precision.partition("-")[0]) not in _DTYPES:
            raise UnsupportedError(
                f"precision={plugin.precision!r} is not supported. Use 16, bf16 or 32."
            )
        kinds = {cls.__name__ for each in trainer.callbacks for cls in type(each).__mro__}
        if "WeightAveraging" in kinds and trainer.checkpoint_callback:
            raise UnsupportedError(
                "WeightAveraging replaces the weights in a checkpoint, which the engine writes "
                "itself. Pass enable_checkpointing=False, or keep an AveragedModel in the module."
            )
        if self.world_size == 1:  # DDP's sampler would shuffle a loader that asks for order.
            trainer._accelerator_connector.use_distributed_sampler = False
        options: dict[str, Any] = {"dtype": _DTYPES[kind], "device": self.root_device}
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            if len(self.optimizers) != 1:
                raise UnsupportedError(
                    f"configure_optimizers() gave {len(self.optimizers)}. Give one, which may be "
                    "a fastoffload.MixedOptimizer of several."
                )
            options["accumulation_steps"] = trainer.accumulate_grad_batches
            self.optimizers = [offload(module, self.optimizers[0], self._config, **options)]
            plugin.scaler = None  # The optimizer scales the loss.
            plugin.clip_grad_by_norm = lambda optimizer, limit: optimizer.clip_grad_norm_(limit)
        elif None in engines_of(module):
            if plugin.precision.endswith("mixed"):  # A cast would round what fit() starts from.
                options["dtype"] = None
            prepare(module, None, self._config, **options)
        for child in module.modules():
            if next(child.parameters(), None) is None:  # A metric's state is not a buffer.
                child.to(self.root_device)
        self.model = _Caller(module)

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().backward(self.optimizers[0].scale(closure_loss), *args, **kwargs)

    def teardown(self) -> None:
        """The module stays on the engine, until it is collected or released."""
        self.model = self.lightning_module
        for part in (self.precision_plugin, self.accelerator, self.cluster_environment):
            part.teardown()

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """A directory, as `fastoffload.save_checkpoint` writes it."""
        torch.save(checkpoint, rest := io.BytesIO())
        optimizer = self.optimizers[0] if checkpoint.get("optimizer_states") else None
        extra = {_KEY: base64.b64encode(rest.getvalue()).decode()}
        saving.save_checkpoint(
            self.broadcast(filepath), self.lightning_module, optimizer, extra=extra
        )

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        if not os.path.isdir(checkpoint_path):  # Another strategy's file.
            return super().load_checkpoint(checkpoint_path, weights_only)
        module, path = self.lightning_module, Path(checkpoint_path)
        optimizer = self.optimizers[0] if module.trainer.state.fn == TrainerFn.FITTING else None
        rest = base64.b64decode(saving.load_checkpoint(path, module, optimizer).get(_KEY, ""))
        if not rest:
            raise UnsupportedError(f"Lightning did not save {str(path)!r}. Use load_checkpoint().")
        return torch.load(io.BytesIO(rest), "cpu", weights_only=weights_only)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        if checkpoint["state_dict"]:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        if saved := checkpoint["optimizer_states"][0]:
            self.optimizers[0].load_state_dict(saved)
