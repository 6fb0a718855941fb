"""8-bit moments: the format, its rounding, and the ways in and out of it."""

import copy
import math

import pytest
import torch
from torch import nn

import fastoffload
from fastoffload import _native
from fastoffload._store import moments
from support import (
    CPU,
    PLACEMENTS,
    Net,
    arguments,
    assert_same_bits,
    batches,
    logged,
    offload,
    tiny_gpt2,
    token_dataset,
    train,
)
from support.checkpoints import state_of

COUNT = 8192 + 37
LEVEL = 1 / 8  # The widest gap between neighbouring levels, as a share of the lower.


def one_tensor(**adam):
    model = nn.ParameterList([torch.zeros(COUNT)])
    config = fastoffload.Config(moments="8bit", verbose=False)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, **adam)
    return model[0], fastoffload.prepare(model, optimizer, config, device=CPU)[1]


def step(param, optimizer, grad):
    param.grad = grad.clone()
    optimizer.step()


def decoded(state):
    plain = {key: torch.empty(state["exp_avg_8bit"].shape) for key in moments.keys_of("adam")}
    packed = [state[key].reshape(-1) for key in moments.keys_of("adam_8bit")]
    moments.unpack(packed, [each.view(-1) for each in plain.values()])
    return plain


def test_each_step_is_adamw_from_the_stored_moments_rounded_by_one_level():
    torch.manual_seed(0)
    param, optimizer = one_tensor()
    step(param, optimizer, torch.randn(COUNT))
    for count in range(1, 5):
        twin = nn.Parameter(param.detach().clone())
        stock = torch.optim.AdamW([twin], weight_decay=0)
        stock.state[twin] = {"step": torch.tensor(float(count)), **decoded(optimizer.state[param])}
        grad = torch.randn(COUNT)
        step(twin, stock, grad)
        step(param, optimizer, grad)
        torch.testing.assert_close(param, twin, rtol=1e-6, atol=1e-9)
        for key, window in (("exp_avg", 2**-15), ("exp_avg_sq", 2**-31)):
            exact = stock.state[twin][key]
            below_window = exact.abs().max().item() * window
            stored = decoded(optimizer.state[param])[key]
            torch.testing.assert_close(stored, exact, rtol=LEVEL, atol=below_window)


def test_the_second_moment_keeps_decaying_though_a_step_is_far_below_a_level():
    torch.manual_seed(0)
    param, optimizer = one_tensor()
    step(param, optimizer, torch.rand(COUNT) + 1)
    before = decoded(optimizer.state[param])["exp_avg_sq"]
    for _ in range(1500):
        step(param, optimizer, torch.zeros(COUNT))
    ratio = decoded(optimizer.state[param])["exp_avg_sq"] / before / 0.999**1500
    assert ratio.mean().item() == pytest.approx(1, abs=0.02)
    assert ratio.std() < 0.4  # 17 levels down, at random: that of a Poisson count is 0.37.


def test_an_outlier_never_gives_its_neighbours_a_huge_step():
    torch.manual_seed(0)
    param, optimizer = one_tensor(lr=1.0, eps=1e-30)
    sizes = 10 ** torch.empty(COUNT).uniform_(-12, 2)
    for count in range(60):
        before = param.detach().clone()
        step(param, optimizer, torch.randn(COUNT) * sizes * (count < 50))
        assert (param - before).abs().max() < 1.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_placement_and_instruction_set_change_no_bit(dtype, device, tmp_path):
    def run(placement, **settings):
        start = Net(vocabulary=12_001, depth=1)  # Two chunks, and a last block that is partial.
        settings |= {"dtype": dtype, "moments": "8bit", "initial_loss_scale": 256}
        model, optimizer = offload(start, device, tmp_path, placement, **settings)
        train(model, optimizer, batches(3, device))
        state = optimizer.state_dict()["state"].values()
        return [{key: value.cpu() for key, value in each.items()} for each in state]

    expected = run("ram", isa="portable", threads=1)
    assert "scales_8bit" in expected[0]
    assert "exp_avg" in expected[1]  # A small tensor.
    isas = _native.supported_isas()
    for index, placement in enumerate(PLACEMENTS):
        assert_same_bits(run(placement, isa=isas[index % len(isas)]), expected)


def test_a_gradient_that_is_not_finite_spreads_as_in_torch():
    param, optimizer = one_tensor()
    grad = torch.ones(COUNT)
    grad[70], grad[200] = math.nan, math.inf
    step(param, optimizer, grad)
    step(param, optimizer, torch.ones(COUNT))
    assert param.isnan().nonzero().flatten().tolist() == [70, 200]


@pytest.mark.parametrize("order", [("fp32", "8bit"), ("8bit", "fp32"), ("8bit", "8bit")], ids=str)
def test_state_loads_under_either_setting(order, device, tmp_path):
    pairs = [offload(Net(), device, tmp_path, "all-swap", moments=each) for each in order]
    train(*pairs[0], batches(3, device))
    pairs[1][1].load_state_dict(copy.deepcopy(pairs[0][1].state_dict()))
    states = [optimizer.state[model.embed.weight] for model, optimizer in pairs]
    saved, loaded = (
        decoded(state)
        if "scales_8bit" in state
        else {k: state[k].cpu() for k in moments.keys_of("adam")}
        for state in states
    )
    if order[0] == "8bit":
        assert_same_bits(loaded, saved)
    for key, value in saved.items():
        floor = value.abs().max().item() * 2**-15
        torch.testing.assert_close(loaded[key], value, rtol=LEVEL / 2, atol=floor)
    assert ("scales_8bit" in states[1]) == (order[1] == "8bit") != ("exp_avg" in states[1])


def test_trainers_8bit_names_need_no_other_package_and_resume_exactly(tmp_path):
    def run(resume=None, **overrides):
        args = arguments(tmp_path, CPU, bf16=True, max_steps=6, **overrides)
        trainer = fastoffload.Trainer(tiny_gpt2(), args, train_dataset=token_dataset())
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    small = run(optim="adamw_8bit", save_strategy="steps", save_steps=3)
    assert "scales_8bit" in small.optimizer.state[small.model.lm_head.weight]
    assert logged(small, "loss") == pytest.approx(logged(run(), "loss"), rel=2e-3)
    for optim in ("paged_adamw_8bit", "adamw_torch_8bit"):
        resumed = run(str(tmp_path / "checkpoint-3"), optim=optim)
        assert_same_bits(state_of(resumed), state_of(small))
