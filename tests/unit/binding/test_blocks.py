"""The order of prefetches."""

import pytest
import torch
from torch import nn

from fastoffload import _native
from support import offload

FORWARD, BACKWARD, START, RESIDENT = 1, 2, -1, -1


@pytest.fixture
def windows(tmp_path):
    """For each block that a step visits, those to have on the device."""
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(6)))
    _, optimizer = offload(model, torch.device("cpu"), tmp_path, "ram")
    core = optimizer._engine.store.pipeline.handle

    def step(forward, backward=(), costs=(1,) * 6):
        _native.plan_prefetch(core, costs, 3)
        _native.visit_block(core, START, 0)
        visits = [(block, FORWARD) for block in forward] + [(b, BACKWARD) for b in backward]
        return [_native.visit_block(core, *visit) for visit in visits]

    return step


def test_a_first_pass_fetches_the_neighbours_that_fit(windows):
    assert windows([0, 4], [4]) == [[0, 1, 2], [4, 5], [4, 3, 2]]


def test_resident_blocks_are_passed_over_and_the_one_in_use_always_fits(windows):
    assert windows([0, 4], costs=(1, RESIDENT, 0, 2, 9, 1)) == [[0, 2, 3], [4]]


def test_the_next_pass_follows_skipped_layers_a_tied_head_and_the_turn(windows):
    order = [0, 2, 5, 0], [0, 5, 2, 0]
    windows(*order)
    assert windows(*order)[:4] == [[0, 2, 5], [2, 5, 0], [5, 0, 2], [0, 5, 2]]
