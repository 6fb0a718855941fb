"""Which modules of a model compute in tiles, and from what size on.

This only chooses where to try. Whether a call may be cut into tiles is decided call by call.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastoffload._sizes import resolve_size
from fastoffload._tiles.deferred import Deferred, made_whole

# No budget changes these, so none changes the order of a sum.
LOSS_TILE_ROWS = 1024
MODULE_TILE_ROWS = 4096

_SHARE = 16  # Of the GPU. A loss peaks at 3.5 times its logits, and a layer at 10 times its MLP's.
_LOGIT_ITEMSIZE = 4

Tiler = Callable[..., Any]  # Calls its first argument, a module's own call, with the others.


def _threshold(setting: int | str, gpu_nbytes: int | None) -> int | None:
    """The bytes of a tensor above which tiles begin. A power of two, if it is not given, so that it
    does not follow the GPU's free memory."""
    if isinstance(setting, int):
        return setting
    if setting == "never" or not gpu_nbytes:
        return None
    return (
        resolve_size("tile_above", setting, gpu_nbytes)
        or (1 << gpu_nbytes.bit_length()) // 2 // _SHARE
    )


def _outside_layers(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in () if isinstance(module, nn.ModuleList) else module.children():
        yield from _outside_layers(child)


def _may_be_position_wise(module: nn.Module) -> bool:
    """Experts and convolutions are not. One matrix alone has nothing to save."""
    return (
        not isinstance(module, nn.Linear | nn.Embedding)
        and not any(isinstance(inner, nn.ModuleList) for inner in module.modules())
        and max((param.ndim for param in module.parameters()), default=3) <= 2
        and (any(module.children()) or all(param.ndim == 1 for param in module.parameters()))
    )


class Tiling:
    def __init__(
        self, model: nn.Module, setting: int | str, gpu_nbytes: int | None, itemsize: int
    ) -> None:
        self.above = _threshold(setting, gpu_nbytes)
        self.is_verbose = False
        self._is_given = setting != "auto"
        self.before_whole: Callable[[int], None] | None = None  # Logits of that size are wanted.
        outside = set(_outside_layers(model))
        wide = [m for m in outside if isinstance(m, nn.Linear) and m.out_features > m.in_features]
        sizes = {each.out_features for each in wide}
        embedded = {each.num_embeddings for each in outside if isinstance(each, nn.Embedding)}
        self.vocabulary = max(sizes & embedded or sizes, default=0)
        self._heads = {id(each) for each in wide if each.out_features == self.vocabulary}
        # The sum of the head's gradient takes up to as much as the loss of that many tokens.
        self._sum_rows = max((m.in_features // 3 for m in wide if id(m) in self._heads), default=0)
        widths = [
            max(param.shape)
            for module in model.modules()
            if module not in outside and not isinstance(module, nn.Embedding)
            for param in module.parameters(recurse=False)
            if param.ndim == 2
        ]
        self._layer_row_nbytes = max(widths, default=0) * itemsize

    @property
    def setting(self) -> int | str:
        """The `tile_above` that gives these tiles under any budget."""
        return "never" if self.above is None else self.above

    def resume(self, saved: int | str | None) -> None:
        """Tiles change rounding, so a run keeps the size that it began with unless given one."""
        if saved is None or self._is_given:
            return
        planned, self.above = self.describe(), _threshold(saved, None)
        if self.is_verbose and self.describe() != planned:
            print(
                f"fastoffload: keeping the checkpoint's tile_above={saved!r}, unless you give "
                f"another.\n  {self.describe() or 'Nothing is tiled.'}",
                file=sys.stderr,
            )

    def _most_whole(self, row_nbytes: int, least: int) -> int | None:
        if self.above is None or not row_nbytes:
            return None
        return max(self.above // row_nbytes, least)

    @property
    def most_whole_logits(self) -> int | None:
        """In tokens of a micro-batch. None: any number."""
        return self._most_whole(self.vocabulary * _LOGIT_ITEMSIZE, LOSS_TILE_ROWS + self._sum_rows)

    @property
    def most_whole_layers(self) -> int | None:
        return self._most_whole(self._layer_row_nbytes, MODULE_TILE_ROWS)

    def limits(self) -> dict[str, int]:
        """What may be tiled, and above how many tokens."""
        limits = {"the loss": self.most_whole_logits, "MLPs and norms": self.most_whole_layers}
        return {what: rows for what, rows in limits.items() if rows}

    def describe(self) -> str:
        parts = [f"{what} above {rows:,}" for what, rows in self.limits().items()]
        return f"Tiles, by a micro-batch's tokens: {', and '.join(parts)}." if parts else ""

    def tiler_for(self, module: nn.Module) -> Tiler | None:
        if id(module) in self._heads:
            return self._call_head
        if not _may_be_position_wise(module) or self._heads & set(map(id, module.modules())):
            return None
        widths = {size for param in module.parameters() for size in param.shape}

        def call_position_wise(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if len(args) != 1 or kwargs or type(hidden := args[0]) not in (Tensor, Deferred):
                return call(*args, **kwargs)
            if type(hidden) is Deferred:
                if hidden.is_pending():  # It is a part of a module that is in tiles.
                    return call(hidden)
                hidden = hidden.whole()
            has_rows = not hidden.is_nested and 2 <= hidden.ndim <= 3 and hidden.shape[-1] in widths
            is_large = has_rows and hidden.shape[:-1].numel() > MODULE_TILE_ROWS  # Most are not.
            if not (is_large and _exceeds(hidden, self.most_whole_layers)):
                return call(hidden)
            return made_whole(call(Deferred.of(hidden, MODULE_TILE_ROWS)))

        return call_position_wise

    def _tell(self, nbytes: int) -> None:
        if self.before_whole:
            self.before_whole(nbytes)

    def _call_head(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Its result stays deferred, for the loss."""
        if len(args) == 1 and type(args[0]) is Tensor and _exceeds(args[0], self.most_whole_logits):
            return call(Deferred.of(args[0], LOSS_TILE_ROWS, self._tell), **kwargs)
        return call(*args, **kwargs)


def _exceeds(hidden: Tensor, most_rows: int | None) -> bool:
    is_plain = hidden.layout is torch.strided and not hidden.is_nested
    is_large = is_plain and most_rows is not None and hidden.shape[:-1].numel() > most_rows
    return is_large and hidden.is_floating_point()
