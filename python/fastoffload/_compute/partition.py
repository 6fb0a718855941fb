"""Reading a model: which parameters travel together, and in which dtype each will be."""

import re
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

_STACKS = (nn.ModuleList, nn.Sequential)


def find_blocks(
    model: nn.Module, nbytes: Callable[[nn.Parameter], int], limit: int
) -> list[list[nn.Parameter]]:
    """Group the parameters by layer, splitting a layer of more than `limit` bytes.

    Only speed depends on the grouping: any weight is fetched whenever and wherever it is read.
    """
    seen: set[nn.Parameter] = set()

    def fits(params: list[nn.Parameter]) -> bool:
        return sum(map(nbytes, params)) <= limit

    def walk(module: nn.Module, whole: bool) -> Iterator[list[nn.Parameter]]:
        params = [p for p in module.parameters() if p not in seen]
        if whole and fits(params):
            seen.update(params)
            yield params
            return
        own = [p for p in module.parameters(recurse=False) if p not in seen]
        seen.update(own)
        yield from [own] if fits(own) else ([p] for p in own)
        for child in module.children():
            is_layer = isinstance(module, _STACKS) and not isinstance(child, nn.ModuleList)
            has_layers = any(isinstance(inner, _STACKS) for inner in child.modules())
            yield from walk(child, whole=is_layer or not has_layers)

    return [block for block in walk(model, whole=False) if block]


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[nn.Parameter]:
    """What transformers' models ask to keep in fp32 when the rest is `dtype`."""
    attributes = ["_keep_in_fp32_modules_strict"]
    if dtype == torch.float16:
        attributes.append("_keep_in_fp32_modules")
    kept: set[nn.Parameter] = set()
    for module in model.modules():
        # Not getattr on the module, which a wrapper such as PEFT's would pass on to its child.
        names = [
            name
            for each in attributes
            for name in vars(module).get(each) or getattr(type(module), each, None) or ()
        ]
        if names:
            pattern = re.compile(rf"(^|\.)({'|'.join(names).replace('*', '.*')})($|\.)")
            kept.update(p for name, p in module.named_parameters() if pattern.search(name))
    return kept


def cast_in_forward(model: nn.Module) -> dict[nn.Module, torch.dtype]:
    """The routers of Switch Transformers and NLLB-MoE cast their layers in every forward pass."""
    return {
        child: dtype
        for module in model.modules()
        if type(module).__name__.endswith("Router")
        and isinstance(dtype := vars(module).get("dtype"), torch.dtype)
        for child in module.children()
    }


def choose_dtypes(model: nn.Module, dtype: torch.dtype | None) -> dict[nn.Parameter, torch.dtype]:
    dtypes = {param: param.dtype for param in model.parameters()}
    if dtype is not None:
        kept = kept_in_fp32(model, dtype)
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._NormBase):  # Its buffers stay fp32.
                kept.update(module.parameters())
        for param in filter(torch.is_floating_point, dtypes):
            dtypes[param] = torch.float32 if param in kept else dtype
    for module, own in cast_in_forward(model).items():
        dtypes.update(dict.fromkeys(module.parameters(), own))
    return dtypes


def exempt_from_autocast(
    model: nn.Module, dtypes: Mapping[nn.Parameter, torch.dtype]
) -> set[nn.Parameter]:
    """The parameters that were kept in fp32 for their range."""
    narrow = set(dtypes.values()) & {torch.float16, torch.bfloat16}
    return {p for dtype in narrow for p in kept_in_fp32(model, dtype) if dtypes[p] == torch.float32}
