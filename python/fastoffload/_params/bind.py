"""Making a model's modules compute on the device, with no knowledge of its architecture."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized
from torch.utils._pytree import tree_any_only, tree_leaves, tree_map_only

from fastoffload._compute import partition, saved_tensors, scope
from fastoffload._compute.blocks import Inputs
from fastoffload._params.device_weight import DeviceWeight
from fastoffload._params.offloaded_parameter import COMPILE_REFUSAL, link_of
from fastoffload._params.parameters import Parameters
from fastoffload._system.autograd import backward_id
from fastoffload._tiles.tiling import Tiler, Tiling
from fastoffload.errors import UnsupportedError

# safetensors copies all of a shard's GPU tensors to RAM at once, and a shard is 50 GB by default.
_SHARD_SIZE = "1GB"

_Adapter = Callable[..., Any]  # Calls the module that is its first argument, with the others.


@_disable_dynamo  # The public one would import Dynamo at once.
def _refuse_compile() -> None:
    """Apart, since Dynamo takes an exception in what it traces as a cue to try the next frame."""
    raise UnsupportedError(COMPILE_REFUSAL)


class _Parameters(dict[str, Any]):
    """`module.weight` indexes this, while `parameters()` and `state_dict()` iterate over it."""

    owner: Parameters

    def __getitem__(self, name: str) -> Any:
        if is_dynamo_compiling():
            _refuse_compile()
        param, task = dict.__getitem__(self, name), backward_id()
        if task == -1 and not scope.thread.in_forward:
            return param
        blocks = self.owner.blocks
        if blocks.ready_for == (task, get_ident()) and not blocks.check_use:
            weight = blocks.ready.get(id(param))
            if weight is not None:
                return weight
        link = link_of(param)
        return link.owner.on_device(link.record) if link else param

    def __setitem__(self, name: str, value: Any) -> None:
        # torch.func.functional_call puts back what it was handed.
        is_ours = isinstance(value, DeviceWeight)
        super().__setitem__(name, value.link.record.param if is_ours else value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


class _Passes(threading.local):
    """Tells a call of the model, or of a part of it, from the calls that it makes."""

    def __init__(self, parameters: Parameters, remedy: Callable[[], str]) -> None:
        self.inside = False
        self.device = parameters.store.device
        self._blocks = parameters.blocks
        self._remedy = remedy
        narrowed = (r.dtype for r in parameters.store.records if r.user_dtype != r.dtype)
        self._narrow_dtype = next(narrowed, None)

    @contextmanager
    def outermost(self, inputs: Inputs) -> Iterator[None]:
        outer = saved_tensors.thread.offload
        try:
            self.inside = True
            self._blocks.leave()
            for observer in self._blocks.observers:
                observer.begin_pass(inputs)
            with self._autocast(inputs):
                yield
            for observer in self._blocks.observers:
                observer.end_pass()
        except torch.OutOfMemoryError as error:
            # The text stays first: auto_find_batch_size looks for it.
            error.args = (f"{error}\nfastoffload: {self._remedy()}, or use a smaller batch.",)
            raise
        finally:
            self.inside, saved_tensors.thread.offload = False, outer

    def _autocast(self, inputs: Inputs) -> AbstractContextManager[object]:
        """A model that shows fp32 weights must take fp32 inputs."""
        dtype, kind = scope.thread.autocast, self.device.type
        if torch.is_autocast_enabled(kind):
            return nullcontext()
        if not dtype and tree_any_only(Tensor, lambda t: t.dtype == torch.float32, inputs):
            dtype = self._narrow_dtype
        return torch.autocast(kind, dtype) if dtype else nullcontext()

    def on_device(self, inputs: Inputs) -> Inputs:
        """`x.to(next(model.parameters()).device)` may have left all of the inputs in RAM."""
        if self.device in (leaf.device for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)):
            return inputs
        moved: Inputs = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), inputs)
        return moved


class _Caller:
    """Module.__call__ prefers `_compiled_call_impl`, and copies and pickles leave it out. Unlike a
    pair of hooks, it also encloses the module's other hooks and survives a KeyboardInterrupt."""

    def __init__(
        self, module: nn.Module, passes: _Passes, adapt: _Adapter | None, tile: Tiler | None
    ) -> None:
        self._module = weakref.ref(module)
        self._passes = passes
        self._adapt = adapt
        self._tile = tile

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            _refuse_compile()
        module: Any = self._module()
        call = partial(self._adapt, module) if self._adapt else module._call_impl
        passes = self._passes
        if scope.thread.in_forward and (passes.inside or backward_id() != -1):
            return self._tile(call, *args, **kwargs) if self._tile else call(*args, **kwargs)
        call = partial(self._tile, call) if self._tile else call
        if backward_id() != -1:
            with scope.forward():
                return call(*args, **kwargs)
        inputs: Inputs = args, kwargs
        with nullcontext() if passes.inside else passes.outermost(inputs):
            inputs = inputs if scope.thread.in_forward else passes.on_device(inputs)
            with scope.forward():
                return call(*inputs[0], **inputs[1])


