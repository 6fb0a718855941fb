"""The calls of torch that are known to treat each row alone, and to draw no random numbers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_Test = Callable[[Sequence[Any], Mapping[str, Any]], bool]


def named(names: str) -> set[Any]:
    """As functions and as methods."""
    owners = torch, functional, Tensor
    found = (getattr(owner, name, None) for name in names.split() for owner in owners)
    return set(filter(callable, found))


def _over_last_dimension(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    given = dict(zip(("input", "dim"), args, strict=False)) | dict(kwargs)
    return len(args) <= 2 and given.get("dim") == -1 and given.get("keepdim") is True


def _has_one_matrix(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """With a vector for a bias, if any."""
    return [each.ndim for each in (*args[1:], *kwargs.values()) if each is not None] in (
        [2],
        [2, 1],
    )


_POINTWISE = named(
    "add sub mul div neg pow square sqrt rsqrt exp erf clamp tanh sigmoid relu gelu silu mish "
    "softplus float to type_as __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ "
    "__rtruediv__ __pow__ __neg__"
)
# For the others: the place of the argument that has rows, and what else must hold.
_WITH_ONE_OPERAND: dict[Any, tuple[int, _Test]] = {
    **dict.fromkeys(named("mean sum var"), (0, _over_last_dimension)),
    **dict.fromkeys(named("layer_norm rms_norm"), (0, lambda a, _: len(a) > 1 and len(a[1]) == 1)),
    functional.linear: (0, _has_one_matrix),
    **dict.fromkeys(named("matmul __matmul__"), (0, _has_one_matrix)),
    torch.addmm: (1, lambda a, _: a[0].ndim == 1),
}


def is_row_wise(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    has_rows: Callable[[object], bool],
) -> bool:
    """If the arguments with rows are cut into tiles, and the others are left as they are."""
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if kwargs.get("inplace") or kwargs.get("out") is not None:
        return False
    if function in _POINTWISE:
        shapes = {each.shape[:-1] for each in operands if has_rows(each)}
        others = (each for each in operands if not has_rows(each))
        return len(shapes) == 1 and all(each.shape[:-1] in ((), (1,)) for each in others)
    if function not in _WITH_ONE_OPERAND:
        return False
    place, holds = _WITH_ONE_OPERAND[function]
    is_alone = len(args) > place and has_rows(args[place]) and sum(map(has_rows, operands)) == 1
    return is_alone and holds(args, kwargs)


def split_index(index: Any, ndim: int) -> tuple[tuple[Any, ...], slice] | None:
    """What it takes of the rows, and of each row. None unless the result is a view with rows."""
    parts = list(index) if type(index) is tuple else [index]
    ranges = [part for part in parts if part is not ...]
    bounds = (
        bound
        for part in ranges
        for bound in ((part.start, part.stop, part.step) if type(part) is slice else (part,))
    )
    if any(part is None for part in ranges):
        return None
    if len(parts) - len(ranges) > 1 or any(type(b) not in (int, type(None)) for b in bounds):
        return None
    gap = parts.index(...) if len(parts) > len(ranges) else len(parts)
    *rows, columns = ranges[:gap] + [slice(None)] * (ndim - len(ranges)) + ranges[gap:]
    keeps_rows = len(ranges) <= ndim and type(columns) is slice and slice in map(type, rows)
    return (tuple(rows), columns) if keeps_rows else None
