"""Making a model's modules compute on the device, with no knowledge of its architecture."""

import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from fastoffload._engine import scope
from fastoffload._engine.guard import link_of


class _Parameters(dict[str, Any]):
    """`module.weight` indexes this, while `parameters()` and `state_dict()` iterate over it."""

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        if scope.computing() and (link := link_of(param)):
            return link.engine.for_compute(link.entry)
        return param

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


def _call(reference: weakref.ref[nn.Module], *args: Any, **kwargs: Any) -> Any:
    module = reference()
    assert module is not None
    if scope.thread.in_forward:
        return module._call_impl(*args, **kwargs)
    try:
        with scope.forward():
            return module._call_impl(*args, **kwargs)
    except torch.OutOfMemoryError as error:
        # The text stays first: auto_find_batch_size looks for it.
        error.args = (f"{error}\nfastoffload: raise activation_memory, or use a smaller batch.",)
        raise


@cache
def _with_device(cls: type[nn.Module], device: torch.device) -> type[nn.Module]:
    """transformers answers `model.device` with its first parameter's, and sends inputs there."""

    def __reduce_ex__(self: nn.Module, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (cls,), self.__getstate__()

    # It also keys registries by a class's name and module, and finds its source through them.
    namespace = {
        "device": property(lambda _: device),
        "__reduce_ex__": __reduce_ex__,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
    }
    return type(cls.__name__, (cls,), namespace)


def _restore(module: nn.Module, cls: type[nn.Module]) -> None:
    module.__class__ = cls
    module._parameters = dict(module._parameters.items())
    vars(module).pop("_compiled_call_impl", None)


def is_compiled(module: nn.Module) -> bool:
    call = module._compiled_call_impl
    return hasattr(module, "_orig_mod") or not (
        call is None or getattr(call, "func", None) is _call
    )


def bind_modules(model: nn.Module, device: torch.device) -> Iterator[Callable[[], object]]:
    """Yields what undoes it."""
    for module in model.modules():
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else buffer.to(device)
        if next(module.parameters(), None) is None:
            continue
        yield partial(_restore, module, type(module))
        module._parameters = _Parameters(module._parameters)
        # Module.__call__ prefers this, and copies and pickles leave it out. Unlike a pair of hooks,
        # it also encloses the module's other hooks and survives a KeyboardInterrupt.
        module._compiled_call_impl = partial(_call, weakref.ref(module))
        if isinstance(getattr(type(module), "device", None), property):
            module.__class__ = _with_device(type(module), device)  # type: ignore[arg-type]
