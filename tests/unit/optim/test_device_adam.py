"""An update on the device gives the bits of one in RAM."""

import pytest
import torch
from torch import nn

import fastoffload
from fastoffload._store.masters import LOW_KEYS
from support import Net, adamw, batches, offload, train

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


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


def awkward(count, generator, dtype, *, finite):
    """Magnitudes from subnormal to large, and zeros of both signs."""
    exponents = torch.randint(-45, 4, (count,), generator=generator)
    values = torch.randn(count, generator=generator) * 10.0**exponents
    values[::2] = torch.randn(count, generator=generator)[::2] * 0.05
    values[:4] = torch.tensor([0.0, -0.0, 6.1e-5, -6e-8])
    if not finite:
        values[[100, 200, 300]] = torch.tensor([float("inf"), -float("inf"), float("nan")])
    return values.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("moments", ["fp32", "8bit"])
@pytest.mark.parametrize(
    "make",
    [adamw, lambda m: torch.optim.Adam(m.parameters(), 3e-3, weight_decay=0.01, maximize=True)],
    ids=["adamw", "adam"],
)
@pytest.mark.filterwarnings("ignore:fastoffload. small fp16 gradients")
def test_awkward_values_give_the_same_bits(device, tmp_path, dtype, moments, make):
    results = []
    for placement in ("ram", "device-state"):
        generator = torch.Generator().manual_seed(3)
        source = nn.ParameterList(
            awkward(count, generator, torch.float32, finite=True) for count in (12_345, 8192, 333)
        )
        model, optimizer = offload(
            source, device, tmp_path, placement, make, dtype, moments=moments
        )
        for step in range(6):
            for param in model:
                finite = step < 4 or dtype == torch.float16  # fp16 would skip the step.
                param.grad = awkward(len(param), generator, dtype, finite=finite).to(device)
                if step == 2 and dtype in LOW_KEYS:  # A zero must not borrow from its sign.
                    param.data[:4] = torch.tensor([0.0, -0.0, -0.0, 0.0])
                    optimizer.state[param][LOW_KEYS[dtype]][:4] = -5
            optimizer.step()
        results.append(all_bits(model, optimizer))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("moments", ["fp32", "8bit"])
def test_training_gives_the_same_bits(device, tmp_path, moments):
    runs = {}
    for placement in ("ram", "device", "device-state"):
        model, optimizer = offload(
            Net(), device, tmp_path, placement, dtype=torch.bfloat16, moments=moments
        )
        log = train(model, optimizer, batches(6, device), accumulate=2)
        runs[placement] = log, all_bits(model, optimizer)
        torch.testing.assert_close(runs[placement], runs["ram"], rtol=0, atol=0)


def updated_in_chunks(device, tmp_path, placement, dtype, moments):
    """Three steps of tensors that span several pieces."""
    generator = torch.Generator().manual_seed(3)
    counts = [70_000, (1 << 19), 2 * (1 << 19) + 77, 333, (1 << 19) + 64, 5000, 9000]
    source = nn.ParameterList(torch.randn(count, generator=generator) for count in counts)
    model, optimizer = offload(source, device, tmp_path, placement, dtype=dtype, moments=moments)
    for _ in range(3):
        for param in model:
            param.grad = torch.randn(len(param), generator=generator).to(device, dtype)
        optimizer.step()
    return all_bits(model, optimizer)


@pytest.mark.parametrize(
    ("placement", "dtype", "moments"),
    [
        ("device-state", torch.float16, "8bit"),
        ("device-state", torch.float32, "fp32"),
        ("device", torch.bfloat16, "fp32"),
        ("device", torch.bfloat16, "8bit"),
    ],
)
@pytest.mark.filterwarnings("ignore:fastoffload. small fp16 gradients")
def test_tensors_of_several_chunks_give_the_same_bits(device, tmp_path, placement, dtype, moments):
    expected = updated_in_chunks(device, tmp_path, "all-swap", dtype, moments)
    actual = updated_in_chunks(device, tmp_path, placement, dtype, moments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_bad_betas_are_refused(device, tmp_path):
    model, optimizer = offload(Net(), device, tmp_path, "device-state")
    optimizer.param_groups[0]["betas"] = (0.9, 1.0)
    with pytest.raises(fastoffload.ConfigError, match=r"betas=\(0.9, 1\)"):
        train(model, optimizer, batches(1, device))
    optimizer.param_groups[0]["betas"] = (0.9, 0.99)
    optimizer.step()
    assert all(state["step"] == 1 for state in optimizer.state.values())
