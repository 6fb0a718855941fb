"""An update on the device gives the bits of one in RAM."""

import pytest
import torch

import fastoffload
from support import Net, batches, offload, train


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


def test_bad_betas_are_refused(device, tmp_path):
    model, optimizer = offload(Net(), device, tmp_path, "device-state")
    optimizer.param_groups[0]["betas"] = (0.9, 1.0)
    with pytest.raises(fastoffload.ConfigError, match=r"betas=\(0.9, 1\)"):
        train(model, optimizer, batches(1, device))
    optimizer.param_groups[0]["betas"] = (0.9, 0.99)
    optimizer.step()
    assert all(state["step"] == 1 for state in optimizer.state.values())
