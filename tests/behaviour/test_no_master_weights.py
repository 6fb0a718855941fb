"""master_weights=False: steps and edits that are rounded at random, and the ways in and out."""

import copy

import pytest
import torch
from torch import nn

import fastoffload
from fastoffload import _native
from fastoffload._store import masters
from support import CPU, PLACEMENTS, Net, assert_same_bits, batches, offload, train
from support.checkpoints import whole_state

COUNT = (1 << 15) + 37
SMALL = {"moments": "4bit", "master_weights": False}
OPTIMIZERS = {
    "adam": (lambda params: torch.optim.AdamW(params, 1e-5), "fp32"),
    "adam-8bit": (lambda params: torch.optim.AdamW(params, 1e-5), "8bit"),
    "adam-4bit": (lambda params: torch.optim.AdamW(params, 1e-5), "4bit"),
    "sgd": (lambda params: torch.optim.SGD(params, 1e-5), "fp32"),
    "sgd-momentum": (lambda params: torch.optim.SGD(params, 1e-5, 0.9), "fp32"),
    "lion": (lambda params: fastoffload.Lion(params, 1e-5), "fp32"),
}
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def one_tensor(values, make=torch.optim.SGD, dtype=None, **settings):
    model = nn.ParameterList([values.clone()])
    config = fastoffload.Config(
        master_weights=False, initial_loss_scale=1, verbose=False, **settings
    )
    _, optimizer = fastoffload.prepare(
        model, make(model.parameters()), config, dtype=dtype, device=CPU
    )
    optimizer.scale(torch.ones(()))  # Or fp16 warns that nothing is scaled.
    return model[0], optimizer


def step(param, optimizer, grad):
    param.grad = grad.to(param.dtype)
    optimizer.step()


def assert_rounded_at_random(stored, exact, dtype):
    """To a neighbour, and upward as often as the distance says, at short distances too."""
    stored, exact, near = stored.double(), exact.double(), exact.to(dtype)
    down, up = (near.nextafter(torch.full_like(near, end)) for end in (-torch.inf, torch.inf))
    below = torch.where(near <= exact, near, down).double()
    above = torch.where(near <= exact, up, near).double()
    assert ((stored == below) | (stored == above)).all()
    odds = (exact - below) / (above - below)
    for group in (odds < 0.02, (odds >= 0.02) & (odds < 0.5), odds >= 0.5):
        deviation = (odds * (1 - odds))[group].sum().sqrt()
        assert ((stored == above)[group].sum() - odds[group].sum()).abs() <= 4 * deviation


@each_dtype
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_the_fp32_one_rounded_at_random(name, dtype):
    torch.manual_seed(0)
    make, moments = OPTIMIZERS[name]
    values = (torch.randn(COUNT) * 10 ** torch.empty(COUNT).uniform_(-7, 0)).to(dtype)
    grad = torch.randn(COUNT).to(dtype)
    param, optimizer = one_tensor(values, make, moments=moments)
    twin = nn.Parameter(values.float())
    step(param, optimizer, grad)
    step(twin, make([twin]), grad)
    clear = (twin - twin.to(dtype)).abs() > 1e-6 * (twin.abs() + 1e-5)  # Of fp32's own rounding.
    assert clear.float().mean() > 0.8
    assert_rounded_at_random(param.detach()[clear], twin.detach()[clear], dtype)
    assert not any("low" in key for key in optimizer.state[param])


@each_dtype
def test_steps_far_below_the_last_place_add_up_as_independent_draws_do(dtype):
    place, steps, odds = torch.finfo(dtype).eps, 500, 1 / 128
    make = lambda params: torch.optim.SGD(params, place * odds)  # noqa: E731
    param, optimizer = one_tensor(torch.ones(8192, dtype=dtype), make)
    for _ in range(steps):
        step(param, optimizer, -torch.ones(8192))
    moved = (param.detach().double() - 1) / place
    assert moved.mean().item() == pytest.approx(steps * odds, rel=0.02)
    assert moved.var().item() == pytest.approx(steps * odds * (1 - odds), rel=0.15)


@each_dtype
@pytest.mark.parametrize("name", ["adam-4bit", "sgd"])
def test_a_weight_that_takes_no_step_keeps_its_bits(name, dtype):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    make, moments = OPTIMIZERS[name]
    param, optimizer = one_tensor(values, make, moments=moments)
    optimizer.param_groups[0]["weight_decay"] = 0
    step(param, optimizer, torch.zeros(len(values)))
    assert torch.equal(param.isnan(), values.isnan())
    assert_same_bits(param.detach()[~values.isnan()], values[~values.isnan()])


@each_dtype
def test_placement_and_instruction_set_change_no_bit(dtype, device, tmp_path):
    def run(placement, **settings):
        start = Net(vocabulary=12_001, depth=1)  # Two chunks, and a last block that is partial.
        settings |= {"dtype": dtype, "initial_loss_scale": 256, **SMALL}
        model, optimizer = offload(start, device, tmp_path, placement, **settings)
        train(model, optimizer, batches(2, device))
        return whole_state(model, optimizer)

    expected, isas = run("ram", isa="portable", threads=1), _native.supported_isas()
    for index, placement in enumerate(PLACEMENTS):
        assert_same_bits(run(placement, isa=isas[index % len(isas)]), expected)


