"""Which processor gets which tensors, on a made-up clock."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch

from fastoffload._engine import split

GIGA = 10**9


class Tensor:
    def __init__(self, index, count):
        self.index, self.shape = index, torch.Size([count])


class Core:
    """Updates what it is given, in order, at `rate` elements a second."""

    def __init__(self, rate):
        self.now, self.rate = 0.0, rate
        self.ends, self.free_at, self.idle = {}, 0.0, 0.0

    def stream_at_present(self):
        return None

    def update(self, entries, steps, _):
        assert steps == [entry.index for entry in entries]
        self.idle += max(self.now - self.free_at, 0)
        for entry in entries:
            assert entry.index not in self.ends
            self.free_at = max(self.free_at, self.now) + entry.shape.numel() / self.rate
            self.ends[entry.index] = self.free_at

    def is_busy(self, index):
        return self.ends[index] > self.now


def share(monkeypatch, counts, cpu_rate, gpu_rate, lead):
    """The core afterwards, and the indices of the tensors that the GPU took."""
    core, tensors = Core(cpu_rate), [Tensor(*each) for each in enumerate(counts)]
    monkeypatch.setattr(split, "time", SimpleNamespace(monotonic=lambda: core.now))
    sharing = split.Split(core, {t: t.index for t in tensors}, (), tensors, lead)
    taken = deque()
    while tensor := sharing.take_for_gpu():
        taken.append(tensor.index)
        for _ in range(10):
            core.now += tensor.shape.numel() / gpu_rate / 10
            sharing.feed_cpu()
    assert sorted([*taken, *core.ends]) == list(range(len(counts)))
    return core, taken


@pytest.mark.parametrize("gpu_rate", [0.5 * GIGA, 3 * GIGA, 9 * GIGA])
def test_the_rates_add_up_and_the_gpu_ends_a_forward_pass_early(monkeypatch, gpu_rate):
    counts, lead = [10**7] * 600, 0.1
    core, _ = share(monkeypatch, counts, 4 * GIGA, gpu_rate, lead)
    assert core.idle == 0
    assert core.free_at - core.now == pytest.approx(lead, abs=0.03)
    best = (sum(counts) + lead * gpu_rate) / (4 * GIGA + gpu_rate)
    assert core.free_at == pytest.approx(best, rel=0.03)


def test_an_update_that_the_forward_pass_hides_is_left_to_the_cpu(monkeypatch):
    _, taken = share(monkeypatch, [10**7] * 600, 4 * GIGA, 3 * GIGA, lead=2)
    assert len(taken) <= 1


def test_a_huge_last_tensor_is_left_to_the_cpu(monkeypatch):
    core, taken = share(monkeypatch, [10**7] * 100 + [GIGA], 4 * GIGA, 3 * GIGA, lead=0)
    assert taken
    assert 100 in core.ends
