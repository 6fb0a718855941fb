"""8-bit and 4-bit moments: the formats, their rounding, and the ways in and out of them."""

import copy
import math

import pytest
import torch
from torch import nn

import fastoffload
from fastoffload import _native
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
FORMATS = ("fp32", "8bit", "4bit")
each_format = pytest.mark.parametrize("bits", FORMATS[1:])


def one_tensor(bits, **adam):
    model = nn.ParameterList([torch.zeros(COUNT)])
    config = fastoffload.Config(moments=bits, verbose=False)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, **adam)
    return model[0], fastoffload.prepare(model, optimizer, config, device=CPU)[1]


def step(param, optimizer, grad):
    param.grad = grad.clone()
    optimizer.step()


def decoded(state):
    """The moments in fp32, by the C header's description."""
    if "exp_avg" in state:
        return {key: state[key].cpu().clone() for key in ("exp_avg", "exp_avg_sq")}
    bits = "4bit" if "scales_4bit" in state else "8bit"
    shape = state["exp_avg_sq_8bit"].shape
    first, second, scales = (
        state[key].cpu().clone().view(-1).long()
        for key in (f"exp_avg_{bits}", "exp_avg_sq_8bit", f"scales_{bits}")
    )
    index = torch.arange(len(second))
    high, low = scales[index // 64] // 65536, scales[index // 64] % 65536

    def value(level):
        return torch.ldexp(level % 8 / 8 + (level >= 8), (level // 8).clamp(min=1) - 127)

    if bits == "8bit":
        m = value(low + first % 128) * (first % 128 > 0) * torch.where(first < 128, 1, -1)
    else:
        code = first[index // 2] // 16 ** (index % 2) % 16
        bound = low.short().view(torch.bfloat16).float()
        root = 2.0 ** ((high + second) // 8 // 2 - 63)
        m = torch.where(code < 8, code, code - 16) * bound / 7 * root
    return {"exp_avg": m.view(shape), "exp_avg_sq": value(high + second).view(shape)}


def assert_within_levels(stored, exact, bits, levels):
    """A 4-bit level is a seventh of the largest step in a block, by roots within 2x of the true."""
    for key, window in (("exp_avg", 2**-15), ("exp_avg_sq", 2**-31)):
        most = levels * LEVEL * exact[key].abs() + window * exact[key].abs().max()
        if (key, bits) == ("exp_avg", "4bit"):
            root = stored["exp_avg_sq"].sqrt().view(-1)
            steps = (exact[key].view(-1) / root).abs().nan_to_num().split(64)
            largest = torch.cat([each.max().expand(len(each)) for each in steps])
            most = (levels * 2.02 / 7 * largest * root).view_as(most)
        assert ((stored[key] - exact[key]).abs() <= most).all(), key


@each_format
def test_each_step_is_adamw_from_the_stored_moments_rounded_by_one_level(bits):
    torch.manual_seed(0)
    param, optimizer = one_tensor(bits)
    sizes = 10 ** torch.empty(COUNT).uniform_(-3, 0)
    step(param, optimizer, torch.randn(COUNT) * sizes)
    for count in range(1, 5):
        twin = nn.Parameter(param.detach().clone())
        stock = torch.optim.AdamW([twin], weight_decay=0)
        stock.state[twin] = {"step": torch.tensor(float(count)), **decoded(optimizer.state[param])}
        grad = torch.randn(COUNT) * sizes
        step(twin, stock, grad)
        step(param, optimizer, grad)
        torch.testing.assert_close(param, twin, rtol=1e-6, atol=1e-9)
        assert_within_levels(decoded(optimizer.state[param]), stock.state[twin], bits, 1)


@each_format
def test_many_steps_go_where_adamw_goes(bits):
    torch.manual_seed(0)
    param, optimizer = one_tensor(bits)
    twin = nn.Parameter(torch.zeros(COUNT))
    stock = torch.optim.AdamW([twin], weight_decay=0)
    sizes, drift = 10 ** torch.empty(COUNT).uniform_(-3, 0), 0.2 * torch.randn(COUNT)
    for _ in range(200):
        step(twin, stock, grad := (torch.randn(COUNT) + drift) * sizes)
        step(param, optimizer, grad)
    ours, theirs = param.detach().clone(), twin.detach()
    assert (ours @ theirs / theirs.square().sum()).item() == pytest.approx(1, abs=0.02)
    assert (ours - theirs).norm() < 0.25 * theirs.norm()


@each_format
def test_the_second_moment_keeps_decaying_though_a_step_is_far_below_a_level(bits):
    torch.manual_seed(0)
    param, optimizer = one_tensor(bits)
    step(param, optimizer, torch.rand(COUNT) + 1)
    before = decoded(optimizer.state[param])["exp_avg_sq"]
    for _ in range(1500):
        step(param, optimizer, torch.zeros(COUNT))
    ratio = decoded(optimizer.state[param])["exp_avg_sq"] / before / 0.999**1500
    assert ratio.mean().item() == pytest.approx(1, abs=0.02)
    assert ratio.std() < 0.4  # 17 levels down, at random: that of a Poisson count is 0.37.


@each_format
def test_an_outlier_never_gives_its_neighbours_a_huge_step(bits):
    torch.manual_seed(0)
    param, optimizer = one_tensor(bits, lr=1.0, eps=1e-30)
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


@each_format
def test_a_gradient_that_is_not_finite_spreads_as_in_torch(bits):
    param, optimizer = one_tensor(bits)
    grad = torch.ones(COUNT)
    grad[70], grad[200] = math.nan, math.inf
    step(param, optimizer, grad)
    step(param, optimizer, torch.ones(COUNT))
    assert param.isnan().nonzero().flatten().tolist() == [70, 200]


@pytest.mark.parametrize("way", ["checkpoint", "state-dict"])
@pytest.mark.parametrize("first", FORMATS)
def test_state_loads_under_every_setting(first, way, device, tmp_path):
    def start(bits):
        net = Net(width=47, depth=1)  # The last byte of a 4-bit moment is half used.
        return offload(net, device, tmp_path, "all-swap", moments=bits)

    model, optimizer = start(first)
    train(model, optimizer, batches(3, device))
    saved = decoded(optimizer.state[model.embed.weight])
    fastoffload.save_checkpoint(tmp_path / "saved", model, optimizer)
    for bits in FORMATS:
        other, others = start(bits)
        if way == "checkpoint":
            fastoffload.load_checkpoint(tmp_path / "saved", other, others)
        else:
            others.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        state = others.state[other.embed.weight]
        assert ("exp_avg" if bits == "fp32" else f"exp_avg_{bits}") in state
        assert len(state) == (3 if bits == "fp32" else 4)
        if bits in (first, "fp32"):
            torch.testing.assert_close(decoded(state), saved, rtol=3e-7, atol=0)
        assert_within_levels(decoded(state), saved, bits, 0.5)


@pytest.mark.parametrize(
    ("bits", "names"),
    [
        ("8bit", ["adamw_8bit", "paged_adamw_8bit", "adamw_torch_8bit"]),
        ("4bit", ["adamw_torch_4bit"] * 2),
    ],
)
def test_trainers_names_need_no_other_package_and_resume_exactly(bits, names, tmp_path):
    def run(resume=None, **overrides):
        args = arguments(tmp_path, CPU, bf16=True, max_steps=6, **overrides)
        trainer = fastoffload.Trainer(tiny_gpt2(), args, train_dataset=token_dataset())
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    small = run(optim=names[0], save_strategy="steps", save_steps=3)
    assert f"scales_{bits}" in small.optimizer.state[small.model.lm_head.weight]
    assert logged(small, "loss") == pytest.approx(logged(run(), "loss"), rel=2e-3)
    for optim in names[1:]:
        resumed = run(str(tmp_path / "checkpoint-3"), optim=optim)
        assert_same_bits(state_of(resumed), state_of(small))
