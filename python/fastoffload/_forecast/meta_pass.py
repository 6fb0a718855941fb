"""The memory and the work of a training pass, from running it on the meta device.

Meta tensors have shapes and no values, so a pass of any size takes a moment. Where a GPU would run
other kernels than the meta device does, and so keep other tensors, the GPU's are imitated.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from fastoffload._planning.layout import BUFFER_ALIGNMENT, round_up
from fastoffload._planning.scenario import Work, Workload

_ATTENTION = "scaled_dot_product_attention"
# The operations of CUDA's autocast lists that models spend their memory in.
_IN_FP32 = {"layer_norm", "group_norm", "softmax", "log_softmax", "cross_entropy", "pow"}
_IN_16_BITS = {"linear", "addmm", "matmul", "bmm", "baddbmm", "conv1d", "conv2d", _ATTENTION}


class _Meter(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = self.operations = self.nbytes = self.waiting = 0
        self.profile = [(0, 0)]
        self._known = weakref.WeakSet(param.untyped_storage() for param in model.parameters())

    def take_work(self) -> Work:
        work = Work(self.flops, self.operations)
        self.flops = self.operations = 0
        return work

    def may_give_way(self) -> None:
        self.waiting = max(self.waiting, self.nbytes)

    def take_gradient(self, param: Tensor) -> None:
        param.grad = None
        self.may_give_way()
        self.profile.append((self.profile[-1][0] + param.nbytes, 0))

    def _free(self, nbytes: int) -> None:
        self.nbytes -= nbytes

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            # Models ask whether they may take a short cut, or must raise. No is the safe answer.
            return False if args[0].dtype == torch.bool else 0
        result = func(*args, **(kwargs or {}))
        self.operations += not func.is_view
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        elif func.overloadpacket.__name__ == "_grouped_mm":  # Each row meets one expert.
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and (storage := leaf.untyped_storage()) not in self._known:
                self._known.add(storage)
                nbytes = round_up(storage.nbytes(), BUFFER_ALIGNMENT)
                weakref.finalize(storage, self._free, nbytes)
                self.nbytes += nbytes
        made, held = self.profile[-1]
        self.profile[-1] = made, max(held, self.nbytes)
        return result


class _FusedAttention(torch.autograd.Function):
    """It keeps its inputs and its output, and never a matrix of scores."""

    @staticmethod
    def forward(ctx: Any, meter: _Meter, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        *outer, heads, length, _ = query.shape
        out = query.new_empty(*outer, length, heads, value.shape[-1]).transpose(-2, -3)
        ctx.save_for_backward(query, key, value, out)
        ctx.meter, ctx.flops = meter, 2 * (query.numel() + out.numel()) * key.shape[-2]
        meter.flops += ctx.flops
        return out

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        ctx.meter.flops += ctx.flops * 5 // 2
        return None, *map(torch.empty_like, ctx.saved_tensors[:3])


class _AsOnGpu(TorchFunctionMode):
    def __init__(self, meter: _Meter, autocast: torch.dtype | None) -> None:
        super().__init__()
        self._meter = meter
        self._autocast = autocast

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._autocast and (name in _IN_FP32 or name in _IN_16_BITS):
            dtype = torch.float32 if name in _IN_FP32 else self._autocast
            args, kwargs = tree_map_only(
                Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
            )
        if name == _ATTENTION and len(args) >= 3:
            return _FusedAttention.apply(self._meter, *args[:3])  # type: ignore[no-untyped-call]
        if func is nn.functional.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # Its mask is of bytes.
        return func(*args, **kwargs)


def trace(
    model: nn.Module,
    inputs: Mapping[str, Tensor],
    autocast: torch.dtype | None,
    recompute_under: Callable[[TorchFunctionMode], None],
) -> Workload:
    """`recompute_under` is given the mode that checkpointed layers must enter in backward."""
    meter = _Meter(model)
    recompute_under(_AsOnGpu(meter, autocast))
    trained = [param for param in model.parameters() if param.requires_grad]
    hooks = [param.register_post_accumulate_grad_hook(meter.take_gradient) for param in trained]
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), meter:
            torch.default_generator.manual_seed(0)  # Some models drop layers at random.
            with _AsOnGpu(meter, autocast):
                output = model(**inputs)
            meter.may_give_way()
            loss = output.loss
            del output
            forward = meter.take_work()
            loss.backward()
    finally:
        for hook in hooks:
            hook.remove()
    return Workload(meter.profile, meter.waiting, forward, meter.take_work())
