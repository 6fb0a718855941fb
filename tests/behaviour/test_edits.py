"""An edit of a 16-bit weight reaches its master, and one that is undone leaves no trace."""

import math
import warnings

import pytest
import torch
from safetensors.torch import load_file

import fastoffload
from fastoffload._store import masters
from support import PLACEMENTS, Net, adamw, assert_same_bits, batches, offload, train
from support.launch import launch
from support.mixed_precision import CLIP, SCALE, PlainMixedPrecision, masters_of

PRUNED = 1 / 64

pytestmark = pytest.mark.filterwarnings("error:.*put back")
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


@pytest.fixture(autouse=True)
def _several_pieces(monkeypatch):
    monkeypatch.setattr(masters, "_PIECE_COUNT", 1003)


def trained(device, swap_dir, placement="part-swap", dtype=torch.bfloat16):
    model, optimizer = offload(
        Net(), device, swap_dir, placement, dtype=dtype, initial_loss_scale=SCALE
    )
    train(model, optimizer, batches(1, device))
    return model, optimizer


def prune(model):
    for param in model.parameters():
        param.data.view(-1)[::3] = PRUNED


def perturb_and_put_back(model, times=1, meanwhile=lambda: None):
    kept = [param.data.clone() for param in model.parameters()]
    for _ in range(times):
        for param in model.parameters():
            param.data.view(-1)[::2].add_(0.125)
    meanwhile()
    for param, values in zip(model.parameters(), kept, strict=True):
        param.data = values


def pruned(expected, model):
    """The masters of `model`, changed in place as `prune` is about to change them."""
    for master, param in zip(expected, model.parameters(), strict=True):
        master.view(-1)[::3][param.detach().cpu().view(-1)[::3] != PRUNED] = PRUNED
    return expected


@pytest.mark.parametrize("placement", PLACEMENTS)
@each_dtype
def test_edits_between_steps_match_plain_torch(dtype, placement, device, tmp_path):
    plain = PlainMixedPrecision(Net(), dtype, device)
    model, optimizer = offload(
        Net(), device, tmp_path, placement, dtype=dtype, initial_loss_scale=SCALE
    )
    for step, batch in enumerate(batches(3, device)):
        plain.step([batch])
        train(model, optimizer, [batch], clip=CLIP)
        assert_same_bits(masters_of(model, optimizer), plain.masters)
        if step == 1:
            plain.masters = pruned(plain.masters, plain.model)
            prune(plain.model)
            prune(model)
        perturb_and_put_back(model, meanwhile=lambda batch=batch: model(batch))


@pytest.mark.parametrize("times", [1, 12])
def test_a_weight_comes_back_from_any_number_of_edits(times, device, tmp_path):
    model, optimizer = trained(device, tmp_path)
    prune(model)
    before = masters_of(model, optimizer)
    assert not torch.equal(before[0], before[0].bfloat16().float())
    perturb_and_put_back(model, times, meanwhile=lambda: masters_of(model, optimizer))
    assert_same_bits(masters_of(model, optimizer), before)


def test_many_edits_that_stay_all_reach_the_master(device, tmp_path):
    model, optimizer = trained(device, tmp_path)
    expected = optimizer.master_weight(model.embed.weight)
    for row in range(12):
        model.embed.weight.data[row] = expected[row] = 4 + row
    assert_same_bits(optimizer.master_weight(model.embed.weight), expected)


def test_the_edits_of_a_weight_without_a_gradient_end_with_the_step_too(tmp_path):
    cpu = torch.device("cpu")
    model, optimizer = trained(cpu, tmp_path)
    prune(model)
    train(model, optimizer, batches(1, cpu), loss_of=lambda m, batch: m(batch, skip=[0]))
    engine = optimizer._engine
    assert not any(map(engine.edits.are_open, engine.records))


def through_the_state(model, optimizer, directory):
    lows = [optimizer.state[param]["master_low_bf16"].cpu() for param in model.parameters()]
    return [masters.join(p.cpu(), low) for p, low in zip(model.parameters(), lows, strict=True)]


