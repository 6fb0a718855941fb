"""A GPU with little memory. Without one, a fake gauge counts what a test says is on it."""

import dataclasses
import gc
import weakref

import torch

import fastoffload
from fastoffload._engine.prepare import engines_of
from fastoffload._planning.layout import Tier
from fastoffload._system import limits


class SmallGpu:
    def __init__(self, device, monkeypatch, total):
        self.device, self.total = device, total
        self._live, self._peak, self._model = weakref.WeakSet(), 0, None
        if device.type == "cpu":
            monkeypatch.setattr(limits, "gauge_for", lambda _: self if self._model else None)
            real = limits.device_budget
            monkeypatch.setattr(limits, "device_budget", lambda *a: self._budget(real(*a)))

    def _budget(self, real):
        if not self._model:
            return real
        return dataclasses.replace(real, activations=real.total // 2, is_measured=True)

    def config(self, model, **settings):
        """For `model`, which is the one that is measured from here on."""
        self._model, self._live = model, weakref.WeakSet()
        gc.collect()
        taken = torch.cuda.memory_allocated() if self.device.type == "cuda" else 0
        return fastoffload.Config(gpu_memory=self.total + taken, threads=1, **settings)

    def allocated(self):
        (engine,) = engines_of(self._model)
        allocator = (place for record in engine.records for place in record.places.values())
        # Whatever still refers to an old home keeps it in here.
        self._live.update(h.tensor.untyped_storage() for h in allocator if h.tier is Tier.DEVICE)
        return engine.weights.prefetch_nbytes() + sum(storage.nbytes() for storage in self._live)

    def peak(self):
        return max(self._peak, self.allocated())

    def reset_peak(self):
        self._peak = self.allocated()

    def count(self, tensor):
        """For as long as it lives."""
        if self.device.type == "cpu":
            self._live.add(tensor.untyped_storage())
            self._peak = self.peak()
            if self._peak > self.total:
                raise torch.OutOfMemoryError("out of memory")
