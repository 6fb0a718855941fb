"""From a model and its optimizer to a running engine: check, plan, allocate, bind."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar, cast, overload

import torch
from torch import nn

from fastoffload import _native
from fastoffload._budget.activation_budget import first_plan
from fastoffload._budget.fit import Fitting
from fastoffload._budget.inventory import Training, describe, list_records, staging_buffer_nbytes
from fastoffload._budget.tuning import agree, machine_speeds
from fastoffload._compute import partition
from fastoffload._engine import checks
from fastoffload._engine.engine import Engine
from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._engine.timeline import SPAN_CAPACITY
from fastoffload._optim.mixed import MixedOptimizer
from fastoffload._optim.rules import rules_of
from fastoffload._params.offloaded_parameter import link_of
from fastoffload._params.parameters import Parameters
from fastoffload._planning.layout import Tier
from fastoffload._planning.planner import Budget
from fastoffload._ranks.transport import connect_gpus
from fastoffload._ranks.world import Ranks
from fastoffload._store.allocate import Allocator, open_device
from fastoffload._store.move_in import MoveIn, Remainder
from fastoffload._store.pipeline import Pipeline
from fastoffload._store.record import Record
from fastoffload._store.shared import gpu_memory
from fastoffload._store.store import Store
from fastoffload._system import limits, orphans
from fastoffload._system.attention import keep_attention_fused
from fastoffload._system.cpus import isa_code, worker_count
from fastoffload._system.gloo_exit import wait_for_gloo_at_exit
from fastoffload._system.limits import DeviceBudget, GpuCap, HostBudget
from fastoffload._system.pages import MappedFiles
from fastoffload._tiles.tiling import Tiling
from fastoffload.config import Config, _or_default, _swap_dirs

_Model = TypeVar("_Model", bound=nn.Module)
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Limits(NamedTuple):
    """What there was for a model when it was last prepared, or refused."""

    host: HostBudget
    device: DeviceBudget
    computing: torch.device
    workers: int
    disk_free: int | None


limits_of: weakref.WeakKeyDictionary[nn.Module, Limits] = weakref.WeakKeyDictionary()


def engines_of(model: nn.Module) -> set[Engine | None]:
    """None stands for the parameters that no engine has."""
    owners = {link.owner if (link := link_of(param)) else None for param in model.parameters()}
    return {cast("Engine", cast("Parameters", owner).engine) if owner else None for owner in owners}


def _held_nbytes(model: nn.Module, tier: Tier) -> int:
    """Memory that the model holds now, and gives up as it moves in."""
    files = MappedFiles()
    loose = [p for p in model.parameters() if not link_of(p) and p.is_cpu == (tier is Tier.HOST)]
    engines = [engine for engine in engines_of(model) if engine]
    return sum(p.nbytes for p in loose if not files.back(p)) + sum(
        engine.store.plan.total_nbytes(tier) for engine in engines
    )


def _lendable_nbytes(model: nn.Module, room: DeviceBudget) -> int:
    """Memory for shared weights is taken before the model gives up any of its own."""
    return max((room.total or 0) - room.taken - _held_nbytes(model, Tier.DEVICE), 0)


def _fit(
    model: nn.Module,
    records: Sequence[Record],
    config: Config,
    device: DeviceBudget,
    computing: torch.device,
    workers: int,
    ranks: Ranks,
    micro_batches: int | None,
    handle: _native.Device,
) -> Fitting:
    """The machine's first rank speaks for it, so that all agree on where the weights go."""
    specs = [record.spec for record in records]
    held = _held_nbytes(model, Tier.HOST)
    touched = ranks.gather(limits.touched_part(held))
    others = sum(touched[rank] for rank in ranks.neighbours if rank != ranks.rank)
    host = limits.host_budget(config, held, others)
    commons = _native.commons_nbytes(len(specs), ranks.local_size) if ranks.size > 1 else 0
    dirs, buffer = _swap_dirs(config), staging_buffer_nbytes(records)
    budget = Budget(None, host.nbytes, bool(dirs), buffer, workers, commons, None, micro_batches)
    budget = replace(budget, speeds=machine_speeds(computing, workers, len(dirs), ranks))
    host, budget = ranks.gather((host, budget))[ranks.neighbours[0]]
    peers_work = partial(gpu_memory.works, handle, computing, ranks)
    budget = agree(specs, budget, device, _lendable_nbytes(model, device), ranks, peers_work)
    disk_free = limits.free_swap_nbytes(dirs)
    limits_of[model] = Limits(host, device, computing, workers, disk_free)
    with ranks.together():
        return Fitting(specs, budget, host, device, ranks)


def _take_over(model: nn.Module) -> dict[nn.Parameter, Remainder]:
    """From any earlier engine, so that preparing a model again loses no precision."""
    remainders: dict[nn.Parameter, Remainder] = {}
    for engine in filter(None, engines_of(model)):
        remainders |= engine.hand_over()
    return remainders


