"""`deepspeed.initialize`, and the object that it returns."""

import math
import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from fastoffload._frontends import saving, schedule
from fastoffload._frontends.companions import Companions
from fastoffload._frontends.deepspeed import api, checkpoints, meaning, syntax
from fastoffload._frontends.deepspeed.job import Job, Scheduler
from fastoffload._frontends.deepspeed.keys import AUTO, is_off
from fastoffload._frontends.deepspeed.reading import read
from fastoffload._frontends.optimizers import offload
from fastoffload._ranks.world import Ranks
from fastoffload.config import Config
from fastoffload.errors import ConfigError, UnsupportedError

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_companions = Companions()


class DeepSpeedEngine(nn.Module):
    """What it lacks is looked up on `module`, as in DeepSpeed."""

    def __init__(self, module: nn.Module, source: Any, device: torch.device) -> None:
        super().__init__()
        self.module, self.device, self.config = module, device, syntax.load(source)[0]
        self._reading = reading = read(source)
        self._precision = next((p for p in _DTYPES if reading.given(f"{p}.enabled")), "fp32")
        self.optimizer: Any = None
        self.lr_scheduler: Any = None
        self.training_dataloader: Any = None
        ranks = Ranks.current()
        self.global_rank, self.world_size, self.dp_world_size = ranks.rank, ranks.size, ranks.size
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._micro_batch, self._accumulation = meaning.batch_sizes(reading, ranks.size)
        self._is_boundary: bool | None = None
        self._was_applied = self._is_accumulating = False
        self._backward_kinds: set[str] = set()  # Since the last update.
        self._arrival_count = 0
        self._norm: torch.Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "module" and hasattr(self.module, name):
                return getattr(self.module, name)
        raise AttributeError(f"Neither the model nor fastoffload's DeepSpeedEngine has {name!r}.")

    def _to_16_bits(self, tree: Any) -> Any:
        dtype = _DTYPES.get(self._precision)
        return tree_map_only(
            torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tree
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.fp16_enabled() and not is_off(self.config["fp16"].get("auto_cast")):
            args = self._to_16_bits(args)
        # A script that gives inputs the dtype of the parameters finds that of the master weights.
        is_wide = any(
            getattr(t, "dtype", None) is torch.float32 for t in tree_leaves((args, kwargs))
        )
        dtype = _DTYPES.get(self._precision)
        with torch.autocast(self.device.type, dtype) if dtype and is_wide else nullcontext():
            return self.module(*args, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        if self.optimizer is None:
            raise ConfigError("There is no optimizer. Give deepspeed.initialize() or its file one.")
        loss = loss / self._accumulation if scale_wrt_gas else loss
        self._note_backward("plain")
        self.scale(loss).backward(retain_graph=retain_graph)
        self._note_backward("engine")
        return loss

    def scale(self, loss: torch.Tensor) -> Any:
        return self.optimizer.scale(loss)

    def _note_backward(self, kind: str) -> None:
        before = self._arrival_count
        self._arrival_count = self.optimizer._engine.gradients.arrival_count
        if self._arrival_count != before:
            self._backward_kinds.add(kind)

    def _average_plain_backwards(self) -> None:
        """DeepSpeed divides those of `loss.backward()` by the accumulation steps too."""
        kinds, self._backward_kinds = self._backward_kinds, set()
        if "plain" not in kinds or self._accumulation == 1:
            return
        if "engine" in kinds:
            raise UnsupportedError(
                "This step has gradients of both engine.backward(loss) and loss.backward(). Use "
                "one of the two for all of its micro-batches."
            )
        engine = self.optimizer._engine
        engine.gradients.settle()
        engine.gradients.multiply(engine.store.records, 1 / self._accumulation)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """From stage 2 on, DeepSpeed keeps the sum of earlier micro-batches elsewhere."""
        if not (self._is_accumulating and self.zero_optimization_stage() >= 2):
            self.module.zero_grad(set_to_none)

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        self._was_applied = False
        self._is_accumulating = not self.is_gradient_accumulation_boundary()
        self._note_backward("plain")
        if not self._is_accumulating:
            self._average_plain_backwards()
            self._norm = self.optimizer.clip_grad_norm_(self.gradient_clipping() or math.inf)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self._was_applied = not self.optimizer.step_was_skipped
            vars(self.optimizer).update(
                overflow=not self._was_applied, cur_scale=self.optimizer.loss_scale
            )
            if self._was_applied and self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs or {})
            self.skipped_steps += not self._was_applied
            self.global_steps += 1
            self.global_samples += self.train_batch_size()
        self.micro_steps += 1

    def is_gradient_accumulation_boundary(self) -> bool:
        by_count = (self.micro_steps + 1) % self._accumulation == 0
        return by_count if self._is_boundary is None else self._is_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._is_boundary = is_boundary

    def was_step_applied(self) -> bool:
        return self._was_applied

    def get_global_grad_norm(self) -> torch.Tensor | None:
        return self._norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def gradient_clipping(self) -> float:
        return float(self._reading.values.get("gradient_clipping", 1.0))

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch

    def train_batch_size(self) -> int:
        return self._micro_batch * self._accumulation * self.world_size

    def fp16_enabled(self) -> bool:
        return self._precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._precision == "bf16"

    def zero_optimization_stage(self) -> int:
        zero = self.config.get("zero_optimization") or 0
        return int(zero.get("stage", 0) if isinstance(zero, Mapping) else zero)

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def destroy(self) -> None:
        """Memory and swap are freed when the model is collected."""

    def deepspeed_io(self, dataset: Any, batch_size: int | None = None, **options: Any) -> Any:
        sampler = options.pop("data_sampler", None)
        if sampler is None and not isinstance(dataset, IterableDataset):
            sampler = DistributedSampler(dataset, self.world_size, self.global_rank)
        options["num_workers"] = options.pop("num_local_io_workers", None) or 0
        options["drop_last"] = not is_off(self.config.get("dataloader_drop_last"))
        return DataLoader(dataset, batch_size or self._micro_batch, sampler=sampler, **options)

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        frozen = {name for name, p in self.module.named_parameters() if not p.requires_grad}
        left_out = frozen if exclude_frozen_parameters else ()
        return {name: t for name, t in self.module.state_dict().items() if name not in left_out}

    def save_16bit_model(
        self, save_dir: str, save_filename: str = "pytorch_model.bin", **options: Any
    ) -> bool:
        with Ranks.current().together():
            if self.global_rank == 0:
                weights = self._to_16_bits(self._zero3_consolidated_16bit_state_dict(**options))
                os.makedirs(save_dir, exist_ok=True)
                torch.save(weights, Path(save_dir, save_filename))
        return True

    def save_checkpoint(
        self,
        save_dir: str,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        extra = {name: getattr(self, name) for name in _COUNTERS}
        extra["lr_scheduler"] = self.lr_scheduler and self.lr_scheduler.state_dict()
        extra["client_state"] = dict(client_state or {})
        saving.save_checkpoint(Path(save_dir, tag), self.module, self.optimizer, extra=extra)
        with Ranks.current().together():
            if save_latest and self.global_rank == 0:
                Path(save_dir, "_latest").write_text(tag)
                os.replace(Path(save_dir, "_latest"), Path(save_dir, "latest"))
        return True

    def load_checkpoint(
        self,
        load_dir: str,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        if tag is None and not Path(load_dir, "latest").is_file():
            return None, None  # Scripts count on this for their first run.
        path = Path(
            load_dir, Path(load_dir, "latest").read_text().strip() if tag is None else str(tag)
        )
        path = path.parent if checkpoints.are_shards(path) else path
        optimizer = self.optimizer if load_optimizer_states and not load_module_only else None
        extra = saving.load_checkpoint(path, self.module, optimizer)
        counters = {name: extra[name] for name in _COUNTERS if name in extra}
        if not load_module_only:
            vars(self).update(counters)
            if load_lr_scheduler_states and self.lr_scheduler and extra.get("lr_scheduler"):
                schedule.load(self.lr_scheduler, self.optimizer, extra["lr_scheduler"])
        return str(path), counters | extra.get("client_state", {})

    def _start(self, config: Config, optimizer: Any, params: Any, scheduler: Any) -> None:
        reading, dtype = self._reading, _DTYPES.get(self._precision)
        if optimizer is None and "optimizer.type" not in reading.values:
            _companions.add(self.module, config, dtype, self.device)
            return
        if unfilled := [key for key, value in reading.values.items() if value == AUTO]:
            raise ConfigError(
                f'{reading.label} has "auto" for {", ".join(unfilled)}, which only Trainer and '
                "Accelerate fill in. Write the values."
            )
        job = Job(reading, self._precision, config)
        if config.verbose and self.global_rank == 0:
            job.announce("the script's", self.gradient_clipping())
        params = (
            [p for p in self.module.parameters() if p.requires_grad] if params is None else params
        )
        optimizer = (
            optimizer(list(params)) if callable(optimizer) else optimizer or job.adam(params)
        )
        options: dict[str, Any] = {
            "dtype": dtype,
            "device": self.device,
            "accumulation_steps": self._accumulation,
        }
        _companions.remove([self.module])
        with _companions.what_is_left(job.config) as left:
            self.optimizer = offload(self.module, optimizer, left, job.scale_rule, **options)
        vars(self.optimizer).update(overflow=False, cur_scale=self.optimizer.loss_scale)
        if self.zero_optimization_stage() == 2:  # At stage 3, DeepSpeed's does drop the sum.
            self.optimizer.zero_grad = self.zero_grad
        if scheduler is None and "scheduler.type" in reading.values:
            scheduler = Scheduler(self.optimizer, meaning.schedule_as_written(reading))
        self.lr_scheduler = scheduler(self.optimizer) if callable(scheduler) else scheduler


def initialize(
    settings: Config,
    args: Any = None,
    model: Any = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    if mpu is not None or mesh_param is not None:
        raise UnsupportedError("mpu and mesh_param ask for model parallelism. Leave them out.")
    source = config or config_params or getattr(args, "deepspeed_config", None)
    if model is None or source is None:
        raise ConfigError("deepspeed.initialize() needs model=, and config= or --deepspeed_config.")
    api.init_distributed()
    engine = DeepSpeedEngine(model, source, api.own_device())
    engine._start(settings, optimizer, model_parameters, lr_scheduler)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data, collate_fn=collate_fn)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler
