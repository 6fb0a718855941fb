"""Changing to another plan in the middle of training."""

import torch

from fastoffload._budget.fit import Fitting
from fastoffload._compute.blocks import Blocks
from fastoffload._grads.gradients import Gradients
from fastoffload._planning.layout import Plan
from fastoffload._store.store import Store


class Replanner:
    def __init__(
        self, fitting: Fitting, store: Store, blocks: Blocks, gradients: Gradients
    ) -> None:
        self.fitting = fitting
        self.store = store
        self.blocks = blocks
        self._gradients = gradients

    def apply(self, plan: Plan) -> None:
        try:
            with self.blocks.moving(), torch.inference_mode(False), torch.no_grad():
                self._gradients.wait()
                self._empty_cache()
                self.store.move(plan, self._gradients.exists)
        finally:
            self._empty_cache()

    def _empty_cache(self) -> None:
        """An array cut from a cached segment would pin all of it."""
        if self.store.device.type == "cuda":
            self.store.pipeline.wait()
            torch.cuda.synchronize(self.store.device)  # Queued kernels may still read a buffer.
            torch.cuda.empty_cache()
