"""Ways of training that need a GPU or a setting, turned on for a tiny model on the CPU."""

import math
from types import SimpleNamespace

from fastoffload._compute import activations
from fastoffload._optim import device_update, split, split_trial
from fastoffload._system import limits


def share_updates(monkeypatch):
    """Every other tensor in RAM is checked out, updated by torch, and checked in."""
    monkeypatch.setitem(device_update.LEAST_COUNT, "cpu", 1)
    monkeypatch.setattr(device_update, "_LEAST_ROOM_TO_SHARE", 0)
    monkeypatch.setattr(split.Split, "_is_cpus_turn", lambda self: self._open[0].index % 2)
    monkeypatch.setattr(split_trial.SplitTrial, "begin", lambda _: True)


def spill_activations(monkeypatch):
    """Models that are prepared from here on spill all that they may, into several pools."""
    gauge = SimpleNamespace(allocated=lambda: 0, peak=lambda: 0, reset_peak=lambda: None)
    begin_pass = activations.ActivationOffload.begin_pass

    def wanting_all(self):
        begin_pass(self)
        self.wanted = math.inf

    monkeypatch.setattr(limits, "gauge_for", lambda _: gauge)
    monkeypatch.setattr(activations.ActivationOffload, "begin_pass", wanting_all)
    monkeypatch.setattr(activations, "PAGE_NBYTES", 256)
    monkeypatch.setattr(activations, "_POOL_PAGES", 16)
