"""Models that run beside the trained one, such as DPO's reference, and share its budgets.

They are prepared first, and would otherwise take all of each tier.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import nn

from fastoffload import _native
from fastoffload._engine.prepare import engines_of, prepare
from fastoffload._planning.layout import Tier
from fastoffload._ranks.world import Ranks
from fastoffload._sizes import KIB, format_size, resolve_size
from fastoffload._system.limits import host_budget
from fastoffload.config import Config, _swap_dirs
from fastoffload.errors import BudgetError

_GPU_LEFT_TO_OTHERS = ("88%", "75%")  # The second is for a model with very large layers.


class Companions:
    def __init__(self) -> None:
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def add(
        self, model: nn.Module, config: Config, dtype: torch.dtype | None, device: torch.device
    ) -> None:
        with self.what_is_left(config) as left:
            modest = left
            if _swap_dirs(left):
                modest = replace(left, host_memory=max(host_budget(left, 0).nbytes // 2, KIB))
            for share in _GPU_LEFT_TO_OTHERS:
                with contextlib.suppress(BudgetError):
                    attempt = replace(modest, activation_memory=share)
                    prepare(model, None, attempt, dtype=dtype, device=device)
                    break
            else:
                prepare(model, None, left, dtype=dtype, device=device)
        self._models.add(model)

    def remove(self, models: Iterable[nn.Module]) -> None:
        self._models.difference_update(models)

    @contextlib.contextmanager
    def what_is_left(self, config: Config) -> Iterator[Config]:
        """`config` less their RAM. Their part of the GPU, and of 'auto', shows as being in use."""
        asked = resolve_size("host_memory", config.host_memory, _native.read_limits()[0])
        if asked is None or not self._models:
            yield config
            return
        engines = {engine for model in self._models for engine in engines_of(model) if engine}
        ranks = Ranks.current()
        by_rank = ranks.gather(sum(engine.store.plan.total_nbytes(Tier.HOST) for engine in engines))
        held = sum(by_rank[rank] for rank in ranks.neighbours)
        try:
            yield replace(config, host_memory=max(asked - held, KIB))
        except BudgetError as error:
            raise BudgetError(
                f"{error} Add {format_size(held, round_up=True)} to that, which the job's "
                f"other models hold of host_memory={format_size(asked)}."
            ) from None
