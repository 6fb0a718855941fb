"""A GPU with little memory. Without one, a fake gauge counts what a test says is on it."""

import copy
import dataclasses
import gc
import weakref

import torch

import fastoffload
from fastoffload._engine.prepare import engines_of
from fastoffload._planning.layout import Tier
from fastoffload._sizes import resolve_size
from fastoffload._system import limits
from support import Net, adamw, batches, offload, train, weights_of

DEPTH = 16
SHORT, LONG = (4, 8), (4, 56)


class SmallGpu:
    def __init__(self, device, monkeypatch, total):
        self.device, self.total = device, total
        self._live, self._peak, self._model = weakref.WeakSet(), 0, None
        if device.type == "cpu":
            monkeypatch.setattr(limits, "gauge_for", lambda _: self if self._model else None)
            real = limits.device_budget
            monkeypatch.setattr(limits, "device_budget", lambda *a: self._budget(real(*a), a[0]))

    def _budget(self, real, config):
        if not self._model:
            return real
        if given := resolve_size("activation_memory", config.activation_memory, real.total):
            return dataclasses.replace(real, activations=given)
        return dataclasses.replace(real, activations=real.total // 2, is_measured=True)

    def config(self, model, **settings):
        """For `model`, which is the one that is measured from here on."""
        self._model, self._live = model, weakref.WeakSet()
        gc.collect()
        taken = torch.cuda.memory_allocated() if self.device.type == "cuda" else 0
        return fastoffload.Config(gpu_memory=self.total + taken, threads=1, **settings)

    def allocated(self):
        (engine,) = engines_of(self._model)
        places = (place for record in engine.store.records for place in record.places.values())
        # Whatever still refers to an old place keeps it in here.
        self._live.update(h.tensor.untyped_storage() for h in places if h.tier is Tier.DEVICE)
        return engine.blocks.held_nbytes() + sum(storage.nbytes() for storage in self._live)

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


class Gpu(SmallGpu):
    """A GPU of 1.5 times the model's state, on which a LONG batch's activations take 70%."""

    def __init__(self, device, monkeypatch):
        self.source = Net(width=1024 if device.type == "cuda" else 96, depth=DEPTH)
        self.state = 16 * sum(param.numel() for param in self.source.parameters())
        super().__init__(device, monkeypatch, self.state * 3 // 2)

    def _save_activations(self, module, inputs, output):
        tokens = output.shape[0] * output.shape[1]
        nbytes = int(0.7 * self.total / DEPTH * tokens / (LONG[0] * LONG[1]))
        ballast = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        if output.requires_grad:
            held = [ballast]
            output.register_hook(lambda _: held.clear())
        self.count(ballast)

    def prepare(self, *, training=True, **settings):
        model = copy.deepcopy(self.source)
        for layer in model.layers:
            layer.register_forward_hook(self._save_activations)
        optimizer = adamw(model) if training else None
        config = self.config(model, **settings)
        return fastoffload.prepare(model, optimizer, config, device=self.device)

    def data(self, *shapes):
        return [batches(1, self.device, shape=shape)[0] for shape in shapes]

    def reference(self, data, swap_dir, accumulate=1):
        model, optimizer = offload(self.source, self.device, swap_dir, "ram")
        return train(model, optimizer, data, accumulate=accumulate), weights_of(model)
