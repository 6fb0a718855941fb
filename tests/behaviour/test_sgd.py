"""torch.optim.SGD under the engine is stock SGD, from any tier and across checkpoints."""

import copy

import pytest
import torch

import fastoffload
from support import Net, assert_same_bits, batches, offload, stock, tiny_gpt2, train, weights_of
from support.trainers import both, train_alike

OPTIONS = {
    "plain": {},
    "decay": {"weight_decay": 0.1, "maximize": True},
    "dampened": {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    "nesterov": {"momentum": 0.8, "nesterov": True, "weight_decay": 0.01},
}


def sgd(kind):
    return lambda model: torch.optim.SGD(model.parameters(), lr=0.05, **OPTIONS[kind])


def assert_follows(actual, expected):
    for ours, theirs in zip(actual[0].parameters(), expected[0].parameters(), strict=True):
        torch.testing.assert_close(ours.detach().cpu(), theirs.detach().cpu(), rtol=1e-5, atol=1e-6)
        if (wanted := expected[1].state[theirs].get("momentum_buffer")) is not None:
            found = actual[1].state[ours]["momentum_buffer"]
            torch.testing.assert_close(found.cpu(), wanted.cpu(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", OPTIONS)
def test_it_matches_stock_with_the_same_bits_in_every_tier(device, tmp_path, kind):
    source, data = Net(depth=1), batches(3, device)
    reference, results = stock(source, device, sgd(kind)), []
    train(*reference, data)
    for placement in ("ram", "all-swap", "device-state"):
        pair = offload(source, device, tmp_path, placement, sgd(kind))
        train(*pair, data)
        assert_follows(pair, reference)
        results.append(weights_of(pair[0]))
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "dampened"])
def test_a_checkpoint_resumes_to_the_same_bits(device, tmp_path, kind, dtype):
    data = batches(4, device)
    first, second = (
        offload(Net(depth=1, seed=seed), device, tmp_path, placement, sgd(kind), dtype)
        for seed, placement in enumerate(("ram", "all-swap"))
    )
    train(*first, data[:2])
    fastoffload.save_checkpoint(tmp_path / "saved", *first)
    fastoffload.load_checkpoint(tmp_path / "saved", *second)
    for pair in (first, second):
        train(*pair, data[2:])
    assert_same_bits(weights_of(second[0]), weights_of(first[0]))


@pytest.mark.parametrize("kind", ["plain", "dampened"])
def test_its_state_dict_goes_to_stock_and_comes_back(device, tmp_path, kind):
    source, data = Net(depth=1), batches(3, device)
    reference, visitor = stock(source, device, sgd(kind)), stock(source, device, sgd(kind))
    pair = offload(source, device, tmp_path, "ram", sgd(kind))
    train(*reference, data)
    train(*visitor, data[:1])
    for giver, taker, batch in ((visitor, pair, data[1]), (pair, visitor, data[2])):
        for given, taken in zip(giver, taker, strict=True):
            taken.load_state_dict(copy.deepcopy(given.state_dict()))
        train(*taker, [batch])
    assert_follows(visitor, reference)


def test_a_schedule_may_turn_momentum_on_and_off(device, tmp_path):
    source, data = Net(depth=1), batches(5, device)
    plain = sgd("plain")
    pairs = offload(source, device, tmp_path, "ram", plain), stock(source, device, plain)
    for pair in pairs:
        for momentum, batch in zip((0, 0.5, 0.9, 0, 0.9), data, strict=True):
            pair[1].param_groups[0].update(momentum=momentum, dampening=0.3)
            train(*pair, [batch])
    assert_follows(*pairs)


def test_a_checkpoint_brings_its_momentum_to_an_optimizer_without(device, tmp_path):
    source, data = Net(depth=1), batches(3, device)
    first, second, third = (
        offload(source, device, tmp_path, "ram", sgd(kind))
        for kind in ("dampened", "plain", "plain")
    )
    train(*first, data[:2])
    fastoffload.save_checkpoint(tmp_path / "saved", *first)
    fastoffload.load_checkpoint(tmp_path / "saved", *second)
    for given, taken in zip(first, third, strict=True):
        taken.load_state_dict(copy.deepcopy(given.state_dict()))
    for pair in (first, second, third):
        train(*pair, data[2:])
        assert_same_bits(weights_of(pair[0]), weights_of(first[0]))


def test_trainer_takes_it_by_name(device, tmp_path):
    theirs, ours = both(tiny_gpt2, device, tmp_path, optim="sgd", learning_rate=0.1, max_steps=3)
    train_alike(theirs, ours)
    torch.testing.assert_close(
        weights_of(ours.model), weights_of(theirs.model), rtol=1e-5, atol=1e-6
    )
