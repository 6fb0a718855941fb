"""Noticing what one micro-batch of a group leaves on the model, where the others would meet it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch._C import DisableTorchFunctionSubclass
from torch.utils.hooks import RemovableHandle

from fastoffload import _native
from fastoffload.errors import UnsupportedError

_MISSING = object()
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

_Hooks = dict[int, Any]


def refusal(what: str, holder: str) -> UnsupportedError:
    return UnsupportedError(
        f"A training step sets {what} on {holder}, which a group of micro-batches would share. "
        "Set micro_batch_group=1."
    )


def global_hooks() -> list[_Hooks]:
    return [getattr(nn.modules.module, f"_global{kind}") for kind in _MODULE_HOOKS]


def module_hooks(module: nn.Module) -> list[_Hooks]:
    return [getattr(module, kind) for kind in _MODULE_HOOKS]


def parameter_hooks(param: nn.Parameter) -> list[_Hooks]:
    with DisableTorchFunctionSubclass():
        kinds = param._backward_hooks, param._post_accumulate_grad_hooks
    return [hooks for hooks in kinds if hooks is not None]


def _is_same(old: object, new: object) -> bool:
    return old is new or (isinstance(new, bool | int | float | str) and old == new)


class Watch:
    """It compares the model with a snapshot whenever all micro-batches have yielded.

    What the first one sets before another has begun is taken for a lazy set-up.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = {name or "the model": module for name, module in model.named_modules()}
        self._tables: list[tuple[str, dict[str, Any]]] = [
            (name, table)
            for name, module in self._modules.items()
            for table in (vars(module), module._buffers, module._modules)
        ]
        self._live = [table for _, table in self._tables]
        self._snapshot: list[dict[str, Any]] | None = None
        self._hash = 0
        self._first_hook_id = self._next_hook_id = RemovableHandle.next_id
        self._hooks: dict[int, str] = {}  # Those added since then, with what holds each.

    def _hook_tables(self) -> Iterator[tuple[str, _Hooks]]:
        yield from (("every module", hooks) for hooks in global_hooks())
        for name, module in self._modules.items():
            yield from ((name, hooks) for hooks in module_hooks(module))
        for name, param in self._model.named_parameters():
            yield from ((name, hooks) for hooks in parameter_hooks(param))

    def _added_hooks(self) -> dict[int, str]:
        if not self._hooks and self._next_hook_id == RemovableHandle.next_id:
            return {}
        self._next_hook_id = RemovableHandle.next_id
        tables = self._hook_tables()
        return {key: name for name, hooks in tables for key in hooks if key >= self._first_hook_id}

    def _take_snapshot(self) -> None:
        self._snapshot, self._hash = (
            list(map(dict, self._live)),
            _native.hash_identities(self._live),
        )

    def begin(self) -> None:
        """Before any micro-batch but the first runs."""
        if self._snapshot is None:
            self._take_snapshot()
            self._hooks = self._added_hooks()

    def _changes(self) -> Iterator[tuple[str, dict[str, Any], str, object]]:
        for (holder, table), before in zip(self._tables, self._snapshot or (), strict=False):
            for key in table.keys() | before.keys():
                if not _is_same(old := before.get(key, _MISSING), table.get(key, _MISSING)):
                    yield holder, table, key, old

    def check(self) -> None:
        if self._snapshot is None:
            return
        if changed := self._added_hooks().items() ^ self._hooks.items():
            raise refusal("a hook", min(changed)[1])
        if _native.hash_identities(self._live) != self._hash:
            for holder, _, key, _ in self._changes():
                raise refusal(repr(key), holder)
            self._take_snapshot()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A group that fails is undone, so that it can be run again one micro-batch at a time."""
        try:
            yield
        except BaseException:
            for _, table, key, old in list(self._changes()):
                table.pop(key) if old is _MISSING else table.update({key: old})
            if self._snapshot is not None:  # PEFT removes its own hooks only on success.
                for _, hooks in self._hook_tables():
                    for hook_id in [each for each in hooks if each >= self._first_hook_id]:
                        del hooks[hook_id]
            raise