def _call_in_fp32(kind: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Autocast would cast these weights down again, and T5's output would overflow after all."""
    if not torch.is_autocast_enabled(kind):
        return module._call_impl(*args, **kwargs)
    args, kwargs = tree_map_only(
        Tensor, lambda t: t.float() if t.is_floating_point() else t, (args, kwargs)
    )
    with torch.autocast(kind, enabled=False):
        return module._call_impl(*args, **kwargs)


def _call_narrowed(dtype: torch.dtype, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """CUDA's autocast widens a norm's weights to meet an fp32 input. The CPU's lets it fail."""
    if args and torch.is_autocast_enabled("cpu"):
        args = args[0].to(dtype), *args[1:]
    return module._call_impl(*args, **kwargs)


def _adapter(
    module: nn.Module, parameters: Parameters, in_fp32: Collection[Tensor]
) -> _Adapter | None:
    kind = parameters.store.device.type
    if all(param in in_fp32 for param in module.parameters()):
        return partial(_call_in_fp32, kind)
    dtype = parameters.records[id(next(module.parameters()))].dtype
    is_norm = isinstance(module, nn.LayerNorm | nn.GroupNorm)
    narrows = is_norm and kind == "cpu" and dtype != torch.float32
    return partial(_call_narrowed, dtype) if narrows else None


def _zero_grad(self: nn.Module, set_to_none: bool = True) -> None:
    """Module.zero_grad would make a view of every gradient to see that it exists."""
    if set_to_none and isinstance(table := self._parameters, _Parameters):
        table.owner.zero_grad_of(self.parameters())
    else:
        nn.Module.zero_grad(self, set_to_none)


def _overrides(cls: Any, device: torch.device, is_cast: bool, is_root: bool) -> dict[str, object]:
    """For classes that assume that all their weights are in one place, and stay there."""

    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return cls.save_pretrained(self, *args, **{"max_shard_size": _SHARD_SIZE, **kwargs})

    def _apply(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """It was given that dtype beforehand, so the cast would only write each weight back."""
        return self if scope.computing() else cls._apply(self, *args, **kwargs)

    overrides: dict[str, object] = {"_apply": _apply} if is_cast else {}
    if is_root and cls.zero_grad is nn.Module.zero_grad:
        overrides["zero_grad"] = _zero_grad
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
def _adapted(cls: Any, device: torch.device, is_cast: bool, is_root: bool) -> type[nn.Module]:
    def __reduce_ex__(self: nn.Module, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (cls,), self.__getstate__()

    # transformers keys registries by a class's name and module, and finds its source through them.
    same = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    overrides = _overrides(cls, device, is_cast, is_root)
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
    model: nn.Module, parameters: Parameters, tiling: Tiling, remedy: Callable[[], str]
) -> Iterator[Callable[[], object]]:
    """Yields what undoes it. `remedy` says what to do when the GPU runs out of memory."""
    device, passes = parameters.store.device, _Passes(parameters, remedy)
    in_fp32 = partition.exempt_from_autocast(
        model, {r.param: r.dtype for r in parameters.store.records}
    )
    cast = partition.cast_in_forward(model)
    for module in model.modules():
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else buffer.to(device)
        if next(module.parameters(), None) is None:
            continue
        yield partial(_restore, module, type(module))
        adapter = _adapter(module, parameters, in_fp32)
        module._compiled_call_impl = _Caller(module, passes, adapter, tiling.tiler_for(module))
        module._parameters = table = _Parameters(module._parameters)
        table.owner = parameters
        # A parametrized module has a class of its own, through which a cache would keep it alive.
        adapt = _adapted.__wrapped__ if is_parametrized(module) else _adapted
        module.__class__ = adapt(module.__class__, device, module in cast, module is model)  # type: ignore[arg-type]
