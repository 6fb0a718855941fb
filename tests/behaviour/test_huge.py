"""One tensor of more than 2^31 elements. It takes 14 GiB of RAM and 25 GiB of disk."""

import shutil

import pytest
import torch
from torch import nn

import fastoffload
from fastoffload import _native

PERIOD = 10_007  # A prime, so that an index that wraps at a power of two finds another value.
ROWS = 2**31 // PERIOD + 60
GIB = 1 << 30


class Weighted(nn.Module):
    """Every row has the same values, and gets the same gradient."""

    def __init__(self, row, count):
        super().__init__()
        self.weight = nn.Parameter(row.expand(count, -1).contiguous())

    def forward(self, gradient):
        self.weight.backward(gradient.expand(self.weight.shape))


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_element_is_updated_as_in_a_small_tensor(tmp_path):
    if _native.read_limits()[1] < 14 * GIB or shutil.disk_usage(tmp_path).free < 26 * GIB:
        pytest.skip("it needs 14 GiB of free RAM and 26 GiB of free disk")
    torch.manual_seed(0)
    row, *gradients = torch.randn(3, PERIOD).bfloat16()
    config = fastoffload.Config(
        swap_dir=tmp_path, host_memory="1GiB", gpu_memory="9GiB", activation_memory=0
    )
    model = Weighted(row, ROWS)
    assert model.weight.numel() > 2**31
    adam = torch.optim.AdamW(model.parameters(), lr=0.1)
    model, optimizer = fastoffload.prepare(model, adam, config, device="cpu")
    master = nn.Parameter(row.float())
    reference = torch.optim.AdamW([master], lr=0.1)
    for gradient in gradients:
        model(gradient)
        norm = optimizer.clip_grad_norm_(float("inf")).item()
        assert norm == pytest.approx(gradient.double().norm().item() * ROWS**0.5, rel=1e-6)
        optimizer.step()
        optimizer.zero_grad()
        master.grad = gradient.float()
        reference.step()

    state = optimizer.state[model.weight]
    arrays = model.weight.detach(), state["master_low_bf16"], state["exp_avg"], state["exp_avg_sq"]
    for array in arrays:
        first = array[0].clone()
        for start in range(0, ROWS, 4096):
            rows = array[start : start + 4096]
            assert torch.equal(rows, first.expand(rows.shape)), f"in the rows from {start}"
    high, low, exp_avg, exp_avg_sq = (array[-1].clone() for array in arrays)
    ours = (high.float().view(torch.int32) + low.int()).view(torch.float32)
    theirs = reference.state[master]
    torch.testing.assert_close(ours, master.detach(), rtol=1e-6, atol=1e-7)
    torch.testing.assert_close((exp_avg, exp_avg_sq), (theirs["exp_avg"], theirs["exp_avg_sq"]))
