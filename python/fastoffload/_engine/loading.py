"""Building a model within the budget, before anyone knows how it will be trained.

Nothing gets its home yet. A parameter that maps its checkpoint file is left so, others stay in RAM
while there is room, and the rest move to nameless files in the swap directory. The ranks of a
machine build the same model, so each has an equal share of the room.
"""

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fastoffload._engine.budgets import HostBudget, host_budget
from fastoffload._engine.paging import (
    CheckpointPages,
    MappedFiles,
    Trimmer,
    drop_file_pages,
    resident_nbytes,
    return_freed_memory,
)
from fastoffload._sizes import KIB, format_size
from fastoffload.config import Config, _or_default, _swap_dirs
from fastoffload.errors import BudgetError

# Otherwise transformers reads tensors ahead in threads, with no bound on how many.
_SYNCHRONOUS_LOAD = "HF_DEACTIVATE_ASYNC_LOAD"
_LEAST_SPILL_NBYTES = 64 * KIB


def _file_memory(directory: Path, nbytes: int) -> torch.Tensor:
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            # Reserved now: a full disk under a mapping is a SIGBUS, not an error.
            os.posix_fallocate(file.fileno(), 0, nbytes)
            path = f"/proc/self/fd/{file.fileno()}"
            return torch.from_file(path, True, nbytes, dtype=torch.uint8, device="cpu")
    except OSError as error:
        raise BudgetError(
            f"swap_dir={str(directory)!r} cannot take {format_size(nbytes)} more of the model "
            f"({error.strerror}). Free some space, add a directory or raise host_memory."
        ) from error


def _local_rank_count() -> int:
    """From the launcher, since a model is often loaded before the process group exists."""
    text = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(text), 1) if text.isdecimal() else 1


class _Loader:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._files = MappedFiles()
        self._pages = CheckpointPages()
        self._rank_count = _local_rank_count()
        self._in_ram: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._held = 0
        self._spill_count = 0
        # Each spilled storage keeps the trimmer alive.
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
            budget = self._machine_budget()
            needed = (self._held + param.nbytes) * self._rank_count
            if needed > budget.nbytes:
                if not _swap_dirs(self._config):
                    what = f"Loading the model as far as {type(module).__name__}.{name}"
                    what += f" on {self._rank_count} ranks" if self._rank_count > 1 else ""
                    raise BudgetError(budget.refusal(needed, what, swap_would_help=True))
                self._spill(param)
                return
        self._in_ram.add(storage)
        self._count(param.nbytes)
        weakref.finalize(storage, self._count, -param.nbytes)

    def _machine_budget(self) -> HostBudget:
        budget = host_budget(self._config, self._held)
        if not budget.is_all_there_is:
            return budget
        # What the other ranks have loaded is no longer free, and is about what this one has.
        theirs = min(self._held, resident_nbytes("RssAnon")) * (self._rank_count - 1)
        return replace(budget, nbytes=budget.nbytes + theirs)

    def _count(self, nbytes: int) -> None:
        self._held += nbytes

    def _spill(self, param: nn.Parameter) -> None:
        dirs = _swap_dirs(self._config)
        memory = _file_memory(dirs[self._spill_count % len(dirs)], param.nbytes)
        self._spill_count += 1
        trimmer = next(self._trimmers.values(), None) or Trimmer(dirs)
        self._trimmers[memory.untyped_storage()] = trimmer
        param.data = memory.view(param.dtype).view(param.shape).copy_(param.data)
        drop_file_pages(memory)
        return_freed_memory()


@contextmanager
def loading(config: Config | None = None) -> Iterator[None]:
    """Keep the parameters of every model built in this block within `config.host_memory`."""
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
