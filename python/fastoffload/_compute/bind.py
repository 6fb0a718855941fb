"""Making a model's modules compute on the device, with no knowledge of its architecture."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized
from torch.utils._pytree import tree_leaves, tree_map_only

from fastoffload._budget.activation_budget import ActivationBudget
from fastoffload._compute import partition, scope
from fastoffload._compute.device_weight import DeviceWeight
from fastoffload._params.guard import COMPILE_REFUSAL, link_of
from fastoffload.errors import UnsupportedError

# safetensors copies all of a shard's GPU tensors to RAM at once, and a shard is 50 GB by default.
_SHARD_SIZE = "1GB"


@_disable_dynamo  # The public one would import Dynamo at once.
def _refuse_compile() -> None:
    """Apart, since Dynamo takes an exception in what it traces as a cue to try the next frame."""
    raise UnsupportedError(COMPILE_REFUSAL)


class _Parameters(dict[str, Any]):
    """`module.weight` indexes this, while `parameters()` and `state_dict()` iterate over it."""

    def __getitem__(self, name: str) -> Any:
        if is_dynamo_compiling():
            _refuse_compile()
        param = super().__getitem__(name)
        if scope.computing() and (link := link_of(param)):
            return link.engine.for_compute(link.record)
        return param

    def __setitem__(self, name: str, value: Any) -> None:
        # torch.func.functional_call puts back what it was handed.
        super().__setitem__(name, value.param if isinstance(value, DeviceWeight) else value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


class _Passes(threading.local):
    """Tells a call of the model, or of a part of it, from the calls that it makes."""

    def __init__(self, activation_budget: ActivationBudget | None) -> None:
        self.activation_budget = activation_budget
        self.inside = False

    @contextmanager
    def outermost(self, inputs: Any) -> Iterator[None]:
        outer = scope.thread.spill
        activation_budget = None if scope.in_backward() else self.activation_budget
        try:
            self.inside = True
            if activation_budget:
                activation_budget.begin_pass(inputs)
                scope.thread.spill = activation_budget.spill
            yield
            if activation_budget:
                activation_budget.end_forward()
        except torch.OutOfMemoryError as error:
            remedy = (
                self.activation_budget.remedy()
                if self.activation_budget
                else "raise activation_memory"
            )
            # The text stays first: auto_find_batch_size looks for it.
            error.args = (f"{error}\nfastoffload: {remedy}, or use a smaller batch.",)
            raise
        finally:
            self.inside, scope.thread.spill = False, outer


class _Caller:
    """Module.__call__ prefers `_compiled_call_impl`, and copies and pickles leave it out. Unlike a
    pair of hooks, it also encloses the module's other hooks and survives a KeyboardInterrupt."""

    def __init__(
        self, module: nn.Module, device: torch.device, in_fp32: bool, passes: _Passes
    ) -> None:
        self._passes = passes
        self._module = weakref.ref(module)
        self._device = device
        self._in_fp32 = in_fp32
        # CUDA's autocast widens a norm's weights to meet an fp32 input. The CPU's lets it fail.
        self._narrows = device.type == "cpu" and isinstance(module, nn.LayerNorm | nn.GroupNorm)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            _refuse_compile()
        if self._passes.inside:
            return self._in_scope(args, kwargs)
        with self._passes.outermost((args, kwargs)), self._autocast():
            return self._in_scope(args, kwargs)

    def _autocast(self) -> AbstractContextManager[object]:
        dtype, kind = scope.thread.autocast, self._device.type
        wanted = dtype and not torch.is_autocast_enabled(kind) and not scope.in_backward()
        return torch.autocast(kind, dtype) if wanted else nullcontext()

    def _in_scope(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if scope.thread.in_forward:
            return self._call(args, kwargs)
        with scope.forward():
            return self._call(*self._on_device((args, kwargs)))

    def _on_device(self, inputs: Any) -> Any:
        """`x.to(next(model.parameters()).device)` may have left all of the inputs in RAM."""
        if scope.in_backward() or self._device in (
            leaf.device for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)
        ):
            return inputs
        return tree_map_only(Tensor, lambda tensor: tensor.to(self._device), inputs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self._module()
        assert module is not None
        if self._narrows and args and torch.is_autocast_enabled("cpu"):
            dtype = next(module.parameters()).dtype
            args = args if dtype == torch.float32 else (args[0].to(dtype), *args[1:])
        if not (self._in_fp32 and torch.is_autocast_enabled(self._device.type)):
            return module._call_impl(*args, **kwargs)
        # Autocast would cast these weights down again, and T5's output would overflow after all.
        args, kwargs = tree_map_only(
            Tensor, lambda t: t.float() if t.is_floating_point() else t, (args, kwargs)
        )
        with torch.autocast(self._device.type, enabled=False):
            return module._call_impl(*args, **kwargs)


def _overrides(cls: Any, device: torch.device, is_cast: bool) -> dict[str, object]:
    """For classes that assume that all their weights are in one place, and stay there."""

    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return cls.save_pretrained(self, *args, **{"max_shard_size": _SHARD_SIZE, **kwargs})

    def _apply(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """It was given that dtype beforehand, so the cast would only write each weight back."""
        return self if scope.computing() else cls._apply(self, *args, **kwargs)

    overrides: dict[str, object] = {"_apply": _apply} if is_cast else {}
    if isinstance(getattr(cls, "device", None), property):
        overrides["device"] = property(lambda _: device)
        if device.type == "cuda" and hasattr(cls, "save_pretrained"):
            overrides["save_pretrained"] = save_pretrained
    if hasattr(cls, "_valid_auto_compile_criteria"):  # generate() would compile for a static cache.
        overrides["_valid_auto_compile_criteria"] = lambda *_, **__: False
    if issubclass(cls, nn.RNNBase):  # It would move the weights into a buffer of cuDNN's.
        overrides["flatten_parameters"] = lambda _: None
    return overrides


@cache
def _adapted(cls: Any, device: torch.device, is_cast: bool) -> type[nn.Module]:
    def __reduce_ex__(self: nn.Module, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (cls,), self.__getstate__()

    # transformers keys registries by a class's name and module, and finds its source through them.
    same = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    overrides = _overrides(cls, device, is_cast)
    namespace = {**overrides, **same, "__reduce_ex__": __reduce_ex__}
    return type(cls.__name__, (cls,), namespace) if overrides else cls


def _restore(module: nn.Module, cls: type[nn.Module]) -> None:
    module.__class__ = cls
    module._parameters = dict(module._parameters.items())
    vars(module).pop("_compiled_call_impl", None)


def is_compiled(module: nn.Module) -> bool:
    call, forward = module._compiled_call_impl, vars(module).get("forward")
    if hasattr(forward, "get_compiler_config"):
        return True
    return hasattr(module, "_orig_mod") or not (call is None or isinstance(call, _Caller))


def bind_modules(
    model: nn.Module,
    device: torch.device,
    in_fp32: Collection[nn.Parameter],
    activation_budget: ActivationBudget | None,
) -> Iterator[Callable[[], object]]:
    """Yields what undoes it. Modules whose parameters are all `in_fp32` escape autocast."""
    passes = _Passes(activation_budget)
    cast = partition.cast_in_forward(model)
    for module in model.modules():
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else buffer.to(device)
        if next(module.parameters(), None) is None:
            continue
        yield partial(_restore, module, type(module))
        exact = all(param in in_fp32 for param in module.parameters())
        module._compiled_call_impl = _Caller(module, device, exact, passes)
        module._parameters = _Parameters(module._parameters)
        # A parametrized module has a class of its own, through which a cache would keep it alive.
        adapt = _adapted.__wrapped__ if is_parametrized(module) else _adapted
        module.__class__ = adapt(module.__class__, device, module in cast)  # type: ignore[arg-type]
