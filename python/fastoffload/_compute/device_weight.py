"""What a module hands out for a parameter during forward and backward."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn


class DeviceWeight(Tensor):
    """The weight on the device. Operations on it cost nothing extra and give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    param: nn.Parameter
    on_escape: Callable[[], None]
    may_change_in_backward = False  # Autograd must then notice that through `.data` too.

    @property
    def data(self) -> Tensor:
        self.on_escape()  # An edit through `.data` bumps no version counter, so assume one.
        return self.detach() if self.may_change_in_backward else super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.data.copy_(value.detach())

    @property
    def grad(self) -> Tensor | None:
        return self.param.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.param.grad = value

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        """On the parameter, since each read of it makes another of these."""
        return self.param.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        return self.param.register_post_accumulate_grad_hook(hook)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.param.__reduce_ex__(protocol)


def stand_in(param: nn.Parameter, weight: Tensor, on_escape: Callable[[], None]) -> DeviceWeight:
    """Takes over `weight`, a tensor of its own."""
    weight.__class__ = DeviceWeight
    vars(weight).update(param=param, on_escape=on_escape)
    return cast("DeviceWeight", weight)
