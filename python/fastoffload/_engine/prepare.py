"""From a model and its optimizer to a running engine: check, plan, allocate, bind."""

import gc
import sys
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar, overload

import torch
from torch import nn

from fastoffload import _native
from fastoffload._engine import refusals, survey
from fastoffload._engine.budgets import DeviceBudget, GpuCap, HostBudget, device_budget, host_budget
from fastoffload._engine.engine import Engine
from fastoffload._engine.entry import Entry
from fastoffload._engine.guard import link_of
from fastoffload._engine.homes import Homes
from fastoffload._engine.machine import isa_code, worker_count
from fastoffload._engine.masters import DTYPE_CODES
from fastoffload._engine.modules import bind_modules
from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._engine.paging import MappedFiles
from fastoffload._engine.parameter import guard_parameters
from fastoffload._engine.pipeline import Pipeline
from fastoffload._planning.layout import Plan, TensorSpec, Tier, home_nbytes
from fastoffload._planning.planner import Budget, DoesNotFit, make_plan
from fastoffload._planning.summary import summarise
from fastoffload._sizes import GIB, format_size
from fastoffload.config import Config, _or_default, _swap_dirs
from fastoffload.errors import BudgetError

_Model = TypeVar("_Model", bound=nn.Module)
_BLOCKS_ON_DEVICE = 4  # Three slots and the outbox.
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def engines_of(model: nn.Module) -> set[Engine | None]:
    """None stands for the parameters that no engine has."""
    return {link.engine if (link := link_of(param)) else None for param in model.parameters()}


def _held_nbytes(model: nn.Module, tier: Tier) -> int:
    """Memory that the model holds now, and gives up as it moves in."""
    files = MappedFiles()
    loose = [p for p in model.parameters() if not link_of(p) and p.is_cpu == (tier is Tier.HOST)]
    engines = [engine for engine in engines_of(model) if engine]
    return sum(p.nbytes for p in loose if not files.back(p)) + sum(
        engine.plan.total_nbytes(tier) for engine in engines
    )


