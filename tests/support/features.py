"""Ways of training that need a GPU or a setting, turned on for a tiny model on the CPU."""

import math
from collections import Counter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastoffload._compute import activation_pages, activations
from fastoffload._system import limits
from fastoffload._tiles import tiling


def spill_activations(monkeypatch, page_nbytes=256, ram_pages=None):
    """Models that are prepared from here on spill all that they may, into several pools."""
    gauge = SimpleNamespace(allocated=lambda: 0, peak=lambda: 0, reset_peak=lambda: None)
    begin_pass = activations.ActivationOffload.begin_pass

    def wanting_all(self):
        begin_pass(self)
        self.wanted, self.pages.most = math.inf, ram_pages or 1 << 20
        self.pages.most_slots = 64 if ram_pages else 0

    monkeypatch.setattr(limits, "gauge_for", lambda _: gauge)
    monkeypatch.setattr(activations.ActivationOffload, "begin_pass", wanting_all)
    monkeypatch.setattr(activations.ActivationOffload, "allow", lambda *_: None)
    monkeypatch.setattr(activation_pages, "PAGE_NBYTES", page_nbytes)
    monkeypatch.setattr(activation_pages, "_POOL_PAGES", 16)


def small_tiles(monkeypatch, rows=7):
    """With `tile_above=0`, a tiny batch has several tiles, of which the last is short."""
    monkeypatch.setattr(tiling, "LOSS_TILE_ROWS", rows)
    monkeypatch.setattr(tiling, "MODULE_TILE_ROWS", rows)


class LargestTensor(TorchDispatchMode):
    """Notes the most rows that any computed tensor of each width has had."""

    def __init__(self):
        super().__init__()
        self.rows = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.ndim > 1 and not func.is_view:
                width = each.shape[-1]
                self.rows[width] = max(self.rows[width], each.shape[:-1].numel())
        return result
