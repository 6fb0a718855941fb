"""Ways of training that need a GPU or a setting, turned on for a tiny model on the CPU."""

import math
from types import SimpleNamespace

from fastoffload._compute import activations
from fastoffload._system import limits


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