def _start(
    model: nn.Module,
    training: Training | None,
    config: Config,
    dtype: torch.dtype | None,
    device: torch.device,
    micro_batches: int | None = None,
) -> Engine:
    orphans.end_workers_with_this_process()
    wait_for_gloo_at_exit()
    keep_attention_fused()
    ranks = Ranks.current()
    ranks.barrier()  # Another rank may still be reading from an engine that is dropped below.
    on_gpu = device.type == "cuda"
    if on_gpu and ranks.size > 1:
        connect_gpus(ranks, device)  # Before free GPU memory is read, since NCCL takes some.
    with ranks.together():
        dtypes = partition.choose_dtypes(model, dtype)
        checks.check_dtypes(model, dtypes, device, train=training is not None)
        if config.update_in_backward and training:
            optimized = training.rules()
            checks.check_early_rules(optimized.values())
            trained = [dtypes[param] for param in dtypes if id(param) in optimized]
            checks.check_early_update(trained, ranks.size, micro_batches)
        isa = isa_code(config)
        if _engines:
            gc.collect()  # An engine is a cycle with its model, and a dropped one may hold it all.
        on_device = limits.device_budget(config, device, _held_nbytes(model, Tier.DEVICE))
        topology, handle = _native.detect_topology(), open_device(device)
    workers = worker_count(config, topology, ranks.cpu_sharers, has_gpu=device.type == "cuda")
    rooms = [nbytes for nbytes in ranks.gather(on_device.nbytes) if nbytes is not None]
    records = list_records(model, dtypes, training, min(rooms, default=None), ranks.size)
    checks.check_alike(ranks.gather([describe(record) for record in records]))
    fitting = _fit(model, records, config, on_device, device, workers, ranks, micro_batches, handle)
    with ranks.together():
        plan, room = first_plan(fitting)
        allocator = Allocator(
            config, device, handle, topology, workers, fitting.staging_nbytes, ranks.local_size
        )
    moving = MoveIn(records, plan, allocator, ranks)
    totals = filter(None, ranks.gather(on_device.total))
    itemsize = min(record.dtype.itemsize for record in records)
    tiling = Tiling(model, config.tile_above, min(totals, default=None), itemsize)
    if config.verbose:
        tiling.is_verbose = not ranks.local_rank
        fitting.announce(room, allocator, on_gpu, more=tiling.describe())

    moving.run(_take_over(model))
    allocator.pinner.settle()
    with ranks.together():
        span_capacity = SPAN_CAPACITY if config.timeline and training is not None else 0
        pipeline = Pipeline(
            records, allocator, isa, ranks, moving.commons, span_capacity, plan.stream_nbytes
        )
    store = Store(records, plan, allocator, pipeline, ranks)
    engine = Engine(model, store, training, fitting, room, tiling, verbose=config.verbose)
    _engines.add(engine)
    if config.timeline and span_capacity:
        engine.record_timeline(Path(config.timeline))
    if on_gpu and config.gpu_memory != "auto" and on_device.total:
        torch.cuda.empty_cache()
        lift = weakref.finalize(engine, GpuCap(device, on_device.total).lift)
        lift.atexit = False
        engine.on_release.append(lift)
    return engine


def _choose_device(device: torch.device | str | None) -> torch.device:
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    checks.check_process(chosen)
    if chosen.type == "cpu":
        return torch.device("cpu")
    return torch.device(
        "cuda", torch.cuda.current_device() if chosen.index is None else chosen.index
    )


@overload
def prepare(
    model: _Model,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    config: Config | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    accumulation_steps: int | None = None,
) -> tuple[_Model, OffloadOptimizer]: ...


@overload
def prepare(
    model: _Model,
    optimizer: None,
    config: Config | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    accumulation_steps: int | None = None,
) -> tuple[_Model, None]: ...


def prepare(
    model: _Model,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None,
    config: Config | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    accumulation_steps: int | None = None,
) -> tuple[_Model, OffloadOptimizer | None]:
    """Move `model` into the engine, in place, and return it with the optimizer to use from now on.

    Under torch.distributed every rank must call it, and all continue from rank 0's weights.

    Args:
        model: Any module. Its buffers move to `device`; so should its inputs.
        optimizer: One that the engine can run, or None for inference only. A list of them, each
            with its own parameters, is returned as one.
        config: The budgets. By default `Config()`.
        dtype: What forward and backward compute in. By default each parameter's own. A 16-bit one
            is trained through an fp32 master weight, and shows that if it was loaded in fp32.
            Without an optimizer, the parameters are cast.
        device: Where to compute. By default the current GPU, or without one the CPU.
        accumulation_steps: The backward passes in a step, if known. The plan then allows for
            their sum from the start.
    """
    config = _or_default(config)
    chosen = _choose_device(device)
    checks.check_model(model, dtype)
    checks.check_accumulation(accumulation_steps)
    if optimizer is None:
        with torch.inference_mode(False):
            _start(model, None, config, dtype, chosen)
        return model, None
    if isinstance(optimizer, Sequence):
        optimizer = MixedOptimizer(optimizer)
    checks.check_optimizer(optimizer, model)
    rules = partial(rules_of, optimizer, config.moments)
    training = Training(
        rules, config.update_in_backward, accumulation_steps or 1, config.master_weights
    )
    engine = _start(model, training, config, dtype, chosen, accumulation_steps)
    return model, OffloadOptimizer(optimizer, engine, config)


def release(model: _Model) -> _Model:
    """Take `model` off the engine and return it, as an ordinary model on the CPU.

    Its parameters keep the dtype that they show. Its gradients and optimizer state are dropped.
    """
    for engine in filter(None, engines_of(model)):
        engine.release()
    return model.cpu()
