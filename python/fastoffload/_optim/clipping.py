"""Clipping by the global norm, over the engine's gradients and any others."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fastoffload._grads.gradients import Gradients
from fastoffload._optim import in_backward
from fastoffload._optim.in_backward import UpdateInBackward
from fastoffload._params.parameters import Parameters
from fastoffload._params.sources import GradientSource


class Clipping:
    def __init__(self, parameters: Parameters, gradients: Gradients) -> None:
        self._records = parameters.records
        self._ranks = parameters.store.ranks
        self._gradients = gradients
        self._unscaled: set[int] = set()  # The ids of other parameters, since the last backward.

    def expect_backward(self) -> None:
        self._unscaled.clear()

    def _other_gradients(self, params: Iterable[Tensor]) -> list[Tensor]:
        """The scaled loss reached them too, so they are unscaled, as GradScaler.unscale_ would."""
        grads = {id(param): grad for param in params if (grad := param.grad) is not None}
        for key, grad in grads.items():
            source = getattr(grad, "source", None)
            has_own_scale = isinstance(source, GradientSource) and source.gradients.unscale != 1
            if self._gradients.unscale != 1 and key not in self._unscaled and not has_own_scale:
                grad.detach().mul_(self._gradients.unscale)
                self._unscaled.add(key)
        return [grad.detach() for grad in grads.values()]

    def clip(
        self, params: Iterable[Tensor], max_norm: float, early: UpdateInBackward | None
    ) -> float:
        """On every rank. Returns the norm before clipping."""
        by_id = {id(param): param for param in ([params] if isinstance(params, Tensor) else params)}
        records = [self._records[key] for key in by_id if key in self._records]
        norm = math.sqrt(self._gradients.sum_squares(records))
        others: list[Tensor] = []
        if len(records) < len(by_id):
            others = self._other_gradients(
                p for key, p in by_id.items() if key not in self._records
            )
            dense = (grad.coalesce().values() if grad.is_sparse else grad for grad in others)
            norms = [float(torch.linalg.vector_norm(grad, dtype=torch.float32)) for grad in dense]
            # Ranks that have not averaged them must still agree on the factor.
            norm = math.hypot(norm, max(self._ranks.gather(math.hypot(*norms))))
        if early:
            if max_norm != math.inf:
                raise in_backward.refusal(f"the update came before clipping at {max_norm:g}")
            norm = math.hypot(norm, early.norm(records))
        factor = max_norm / (norm + 1e-6)
        if norm == math.inf and self._gradients.unscale != 1:
            factor = math.nan  # So that the step is skipped, wherever the overflow was.
        if not factor >= 1 and max_norm != math.inf:  # A NaN spreads, as it does in torch.
            self._gradients.multiply(records, factor)
            for grad in others:
                grad.mul_(factor)
        return norm
