"""Building a model within the budget, before anyone knows how it will be trained.

Nothing is allocated yet. A parameter that maps its checkpoint file is left so, others stay in RAM
while there is room, and the rest move to nameless files in the swap directory. The ranks of a
machine build the same model, and share the room. They hold what they load once between them.
"""

import os
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fastoffload._load.launchers import local_rank_count
from fastoffload._load.shared_load import SharedLoad
from fastoffload._sizes import KIB
from fastoffload._system.limits import host_budget, touched_part
from fastoffload._system.orphans import end_workers_with_this_process
from fastoffload._system.pages import (
    CheckpointPages,
    MappedFiles,
    Trimmer,
    drop_file_pages,
    file_memory,
    return_freed_memory,
)
from fastoffload.config import Config, _or_default, _swap_dirs
from fastoffload.errors import BudgetError

# Otherwise transformers reads tensors ahead in threads, with no bound on how many.
_SYNCHRONOUS_LOAD = "HF_DEACTIVATE_ASYNC_LOAD"
_LEAST_SPILL_NBYTES = 64 * KIB
_SAMPLE_COUNT = 1 << 14  # Memory that was only allocated starts with zeros.


class _Loader:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._files = MappedFiles(for_later_tensors=True)
        self._pages = CheckpointPages()
        self._rank_count = local_rank_count()
        self._in_ram: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._held: Counter[bool] = Counter()  # Bytes, by whether the ranks share them.
        self._shared_load = SharedLoad(self._rank_count)
        self._spill_count = 0
        # Each storage in swap keeps the trimmer alive.
        self._trimmers: weakref.WeakKeyDictionary[torch.UntypedStorage, Trimmer]
        self._trimmers = weakref.WeakKeyDictionary()

    def adopt(self, module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        if type(param) is not nn.Parameter or not param.is_cpu or param.layout != torch.strided:
            return
        storage = param.untyped_storage()
        if storage in self._in_ram or self._files.back(param):
            return
        if param.nbytes >= _LEAST_SPILL_NBYTES:
            self._pages.trim()  # Those that a cast or a fusion has just read.
            if self._could_share(module, name, param):
                directory = None if self._fits(module, name, param.nbytes) else self._next_dir()
                if self._share(param, directory):
                    return
            if not self._fits(module, name, param.nbytes * self._rank_count):
                self._spill(param)
                return
        self._count(storage, param.nbytes, is_shared=False)

    def _count(self, storage: torch.UntypedStorage, nbytes: int, *, is_shared: bool) -> None:
        self._in_ram.add(storage)
        self._held[is_shared] += nbytes
        weakref.finalize(storage, self._held.subtract, {is_shared: nbytes})

    def _fits(self, module: nn.Module, name: str, nbytes: int) -> bool:
        """Whether the machine has room for `nbytes` more. Without swap, it must."""
        own, shared = self._held[False], self._held[True]
        # What the other ranks have loaded is no longer free, and is about what this one has.
        theirs = touched_part(own) * (self._rank_count - 1) + shared
        budget = host_budget(self._config, own, theirs)
        needed = own * self._rank_count + shared + nbytes
        if needed > budget.nbytes and not _swap_dirs(self._config):
            what = f"Loading the model as far as {type(module).__name__}.{name}"
            what += f" on {self._rank_count} ranks" if self._rank_count > 1 else ""
            raise BudgetError(budget.refusal(needed, what, swap_would_help=True))
        return needed <= budget.nbytes

    def _next_dir(self) -> Path:
        dirs = _swap_dirs(self._config)
        self._spill_count += 1
        return dirs[self._spill_count % len(dirs)]

    def _could_share(self, module: nn.Module, name: str, param: nn.Parameter) -> bool:
        """One that was loaded: it fills a place that had no data, and will not be filled again."""
        before = module._parameters.get(name)
        if self._rank_count == 1 or before is None or not before.is_meta:
            return False
        start = param.detach().view(-1)[:_SAMPLE_COUNT] if param.is_contiguous() else None
        return (
            start is not None
            and bool(start.view(torch.uint8).any())
            and self._shared_load.can_share()
        )

    def _share(self, param: nn.Parameter, directory: Path | None) -> bool:
        shared = self._shared_load.share(param, directory)
        if shared is None:
            return False
        param.data = shared
        if directory is None:
            self._count(shared.untyped_storage(), shared.nbytes, is_shared=True)
        return_freed_memory()
        return True

    def _spill(self, param: nn.Parameter) -> None:
        memory = file_memory(self._next_dir(), param.nbytes)
        trimmer = next(self._trimmers.values(), None) or Trimmer(_swap_dirs(self._config))
        self._trimmers[memory.untyped_storage()] = trimmer
        param.data = memory.view(param.dtype).view(param.shape).copy_(param.data)
        drop_file_pages(memory)
        return_freed_memory()


@contextmanager
def loading(config: Config | None = None) -> Iterator[None]:
    """Keep the parameters of every model built in this block within `config.host_memory`."""
    end_workers_with_this_process()
    hook = register_module_parameter_registration_hook(_Loader(_or_default(config)).adopt)
    before = os.environ.get(_SYNCHRONOUS_LOAD)
    os.environ[_SYNCHRONOUS_LOAD] = "1"
    try:
        yield
    finally:
        hook.remove()
        if before is None:
            os.environ.pop(_SYNCHRONOUS_LOAD, None)
        else:
            os.environ[_SYNCHRONOUS_LOAD] = before
