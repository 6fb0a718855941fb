"""What a module hands out for a parameter during forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastoffload._params.offloaded_parameter import Link


class DeviceWeight(Tensor):
    """The weight on the device. Operations on it cost nothing extra and give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    link: Link

    @property
    def data(self) -> Tensor:
        """An edit through this is computed on the master weight, and this tensor follows it."""
        return self.link.owner.view(self.link.record, in_pass=True)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.data.copy_(value.detach())

    @property
    def grad(self) -> Tensor | None:
        return self.link.record.param.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.link.record.param.grad = value

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        return self.link.record.param.requires_grad_(requires_grad)

    requires_grad = property(Tensor.requires_grad.__get__, requires_grad_)  # type: ignore[arg-type,attr-defined]

    def retain_grad(self) -> None:
        """As for any parameter, this does nothing."""

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        """On the parameter, which outlasts this."""
        return self.link.record.param.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        return self.link.record.param.register_post_accumulate_grad_hook(hook)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.link.record.param.__reduce_ex__(protocol)
