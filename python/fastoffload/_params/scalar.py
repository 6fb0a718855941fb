"""A number made from an array in RAM, such as a gradient's norm. It goes with either device."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_any_only, tree_map_only

# These treat a subclass differently.
_REVEALING = (Tensor.__format__, Tensor.__repr__, Tensor.__reduce_ex__, Tensor.__deepcopy__)


def as_scalar(value: Any) -> Any:
    is_number = type(value) is Tensor and value.ndim == 0 and not value.requires_grad
    return value.as_subclass(_Scalar) if is_number else value


class _Scalar(Tensor):
    """It is on the GPU, so that norms can be stacked. torch would then refuse `2 * grad / norm`."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        both = args, kwargs or {}
        with DisableTorchFunctionSubclass():
            meets_ram = tree_any_only(Tensor, lambda t: t.is_cpu and t.ndim > 0, both)
            if not meets_ram and set(types) == {cls} and func not in _REVEALING:
                return as_scalar(func(*args, **both[1]))
            args, kwargs = tree_map_only(
                _Scalar, lambda t: (t.cpu() if meets_ram else t).as_subclass(Tensor), both
            )
        return as_scalar(func(*args, **kwargs))
