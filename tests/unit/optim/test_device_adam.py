"""An update on the device gives the bits of one in RAM."""

import pytest
import torch

import fastoffload
from fastoffload._planning import planner
from fastoffload._planning.arrays import Array
from fastoffload._planning.layout import Tier
from support import Net, adamw, batches, offload, train
from support.budgets import _GPU_ACTIVATIONS as GPU_ACTIVATIONS


def bits(tensor):
    """A NaN's sign and payload are no part of the promise."""
    tensor = tensor.detach().cpu().clone().view(-1)
    if tensor.is_floating_point():
        tensor[tensor.isnan()] = float("nan")
    return tensor.view(torch.uint8)


def all_bits(model, optimizer):
    return {
        (name, key): bits(value)
        for name, param in model.named_parameters()
        for key, value in {"weight": param, **optimizer.state[param]}.items()
    }


@pytest.mark.parametrize("moments", ["fp32", "8bit"])
def test_training_gives_the_same_bits_and_spares_the_link(device, tmp_path, moments):
    runs = {}
    for placement in ("ram", "device", "device-state"):
        model, optimizer = offload(
            Net(), device, tmp_path, placement, dtype=torch.bfloat16, moments=moments
        )
        log = train(model, optimizer, batches(6, device), accumulate=2)
        runs[placement] = log, all_bits(model, optimizer)
        torch.testing.assert_close(runs[placement], runs["ram"], rtol=0, atol=0)
    assert optimizer.stats()["h2d_bytes"] == 0


def test_the_device_shares_an_update_whose_state_is_in_ram(device, monkeypatch):
    def run(**settings):
        model = Net(depth=64)
        config = fastoffload.Config(verbose=False, threads=1, activation_memory=room, **settings)
        model, optimizer = fastoffload.prepare(model, adamw(model), config, device=device)
        log = train(model, optimizer, batches(3, device))
        return optimizer._engine.store.plan, (log, all_bits(model, optimizer))

    monkeypatch.setattr(planner, "_STREAM_SHARE", 4)
    room = GPU_ACTIVATIONS * (device.type == "cuda")
    nbytes = sum(param.nbytes for param in Net(depth=64).parameters())
    plan, found = run(gpu_memory=room + 2 * nbytes)
    in_ram = {i for i, tiers in enumerate(plan.tiers) if tiers[Array.STATE_0] is Tier.HOST}
    assert 0 < len(in_ram & plan.updated_on_gpu) < len(in_ram)
    torch.testing.assert_close(found, run(gpu_memory=room + 100 * nbytes)[1], rtol=0, atol=0)


def test_bad_betas_are_refused(device, tmp_path):
    model, optimizer = offload(Net(), device, tmp_path, "device-state")
    optimizer.param_groups[0]["betas"] = (0.9, 1.0)
    with pytest.raises(fastoffload.ConfigError, match=r"betas=\(0.9, 1\)"):
        train(model, optimizer, batches(1, device))
    optimizer.param_groups[0]["betas"] = (0.9, 0.99)
    optimizer.step()
    assert all(state["step"] == 1 for state in optimizer.state.values())
