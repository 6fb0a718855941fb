"""Which processor gets which tensors, on a made-up clock."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch

from fastoffload._optim import split, split_trial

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


def ways_taken(monkeypatch, seconds_of, count):
    clock, ways = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(split_trial, "time", SimpleNamespace(monotonic=lambda: clock.now))
    trial = split_trial.SplitTrial()
    for step in range(count):
        ways.append(trial.begin())
        clock.now += seconds_of(step, ways[-1])
        trial.end()
    return ways


@pytest.mark.parametrize("pays", [True, False])
def test_the_faster_way_is_kept_through_a_slow_start_and_a_save(monkeypatch, pays):
    def seconds_of(step, shares):
        return (1 if shares == pays else 1.1) + 60 * (step in (0, 10))

    ways = ways_taken(monkeypatch, seconds_of, 70)
    assert [step for step, way in enumerate(ways) if step > 2 and way != pays] == [32, 64]


def test_a_change_in_the_machine_changes_the_way(monkeypatch):
    ways = ways_taken(monkeypatch, lambda step, shares: 1 + shares * (1 if step < 9 else -0.5), 60)
    assert ways[3:] == [False] * 29 + [True] * 28