def through_a_checkpoint(model, optimizer, directory):
    fastoffload.save_checkpoint(directory / "saved", model, optimizer)
    other = trained(torch.device("cpu"), directory)
    fastoffload.load_checkpoint(directory / "saved", *other)
    return masters_of(*other)


def through_an_export(model, optimizer, directory):
    fastoffload.export_fp32(directory / "fp32", model)
    saved = load_file(directory / "fp32" / "model.safetensors")
    return [saved[name] for name, _ in model.named_parameters()]


def through_preparing_again(model, optimizer, directory):
    device, config = optimizer._engine.device, fastoffload.Config(verbose=False)
    return masters_of(*fastoffload.prepare(model, adamw(model), config, device=device))


@pytest.mark.parametrize("placement", ["ram", "all-swap"])
@pytest.mark.parametrize(
    "look", [through_the_state, through_a_checkpoint, through_an_export, through_preparing_again]
)
def test_an_edit_shows_wherever_the_master_does(look, placement, device, tmp_path):
    model, optimizer = trained(device, tmp_path, placement)
    expected = pruned(masters_of(model, optimizer), model)
    prune(model)
    assert_same_bits(look(model, optimizer, tmp_path), expected)


@pytest.mark.parametrize("placement", ["ram", "all-swap"])
def test_an_edit_does_not_outlive_a_load(placement, device, tmp_path):
    model, optimizer = trained(device, tmp_path, placement)
    expected = masters_of(model, optimizer)
    fastoffload.save_checkpoint(tmp_path / "saved", model, optimizer)
    prune(model)
    fastoffload.load_checkpoint(tmp_path / "saved", model, optimizer)
    assert_same_bits(masters_of(model, optimizer), expected)


def test_an_update_in_backward_sees_an_edit(device, tmp_path):
    results = []
    for early in (False, True):
        pair = offload(Net(), device, tmp_path, dtype=torch.bfloat16, update_in_backward=early)
        train(*pair, batches(3, device), clip=math.inf, after_step=lambda model, _: prune(model))
        results.append(masters_of(*pair))
    assert_same_bits(*results)


@pytest.mark.parametrize("placement", ["ram", "all-swap"])
@pytest.mark.parametrize("look", [through_a_checkpoint, through_an_export])
def test_saving_swapped_in_weights_keeps_the_masters(look, placement, device, tmp_path):
    model, optimizer = trained(device, tmp_path, placement)
    before = masters_of(model, optimizer)
    perturb_and_put_back(model, 1, lambda: look(model, optimizer, tmp_path))
    assert_same_bits(masters_of(model, optimizer), before)


def test_a_weight_that_comes_back_after_its_low_half_was_read_is_reported(device, tmp_path):
    model, optimizer = trained(device, tmp_path)
    with pytest.warns(UserWarning, match="embed.weight was changed and put back.*low_bf16"):
        perturb_and_put_back(model, 1, lambda: through_the_state(model, optimizer, tmp_path))


@pytest.mark.parametrize("placement", ["ram", "part-swap", "all-swap"])
@each_dtype
def test_the_low_half_may_be_put_back_too(dtype, placement, device, tmp_path):
    model, optimizer = trained(device, tmp_path, placement, dtype)
    param = model.embed.weight
    master = optimizer.master_weight(param)
    assert not torch.equal(master, master.to(dtype).float())
    param.data.clamp_(-100, 100)  # An edit that changes nothing.
    arrays = param.data, optimizer.state[param][masters.LOW_KEYS[dtype]]
    kept = [each.clone() for each in arrays]
    param.data.add_(1)
    for each, values in zip(arrays, kept, strict=True):
        each.copy_(values)
    assert_same_bits(optimizer.master_weight(param), master)


def swaps_on_every_rank(swap_dir):
    warnings.filterwarnings("error", ".*put back")
    cpu, results = torch.device("cpu"), []
    for after_step in (None, lambda model, _: perturb_and_put_back(model)):
        model, optimizer = trained(cpu, swap_dir)
        train(model, optimizer, batches(2, cpu), after_step=after_step)
        results.append(masters_of(model, optimizer))
    assert_same_bits(*results)


def test_ranks_keep_the_masters_of_weights_that_come_back(tmp_path):
    launch(swaps_on_every_rank, 2, tmp_path)
