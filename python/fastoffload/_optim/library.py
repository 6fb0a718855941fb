"""Updates that need a whole tensor at once, computed by the optimizer's own `step`.

Each runs on fp32 copies on the device that computes, wherever the arrays are stored, so placement
changes no bit. The plan keeps room there for the largest.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastoffload._grads.gradients import Gradients
from fastoffload._planning.arrays import state_arrays
from fastoffload._store import masters
from fastoffload._store.record import Record
from fastoffload._store.store import Store
from fastoffload._system import limits
from fastoffload.errors import ConfigError


class LibraryStep(NamedTuple):
    optimizer: Optimizer
    group: Mapping[str, Any]
    taken: int | Tensor  # The steps so far, as that optimizer counts them.


def _run(
    optimizer: Optimizer, group: Mapping[str, Any], param: Tensor, state: dict[str, Any]
) -> None:
    """On a twin that has this one parameter. Hooks belong to the step that the user called."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    twin.param_groups = [{**group, "params": [param]}]
    twin.state = defaultdict(dict, {param: state})
    with torch.no_grad():
        inspect.unwrap(type(optimizer).step)(twin)


def rehearse(optimizer: Optimizer, group: Mapping[str, Any], dimensions: int) -> None:
    """What the library refuses in the middle of an update would end the run."""
    param = torch.ones((1,) * dimensions, dtype=torch.float32, device="cpu")
    param.grad = torch.ones_like(param)
    on_cpu = {key: v.cpu() if isinstance(v, Tensor) else v for key, v in group.items()}
    try:
        _run(optimizer, on_cpu, param, {})
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"A parameter group cannot be used: {type(optimizer).__name__} raises {error!r}."
        ) from None


def update(store: Store, gradients: Gradients, steps: Mapping[Record, LibraryStep]) -> None:
    """On their owner, while the store is `changing`."""
    gauge = limits.gauge_for(store.device) if steps else None
    peak = gauge.peak() if gauge else 0
    for record, step in steps.items():
        _update(store, gradients, record, step)
    if gauge and gauge.peak() > peak:
        gauge.reset_peak()  # Or the next pass would take it for that of its activations.


def _update(store: Store, gradients: Gradients, record: Record, step: LibraryStep) -> None:
    def gather(read: Callable[[slice], Tensor], shape: torch.Size) -> Tensor:
        whole = torch.empty(shape, dtype=torch.float32, device=store.device)
        for span in masters.spans(whole.numel()):
            whole.view(-1)[span] = read(span)
            store.trim()
        return whole

    def scatter(write: Callable[[slice, Tensor], None], whole: Tensor) -> None:
        for span in masters.spans(whole.numel()):
            write(span, whole.view(-1)[span])
            store.trim()

    arrays, device = state_arrays(record.spec.rule), store.device
    param = gather(partial(store.read_master, record, device=device), record.shape)
    param.grad = gather(partial(gradients.read, record, device=device), record.shape)
    state: dict[str, Any] = {"step": step.taken}
    for array, spec in arrays.items():
        state[spec.name] = gather(partial(store.read, record, array), record.form(spec)[1])
    _run(step.optimizer, step.group, param, state)
    scatter(partial(store.write_weight, record), param)
    for array, spec in arrays.items():
        scatter(partial(store.write, record, array), state[spec.name])
