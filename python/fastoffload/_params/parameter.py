"""Real parameters: the storage of each is its home, so it has its true shape, dtype and values."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass

from fastoffload._compute import scope
from fastoffload._engine.engine import Engine
from fastoffload._params.guard import LINK, Guarded, Link, link_of, orphan_aliases, wrap
from fastoffload._params.sharded_gradient import ShardedGradient
from fastoffload._planning.layout import Array
from fastoffload._store import masters
from fastoffload._store.record import Record
from fastoffload.errors import UnsupportedError


def alias(engine: Engine, record: Record, array: Array) -> Tensor:
    """A guarded view of a whole array."""
    return wrap(record.places[array].tensor.data, Link(engine, record, array))


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _same_bits(place: Tensor, value: Tensor) -> bool:
    pieces = masters.pieces(place, value.detach())
    return all(a.view(torch.uint8).equal(b.cpu().contiguous().view(torch.uint8)) for a, b in pieces)


class OffloadedParameter(Guarded, nn.Parameter):
    """A parameter keeps its identity and changes its class, so ties and optimizers stay valid."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]  # For type(p)(...).

    def _unguarded(self) -> Tensor:
        plain = nn.Parameter(super()._unguarded(), self.requires_grad)
        vars(plain).update(item for item in vars(self).items() if item[0] != LINK)
        return plain

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """torch does not dispatch this one by itself."""
        return self.__torch_function__(Tensor.set_, (), (self, *args), kwargs)

    @property
    def data(self) -> Tensor:
        return alias(*vars(self)[LINK])

    @data.setter
    def data(self, value: Tensor) -> None:
        engine, record, _ = link = vars(self)[LINK]
        if _describe(value) != _describe(self):
            if engine.is_training:
                raise UnsupportedError(
                    f"{record.name} is being trained as {_describe(self)} and cannot become "
                    f"{_describe(value)}. Make the change before training, or after it call "
                    "fastoffload.release(model) first."
                )
            engine.release()
            self.data = value
            return
        with DisableTorchFunctionSubclass():
            if (value.data_ptr(), value.stride()) == (self.data_ptr(), self.stride()):
                return  # The last part of `p.data += x`.
        orphan_aliases(link)
        # `model.cpu()` comes here with the same values, and one rank may call it alone.
        if engine.ranks.size == 1 or not _same_bits(engine.read(record, Array.WEIGHT), value):
            self.data.copy_(value.detach())

    @property
    def grad(self) -> Tensor | None:
        engine, record, _ = vars(self)[LINK]
        if engine.early:
            engine.early.check_gradient_unapplied(record)
        if not engine.gradients.exists(record):
            if not scope.in_backward():  # Module.zero_grad() will not come to the setter.
                engine.sinks.drop_stray(record)
            return None
        sharded = engine.ranks.size > 1
        return ShardedGradient.of(engine, record) if sharded else alias(engine, record, Array.GRAD)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        engine, record, _ = vars(self)[LINK]
        if engine.early:
            engine.early.check_gradient_unapplied(record)
        link = Link(engine, record, Array.GRAD)
        if value is not None:
            if _describe(value) != _describe(self):
                raise RuntimeError(
                    f"{record.name} is {_describe(self)}; its grad cannot be {_describe(value)}."
                )
            is_own = isinstance(value, ShardedGradient) and value.record is record
            if is_own or (link_of(value) == link and value.is_contiguous()):
                return  # The last part of `p.grad *= x`.
            value = value.clone()
        orphan_aliases(link)
        engine.gradients.clear(record)
        engine.sinks.drop_stray(record)
        if value is not None:
            engine.take_gradient(record, value, assigned=True)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None


def _unguard(param: nn.Parameter) -> None:
    del vars(param)[LINK]
    param.__class__ = nn.Parameter


def guard_parameters(engine: Engine) -> Iterator[Callable[[], object]]:
    """Yields what undoes it."""
    for record in engine.records:
        param = record.param
        param.grad = None
        if param.requires_grad:
            yield engine.sinks.catch_bypass(record)
        vars(param)[LINK] = Link(engine, record, Array.WEIGHT)
        param.__class__ = OffloadedParameter
        yield partial(_unguard, param)
