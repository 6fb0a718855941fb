"""Reading a model: which parameters travel together, and in which dtype each will be."""

import re
from collections.abc import Callable, Iterator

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


def _kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[nn.Parameter]:
    """What transformers' models ask to keep, and batch norms, whose buffers are fp32."""
    attributes = ["_keep_in_fp32_modules_strict"]
    if dtype == torch.float16:
        attributes.append("_keep_in_fp32_modules")
    kept: set[nn.Parameter] = set()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            kept.update(module.parameters())
        names = [name for each in attributes for name in getattr(type(module), each, None) or ()]
        names += [name for each in attributes for name in vars(module).get(each) or ()]
        if names:
            pattern = re.compile(rf"(^|\.)({'|'.join(names).replace('*', '.*')})($|\.)")
            kept.update(p for name, p in module.named_parameters() if pattern.search(name))
    return kept


def choose_dtypes(model: nn.Module, dtype: torch.dtype | None) -> dict[nn.Parameter, torch.dtype]:
    kept = _kept_in_fp32(model, dtype) if dtype else set()
    return {
        p: p.dtype
        if not dtype or not p.is_floating_point()
        else torch.float32
        if p in kept
        else dtype
        for p in model.parameters()
    }
