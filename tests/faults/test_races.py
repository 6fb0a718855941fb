"""Delay every copy, transfer and task at random, poison device buffers, expect the same bits."""

import random
import weakref

import pytest
import torch

from fastoffload import _native
from fastoffload._compute import block
from fastoffload._grads.gradients import Gradients
from fastoffload._store import pipeline
from support import Net, assert_same_bits, batches, offload, train
from support.budgets import placements_with

POISON = 0xFF  # A NaN in every floating-point dtype.


def poisoned_when_freed(backing):
    """A tensor with a storage of its own, whose memory turns to NaN when its last user is gone."""
    storage = backing.untyped_storage()[:]
    weakref.finalize(storage, backing.view(-1).view(torch.uint8).fill_, POISON)
    return backing.new_empty(0).set_(storage, 0, backing.shape)


@pytest.fixture
def hostile(monkeypatch, device):
    dice = random.Random(0)

    def stall_compute():
        if device.type == "cuda" and dice.random() < 0.5:
            torch.cuda._sleep(dice.randrange(3_000_000))

    def allocate_buffer(nbytes, device):
        # A copy that does not wait for the compute stream is overwritten by this late fill.
        stall_compute()
        return poisoned_when_freed(torch.full((nbytes,), POISON, dtype=torch.uint8, device=device))

    def put_gradients(self, grads, put=Gradients.put):
        # And one that does not wait for the gradient reads the NaNs before it.
        late = {r: poisoned_when_freed(torch.full_like(g, torch.nan)) for r, g in grads.items()}
        stall_compute()
        put(self, {record: late[record].copy_(grad) for record, grad in grads.items()})

    def switch_on():
        monkeypatch.setattr(block, "allocate_buffer", allocate_buffer)
        monkeypatch.setattr(Gradients, "put", put_gradients)
        _native.set_jitter(600)

    yield switch_on
    _native.set_jitter(0)


def run(device, tmp_path, placement, reentrant=False, **settings):
    start = Net(vocabulary=12_001, reentrant=reentrant)  # Its embedding has two chunks.
    model, optimizer = offload(start, device, tmp_path, placement, **settings)

    def loss_of(model, batch):
        return model(batch, skip={int(batch[0, 0]) % 6})

    log = train(model, optimizer, batches(8, device), accumulate=2, loss_of=loss_of)
    return log, [optimizer.master_weight(param) for param in model.parameters()]


@placements_with(
    ["dtype", "reentrant", "backend"],
    [
        (torch.float32, None, "auto"),
        (torch.bfloat16, False, "threads"),
        (torch.bfloat16, True, "auto"),
    ],
)
def test_no_race_shows(dtype, reentrant, backend, placement, hostile, device, tmp_path):
    calm = run(device, tmp_path, "ram", reentrant, dtype=dtype)
    hostile()
    rough = run(device, tmp_path, placement, reentrant, dtype=dtype, io_backend=backend, threads=4)
    assert_same_bits(rough, calm)


def test_the_hunt_finds_a_wait_that_is_taken_out(hostile, device, tmp_path, monkeypatch):
    calm = run(device, tmp_path, "ram")
    hostile()
    kept = []
    allocate = block.allocate_buffer
    monkeypatch.setattr(block, "allocate_buffer", lambda *a: kept.append(allocate(*a)) or kept[-1])
    monkeypatch.setattr(block.Block, "wait", lambda *_: None)
    with pytest.raises(AssertionError):
        assert_same_bits(run(device, tmp_path, "ram"), calm)


def test_the_hunt_finds_a_fence_that_is_taken_out(hostile, device, tmp_path, monkeypatch):
    if device.type == "cpu":
        pytest.skip("without a GPU, compute is over before a copy is submitted")
    calm = run(device, tmp_path, "ram")
    hostile()
    idle = torch.cuda.Stream()
    monkeypatch.setattr(pipeline.Pipeline, "submitting", lambda _: idle)
    with pytest.raises(AssertionError):
        assert_same_bits(run(device, tmp_path, "ram"), calm)