def _list_entries(
    model: nn.Module, dtypes: Mapping[nn.Parameter, torch.dtype], device_nbytes: int | None
) -> list[Entry]:
    limit = GIB if device_nbytes is None else min(device_nbytes // _BLOCKS_ON_DEVICE, GIB)
    blocks = survey.find_blocks(model, lambda p: home_nbytes(p.numel(), dtypes[p].itemsize), limit)
    names = {param: name for name, param in model.named_parameters()}
    members = [(block, param) for block, params in enumerate(blocks) for param in params]
    return [
        Entry(index, names[param], param, dtypes[param], param.shape, block)
        for index, (block, param) in enumerate(members)
    ]


def _plan(
    entries: Sequence[Entry],
    optimized: Collection[torch.Tensor] | None,
    config: Config,
    host: HostBudget,
    device: DeviceBudget,
    workers: int,
) -> Plan:
    specs = []
    for entry in entries:
        has_grad = optimized is not None and entry.param.requires_grad
        has_state = has_grad and entry.param in (optimized or ())
        specs.append(
            TensorSpec(
                entry.shape.numel(),
                entry.dtype.itemsize,
                entry.block,
                has_grad,
                has_state,
                config.moments == "8bit",
            )
        )
    # The core counts a dtype that it does not know in bytes.
    largest = max(
        spec.count * (1 if entry.dtype in DTYPE_CODES else spec.itemsize)
        for spec, entry in zip(specs, entries, strict=True)
    )
    can_swap = bool(_swap_dirs(config))
    budget = Budget(device.nbytes, host.nbytes, can_swap, _native.staging_nbytes(largest), workers)
    try:
        return make_plan(specs, budget)
    except DoesNotFit as short:
        if short.tier is Tier.DEVICE:
            raise BudgetError(device.refusal(short.needed)) from None
        what = "Even with swap, the engine" if can_swap else "This model"
        raise BudgetError(host.refusal(short.needed, what, swap_would_help=not can_swap)) from None


def _announce(
    plan: Plan, config: Config, homes: Homes, host: HostBudget, device: DeviceBudget, on_gpu: bool
) -> None:
    labels = {Tier.DEVICE: "GPU" if on_gpu else "device", Tier.HOST: "RAM"}
    notes = {
        Tier.DEVICE: device.describe(),
        Tier.HOST: f"of {format_size(host.nbytes)} ({host.source})",
    }
    if homes.swap is not None:
        labels[Tier.SWAP] = "swap"
        dirs = ", ".join(map(str, _swap_dirs(config)))
        notes[Tier.SWAP] = f"in {dirs} ({_native.swap_backend(homes.swap)})"
    print(summarise(plan, labels, notes), file=sys.stderr, flush=True)


def _release_engines(model: nn.Module) -> dict[nn.Parameter, torch.Tensor]:
    """Returns the low halves, so that preparing a model again loses no precision."""
    lows: dict[nn.Parameter, torch.Tensor] = {}
    for engine in filter(None, engines_of(model)):
        lows |= {entry.param: entry.low for entry in engine.entries if entry.low is not None}
        engine.release()
    return lows


def _start(
    model: nn.Module,
    optimized: Collection[torch.Tensor] | None,
    config: Config,
    dtype: torch.dtype | None,
    device: torch.device,
) -> Engine:
    dtypes = survey.choose_dtypes(model, dtype)
    refusals.check_dtypes(model, dtypes, device, train=optimized is not None)
    isa = isa_code(config)
    on_gpu = device.type == "cuda"
    if _engines:
        gc.collect()  # An engine is a cycle with its model, and a dropped one may hold everything.
    host = host_budget(config, _held_nbytes(model, Tier.HOST))
    on_device = device_budget(config, device, _held_nbytes(model, Tier.DEVICE))
    entries = _list_entries(model, dtypes, on_device.nbytes)
    topology = _native.detect_topology()
    plan = _plan(entries, optimized, config, host, on_device, worker_count(config, topology))
    homes = Homes(plan, config, device, topology)
    if config.verbose:
        _announce(plan, config, homes, host, on_device, on_gpu)

    homes.move_in(entries, _release_engines(model))
    engine = Engine(entries, plan, Pipeline(entries, homes, device, isa))
    _engines.add(engine)
    engine.on_release += guard_parameters(engine)
    engine.on_release += bind_modules(model, device, survey.exempt_from_autocast(model))
    if on_gpu and config.gpu_memory != "auto" and on_device.total:
        torch.cuda.empty_cache()
        lift = weakref.finalize(engine, GpuCap(device, on_device.total).lift)
        lift.atexit = False
        engine.on_release.append(lift)
    return engine


def _choose_device(device: torch.device | str | None) -> torch.device:
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    refusals.check_process(chosen)
    if chosen.type == "cpu":
        return torch.device("cpu")
    return torch.device(
        "cuda", torch.cuda.current_device() if chosen.index is None else chosen.index
    )


@overload
def prepare(
    model: _Model,
    optimizer: torch.optim.Optimizer,
    config: Config | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> tuple[_Model, OffloadOptimizer]: ...


@overload
def prepare(
    model: _Model,
    optimizer: None,
    config: Config | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> tuple[_Model, None]: ...


def prepare(
    model: _Model,
    optimizer: torch.optim.Optimizer | None,
    config: Config | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> tuple[_Model, OffloadOptimizer | None]:
    """Move `model` into the engine, in place, and return it with the optimizer to use from now on.

    Args:
        model: Any module. Its buffers move to `device`; so should its inputs.
        optimizer: A `torch.optim.Adam` or `AdamW` over its parameters, or None for inference only.
        config: The budgets. By default `Config()`.
        dtype: What the parameters become. By default each keeps its own. Those of 16 bits are
            trained through an fp32 master weight, which starts at the precision they had.
        device: Where to compute. By default the current GPU, or without one the CPU.
    """
    config = _or_default(config)
    chosen = _choose_device(device)
    refusals.check_model(model, dtype)
    if optimizer is None:
        with torch.inference_mode(False):
            _start(model, None, config, dtype, chosen)
        return model, None
    refusals.check_optimizer(optimizer, model)
    optimized = {param for group in optimizer.param_groups for param in group["params"]}
    engine = _start(model, optimized, config, dtype, chosen)
    return model, OffloadOptimizer(optimizer, engine, config.initial_loss_scale)


def release(model: _Model) -> _Model:
    """Take `model` off the engine and return it, as an ordinary model on the CPU.

    Its gradients, optimizer state and the low halves of its master weights are dropped.
    """
    _release_engines(model)
    return model.cpu()
