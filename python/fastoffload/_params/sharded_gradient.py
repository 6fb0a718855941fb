"""What `.grad` is on several ranks, where only a parameter's owner holds the gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves

from fastoffload._compute import scope
from fastoffload._engine.engine import Engine
from fastoffload._params.guard import METADATA, PLACE, name_of
from fastoffload._planning.layout import Array
from fastoffload._store.record import Record
from fastoffload.errors import UnsupportedError

_VIEWS = frozenset(("data", "detach", "detach_"))
# With scalar arguments these need nothing but the element itself, so the owner does them alone.
_EDITS = frozenset(
    """
    zero_ fill_ mul_ div_ neg_ clamp_ clip_ clamp_min_ clamp_max_ nan_to_num_
    __imul__ __idiv__ __itruediv__
    """.split()  # noqa: SIM905
)


class ShardedGradient(Tensor):
    """It has the gradient's shape and takes simple edits. Reading it raises."""

    engine: Engine
    record: Record

    @classmethod
    def of(cls, engine: Engine, record: Record) -> "ShardedGradient":
        element = torch.empty((), dtype=record.dtype, device=engine.device)
        gradient = element.expand(record.shape).as_subclass(cls)
        gradient.engine, gradient.record = engine, record
        return gradient

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        this = next(tensor for tensor in tensors if isinstance(tensor, cls))
        with DisableTorchFunctionSubclass():
            if name in METADATA or name in PLACE:
                return func(*args, **kwargs)
            alone = tensors[0] is this and all(tensor.ndim == 0 for tensor in tensors[1:])
        if alone and name in _VIEWS:
            return this
        # During backward the gradient may not have reached its owner yet.
        if not (alone and name in _EDITS) or scope.in_backward():
            raise UnsupportedError(
                f"{name}() does not apply to the gradient of {this.record.name}, which only rank "
                f"{this.record.owner} holds. On every rank, call optimizer.gradient(param) to read "
                "it, or optimizer.clip_grad_norm_() for the norm."
            )
        if name == "zero_":
            this.engine.gradients.drop_unreduced(this.record)
        if Array.GRAD in this.record.places:
            with this.engine.edit(this.record, Array.GRAD):
                place = this.record.places[Array.GRAD].tensor
                scalars = [a.to(place.device) if isinstance(a, Tensor) else a for a in args[1:]]
                func(place, *scalars, **kwargs)
        return this

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.record.name}, held by rank {self.record.owner}>"
