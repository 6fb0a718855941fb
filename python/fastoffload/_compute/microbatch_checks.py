"""Noticing what one micro-batch of a group leaves on the model, where the others would meet it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import nn
from torch._C import DisableTorchFunctionSubclass
from torch.utils.hooks import RemovableHandle

from fastoffload._compute import microbatch_threads
from fastoffload.errors import UnsupportedError

_MISSING = object()
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

_Hooks = Mapping[int, object]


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


def _changes(module: nn.Module, name: str, new: object) -> bool:
    if isinstance(getattr(type(module), name, None), property):
        return False  # What its setter assigns comes here too.
    holders = vars(module), module._buffers, module._modules
    old = next((each[name] for each in holders if name in each), _MISSING)
    return not (old is new or (isinstance(new, bool | int | float | str) and old == new))


class Watch:
    """What the first micro-batch sets before another has begun is taken for a lazy set-up."""

    def __init__(self, model: nn.Module) -> None:
        self.has_company = False
        self._model = model
        self._names = {id(module): name or "the model" for name, module in model.named_modules()}
        self._added: dict[RemovableHandle, str] = {}  # With what holds each.
        self._unchecked: set[RemovableHandle] = set()  # Added or removed in this turn.

    @cached_property
    def _hook_holders(self) -> dict[int, str]:
        return dict.fromkeys(map(id, global_hooks()), "every module") | {
            id(hooks): self._names[id(module)]
            for module in self._model.modules()
            for hooks in module_hooks(module)
            if id(module) in self._names
        }

    @cached_property
    def _parameters(self) -> list[tuple[str, nn.Parameter]]:
        return list(self._model.named_parameters())

    def _holder_of(self, hooks: _Hooks) -> str | None:
        """None for those of an activation, which is one micro-batch's own."""
        if holder := self._hook_holders.get(id(hooks)):
            return holder
        with DisableTorchFunctionSubclass():  # A parameter's tables are made at its first hook.
            for name, param in self._parameters:
                if hooks is param._backward_hooks or hooks is param._post_accumulate_grad_hooks:
                    return name
        return None

    def end_turn(self) -> None:
        """A hook that came and went within one turn met no other micro-batch."""
        if self._unchecked and self.has_company:
            raise refusal("a hook", self._added[min(self._unchecked, key=lambda each: each.id)])
        self._unchecked.clear()

    def _remove_refused_hooks(self) -> None:
        """With their twins from other micro-batches. PEFT removes its own only on success."""
        refused = {id(handle.hooks_dict_ref()) for handle in self._unchecked}
        for handle in self._added:
            if id(handle.hooks_dict_ref()) in refused:
                handle.remove()

    @contextmanager
    def watching(self) -> Iterator[None]:
        set_attribute = nn.Module.__setattr__
        add_hook, remove_hook = RemovableHandle.__init__, RemovableHandle.remove

        def checked(module: nn.Module, name: str, value: Any) -> None:
            is_new = self.has_company and vars(module).get(name, _MISSING) is not value
            watched = is_new and id(module) in self._names and microbatch_threads.current()
            if watched and _changes(module, name, value):
                raise refusal(repr(name), self._names[id(module)])
            set_attribute(module, name, value)

        def added(handle: RemovableHandle, hooks_dict: _Hooks, **kwargs: Any) -> None:
            add_hook(handle, hooks_dict, **kwargs)
            if microbatch_threads.current() and (holder := self._holder_of(hooks_dict)):
                self._added[handle] = holder
                self._unchecked.add(handle)

        def removed(handle: RemovableHandle) -> None:
            if handle in self._added and handle.id in (handle.hooks_dict_ref() or ()):
                self._unchecked ^= {handle}
            remove_hook(handle)

        nn.Module.__setattr__ = checked  # type: ignore[assignment]
        RemovableHandle.__init__, RemovableHandle.remove = added, removed  # type: ignore[assignment,method-assign]
        try:
            yield
        finally:
            nn.Module.__setattr__ = set_attribute  # type: ignore[method-assign]
            RemovableHandle.__init__, RemovableHandle.remove = add_hook, remove_hook  # type: ignore[method-assign]
            if self.has_company:
                self._remove_refused_hooks()
