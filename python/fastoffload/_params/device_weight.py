"""What a module hands out for a parameter during forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastoffload._compute import scope
from fastoffload._params.offloaded_parameter import LINK, Link


class DeviceWeight(Tensor):
    """The weight on the device. Operations on it cost nothing extra and give plain tensors.

    It shares the parameter's `__dict__`, and so its link and whatever attributes a user sets.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def link(self) -> Link:
        link: Link = vars(self)[LINK]
        return link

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
        owner, record = self.link
        record.param.requires_grad_(requires_grad)
        if requires_grad != self.requires_grad and scope.computing():
            torch._C._swap_tensor_impl(self, owner.on_device(record))
            owner.set_requires_grad(record, requires_grad)  # So that the other is not handed out.
        return self

    requires_grad = property(Tensor.requires_grad.__get__, requires_grad_)  # type: ignore[arg-type,attr-defined]

    def retain_grad(self) -> None:
        """As for any parameter, this does nothing."""

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        """On the parameter, which outlasts this."""
        return self.link.record.param.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        return self.link.record.param.register_post_accumulate_grad_hook(hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.link.record.param.__reduce_ex__(protocol)
