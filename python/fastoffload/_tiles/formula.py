"""A computation in which each row of the result depends only on the same row of its inputs.

It runs a tile of rows at a time, in forward and again in backward, so no value between its inputs
and its result is ever whole. A row is the last dimension, and all the others count rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastoffload._dtypes import PLAIN_SUM_LIMITS


@dataclass(frozen=True, eq=False, slots=True)
class Input:
    has_rows: bool  # Otherwise every tile reads all of it, as it does a weight.


@dataclass(eq=False, slots=True)
class Call:
    """It holds no tensor, so that autograd can keep it without keeping a weight on the GPU."""

    function: Callable[..., Tensor]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    autocast: torch.dtype | None
    is_consumed: bool = field(default=False, init=False)  # It is a part of another.


Formula = Input | Call


def evaluate(formula: Any, known: dict[Formula, Tensor]) -> Any:
    """`known` has the inputs, and gains each value that is computed."""
    if not isinstance(formula, Formula):
        return formula
    if formula not in known:
        assert isinstance(formula, Call)
        args = [evaluate(each, known) for each in formula.args]
        kwargs = {key: evaluate(each, known) for key, each in formula.kwargs.items()}
        kind, dtype = next(iter(known.values())).device.type, formula.autocast
        if kind == "meta":
            known[formula] = formula.function(*args, **kwargs)
        else:
            with torch.autocast(kind, dtype, enabled=bool(dtype), cache_enabled=False):
                known[formula] = formula.function(*args, **kwargs)
    return known[formula]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def tiles(
    inputs: Mapping[Input, Tensor], tile_rows: int
) -> Iterator[tuple[slice, dict[Formula, Tensor]]]:
    by_row = {key: _rows(tensor) for key, tensor in inputs.items() if key.has_rows}
    for start in range(0, len(next(iter(by_row.values()))), tile_rows):
        span = slice(start, start + tile_rows)
        yield span, {key: by_row[key][span] if key in by_row else t for key, t in inputs.items()}


def fill(result: Tensor, formula: Formula, inputs: Mapping[Input, Tensor], tile_rows: int) -> None:
    for span, known in tiles(inputs, tile_rows):
        _rows(result)[span] = evaluate(formula, known)
        known.clear()


def gradients(
    formula: Formula,
    inputs: Mapping[Input, Tensor],
    wanted: Sequence[Input],
    result_grad: Tensor,
    tile_rows: int,
) -> dict[Input, Tensor]:
    """A weight's gradient is summed as over micro-batches: in fp32, unless the tiles are few."""
    keeps_graph, result_grad = torch.is_grad_enabled(), _rows(result_grad)
    count = -(-len(result_grad) // tile_rows)
    sums: dict[Input, Tensor] = {}

    def add(span: slice, known: dict[Formula, Tensor]) -> None:
        with torch.enable_grad():
            for key in wanted:
                tile = known[key]
                known[key] = tile.view_as(tile) if keeps_graph else tile.detach().requires_grad_()
            sources, result = [known[key] for key in wanted], evaluate(formula, known)
        known.clear()
        grads = torch.autograd.grad(
            result, sources, result_grad[span], create_graph=keeps_graph, allow_unused=True
        )
        for key, grad in zip(wanted, grads, strict=True):
            if grad is None:
                continue
            if key.has_rows:
                if key not in sums:
                    sums[key] = grad.new_empty(inputs[key].shape)
                _rows(sums[key])[span] = grad
            elif key in sums:
                sums[key].add_(grad)
            else:
                is_long = count > PLAIN_SUM_LIMITS.get(grad.dtype, count)
                sums[key] = grad.to(torch.float32 if is_long else grad.dtype, copy=True)

    tracked = inputs if keeps_graph else {key: tensor.detach() for key, tensor in inputs.items()}
    for tile in tiles(tracked, tile_rows):
        add(*tile)
    return {key: sums.pop(key).to(inputs[key].dtype) for key in list(sums)}
