"""The memory and the work of a training pass, from running it on the meta device.

Meta tensors have shapes and no values, so a pass of any size takes a moment. Where a GPU would run
other kernels than the meta device does, and so keep other tensors, the GPU's are imitated.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from fastoffload._compute.activations import movable_nbytes
from fastoffload._planning.layout import BUFFER_ALIGNMENT, round_up
from fastoffload._planning.scenario import Work, Workload
from fastoffload._tiles import formula
from fastoffload._tiles.deferred import Deferred
from fastoffload._tiles.formula import Input, tiles
from fastoffload._tiles.tiling import Tiling

_KEPT_ON_GPU = 3
_ATTENTION = "scaled_dot_product_attention"
# The operations of CUDA's autocast lists that models spend their memory in.
_IN_FP32 = {"layer_norm", "group_norm", "softmax", "log_softmax", "cross_entropy", "pow"}
_IN_16_BITS = {"linear", "addmm", "matmul", "bmm", "baddbmm", "conv1d", "conv2d", _ATTENTION}


class _Meter(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = self.operations = self.nbytes = self.waiting = 0
        self.profile = [(0, 0)]
        self.movable: list[int] = []
        self.least = 0  # The peak without any of those.
        self._away = 0
        self._saved: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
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

    def note_saved(self, tensor: Tensor) -> Tensor:
        is_plain = type(tensor) is Tensor and not tensor.is_leaf
        if is_plain and (nbytes := movable_nbytes(tensor)):
            storage = tensor.untyped_storage()
            if storage not in self._saved and not isinstance(tensor._base, nn.Parameter):
                self._saved.add(storage)
                self.movable.append(nbytes)
                self._note_away(nbytes)
                weakref.finalize(storage, self._note_away, -nbytes)
        return tensor if isinstance(tensor, Deferred) else tensor.detach()

    def first_tiles(self, inputs: Mapping[Input, Tensor], tile_rows: int) -> Iterator[Any]:
        """The second has all the memory of any later one, and stands for their work too."""
        rows = next(tensor.shape[:-1].numel() for key, tensor in inputs.items() if key.has_rows)
        flops, operations = self.flops, self.operations
        yield from islice(tiles(inputs, tile_rows), 2)
        more = max(rows / (2 * tile_rows) - 1, 0)
        self.flops += int((self.flops - flops) * more)
        self.operations += int((self.operations - operations) * more)

    def _note_away(self, nbytes: int) -> None:
        self._away += nbytes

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
        if count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, **(kwargs or {}), out_val=result)
        elif func.overloadpacket.__name__ == "_grouped_mm":  # Each row meets one expert.
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and (storage := leaf.untyped_storage()) not in self._known:
                self._known.add(storage)
                nbytes = round_up(storage.nbytes(), BUFFER_ALIGNMENT)
                weakref.finalize(storage, self._free, nbytes)
                self.nbytes += nbytes
        self.least = max(self.least, self.nbytes - self._away)
        made, held = self.profile[-1]
        self.profile[-1] = made, max(held, self.nbytes)
        return result


class _FusedAttention(torch.autograd.Function):
    """It keeps its inputs and its output, and never a matrix of scores."""

    @staticmethod
    def forward(
        ctx: Any, meter: _Meter, is_causal: bool, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        *outer, heads, length, _ = query.shape
        out = query.new_empty(*outer, length, heads, value.shape[-1]).transpose(-2, -3)
        ctx.save_for_backward(query, key, value, out)
        ctx.meter = meter
        ctx.flops = (2 - is_causal) * (query.numel() + out.numel()) * key.shape[-2]
        meter.flops += ctx.flops
        return out

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        ctx.meter.flops += ctx.flops * 5 // 2
        query, key, value = ctx.saved_tensors[:3]
        grads = [torch.empty_like(each) for each in (query, key, value)]
        # The kernels sum the query's in fp32, and make the others for every head of a group.
        is_grouped = key.shape[:-2] != query.shape[:-2]
        query.new_empty(query.numel() * (4 + 2 * query.itemsize * is_grouped), dtype=torch.uint8)
        return None, None, *grads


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
            is_causal = bool(kwargs.get("is_causal"))
            return _FusedAttention.apply(self._meter, is_causal, *args[:3])  # type: ignore[no-untyped-call]
        if func is nn.functional.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # Its mask is of bytes.
        return func(*args, **kwargs)


def trace(
    model: nn.Module,
    inputs: Mapping[str, Tensor],
    autocast: torch.dtype | None,
    tiling: Tiling,
    recompute_under: Callable[[TorchFunctionMode], None],
) -> Workload:
    """`recompute_under` is given the mode that checkpointed layers must enter in backward."""
    meter = _Meter(model)
    recompute_under(_AsOnGpu(meter, autocast))
    trained = [param for param in model.parameters() if param.requires_grad]
    hooks = [param.register_post_accumulate_grad_hook(meter.take_gradient) for param in trained]
    tilers = {module: tiler for module in model.modules() if (tiler := tiling.tiler_for(module))}
    try:
        for module, tiler in tilers.items():
            module._compiled_call_impl = partial(tiler, module._call_impl)
        with (
            torch.random.fork_rng(devices=[]),
            torch.enable_grad(),
            mock.patch.object(formula, "tiles", meter.first_tiles),
            meter,
        ):
            torch.default_generator.manual_seed(0)  # Some models drop layers at random.
            with _AsOnGpu(meter, autocast), saved_tensors_hooks(meter.note_saved, lambda t: t):
                output = model(**inputs)
            meter.may_give_way()
            loss = output.loss
            del output
            forward = meter.take_work()
            loss.backward()
    finally:
        for hook in hooks:
            hook.remove()
        for module in tilers:
            module._compiled_call_impl = None
    # The first has been saved before the need is known, and two are back at any time.
    least = meter.least + sum(sorted(meter.movable)[-_KEPT_ON_GPU:])
    workload = Workload(meter.profile, meter.waiting, forward, meter.take_work())
    movable = max(workload.activation_nbytes - least, 0)
    return replace(workload, movable=movable, recounted=max(sum(meter.movable[1:]) - movable, 0))