@each_dtype
def test_a_parameter_loaded_in_fp32_shows_fp32_and_keeps_small_edits_on_average(dtype):
    torch.manual_seed(0)
    values = torch.randn(COUNT)
    param, optimizer = one_tensor(values, dtype=dtype)
    assert_same_bits(param.detach().clone(), rounded := values.to(dtype).float())
    assert_same_bits(optimizer.master_weight(param), rounded)
    param.data.mul_(1 - 1e-4)
    assert_rounded_at_random(edited := param.detach().clone(), rounded * (1 - 1e-4), dtype)
    param.data.copy_(values)
    assert_rounded_at_random(param.detach().clone(), values, dtype)
    param.data = edited.clone()
    assert_same_bits(param.detach().clone(), edited)


@each_dtype
def test_a_parameter_loaded_in_16_bits_is_edited_as_in_torch(dtype):
    torch.manual_seed(0)
    values = torch.randn(COUNT).to(dtype)
    param, _ = one_tensor(values)
    for each in (param.data, values):
        each.mul_(0.9)[5:50].add_(0.01)
    assert_same_bits(param.detach().clone(), values)


@each_dtype
def test_an_assignment_keeps_every_16_bit_value_and_rounds_alike_on_every_device(dtype, device):
    torch.manual_seed(0)
    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    every = every[~every.isnan()]
    finer = torch.randn(COUNT) * 10 ** torch.empty(COUNT).uniform_(-9, 3)
    values = torch.cat([every.float(), finer])
    here, there = (torch.empty(len(values), dtype=dtype, device=d) for d in (CPU, device))
    masters.assign(values, here)
    masters.assign(values.to(device), there)
    assert_same_bits(there.cpu(), here)
    assert_same_bits(here[: len(every)], every)
    assert_rounded_at_random(here[len(every) :], finer, dtype)


def test_only_trained_weights_are_rounded_and_a_thawed_one_keeps_its_master(tmp_path):
    start = Net()
    start.layers[0].requires_grad_(False)
    model, optimizer = offload(start, CPU, tmp_path, dtype=torch.bfloat16, **SMALL)
    train(model, optimizer, batches(2, CPU))
    assert_same_bits(
        {name: value.clone() for name, value in model.layers[0].state_dict().items()},
        dict(start.layers[0].state_dict()),
    )
    model.layers[0].requires_grad_(True)
    train(model, optimizer, batches(2, CPU))
    shown = {name: value.clone() for name, value in model.state_dict().items()}
    for name, value in shown.items():
        assert value.dtype == torch.float32
        assert torch.equal(value, value.bfloat16().float()) != name.startswith("layers.0."), name
    assert_same_bits(dict(fastoffload.release(model).state_dict()), shown)


def test_the_state_takes_5_6_bytes():
    _, optimizer = one_tensor(torch.zeros(1 << 20).bfloat16(), torch.optim.AdamW, moments="4bit")
    (record,) = optimizer._engine.store.records
    assert sum(map(record.spec.nbytes, record.spec.arrays)) == (2 + 2 + 1.5 + 4 / 64) * (1 << 20)


@pytest.mark.parametrize("loaded", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", ["checkpoint", "state-dict"])
def test_each_setting_resumes_under_each(loaded, way, tmp_path):
    def start(master_weights, seed=0):
        settings = {"dtype": torch.bfloat16, "moments": "4bit", "master_weights": master_weights}
        return offload(Net(depth=1, seed=seed).to(loaded), CPU, tmp_path, "all-swap", **settings)

    def resumed(master_weights):
        model, optimizer = start(master_weights, seed=1)
        if way == "checkpoint":
            fastoffload.load_checkpoint(tmp_path / "saved", model, optimizer)
        else:
            model.load_state_dict(dicts[0])
            optimizer.load_state_dict(dicts[1])
        return model, optimizer

    def weights(model, optimizer):
        return torch.cat([optimizer.master_weight(p).view(-1) for p in model.parameters()])

    for master_weights in (True, False):
        saved = start(master_weights)
        train(*saved, batches(2, CPU))
        fastoffload.save_checkpoint(tmp_path / "saved", *saved)
        dicts = [copy.deepcopy(each.state_dict()) for each in saved]
        same, other = resumed(master_weights), resumed(not master_weights)
        error = torch.finfo(torch.bfloat16).eps * master_weights
        torch.testing.assert_close(weights(*other), weights(*saved), rtol=error, atol=0)
        before, after = whole_state(*saved), whole_state(*other)
        keys = [key for key in before if "/" in key and "low" not in key]
        assert_same_bits({key: after[key] for key in keys}, {key: before[key] for key in keys})
        for pair in (saved, same, other):
            train(*pair, batches(2, CPU))
        assert_same_bits(whole_state(*same), whole_state(*saved))
