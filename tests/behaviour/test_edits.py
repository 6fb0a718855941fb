"""A model that was loaded in 16 bits shows 16 bits, and its edits still keep their fp32 master."""

import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fastoffload
from support import Net, adamw, assert_same_bits, batches, offload, train
from support.launch import launch
from support.mixed_precision import SCALE, masters_of

PRUNED = 1 / 64
CPU = torch.device("cpu")

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
each_placement = pytest.mark.parametrize("placement", ["ram", "all-swap", "device-state"])


def trained(device, swap_dir, placement="part-swap", dtype=torch.bfloat16):
    model, optimizer = offload(
        Net().to(dtype), device, swap_dir, placement, dtype=dtype, initial_loss_scale=SCALE
    )
    train(model, optimizer, batches(1, device))
    assert {param.dtype for param in model.parameters()} == {dtype}
    return model, optimizer


def prune(tensors):
    for tensor in tensors:
        tensor.data.view(-1)[::3] = PRUNED
    return tensors


def perturb_and_put_back(model, times=1, meanwhile=lambda: None):
    kept = [param.data.clone() for param in model.parameters()]
    for _ in range(times):
        for param in model.parameters():
            param.data.view(-1)[::2].add_(0.125)
    meanwhile()
    for param, values in zip(model.parameters(), kept, strict=True):
        param.data = values


@each_placement
@each_dtype
def test_an_edit_is_computed_on_the_master(dtype, placement, device, tmp_path):
    model, optimizer = trained(device, tmp_path, placement, dtype)
    expected = masters_of(model, optimizer)
    for tensors in (expected, [param.data for param in model.parameters()]):
        for _ in range(5):
            torch._foreach_mul_(tensors, 0.9999)
        tensors[0][3].add_(torch.full([48], 2**-14, dtype=dtype, device=tensors[0].device))
    torch.testing.assert_close(masters_of(model, optimizer), expected, rtol=1e-6, atol=2**-38)


@each_placement
@each_dtype
@pytest.mark.parametrize("times", [1, 12])
def test_a_weight_that_is_put_back_has_its_master_again(times, dtype, placement, device, tmp_path):
    model, optimizer = trained(device, tmp_path, placement, dtype)
    before = masters_of(model, optimizer)
    assert not torch.equal(before[0], before[0].to(dtype).float())
    for _ in range(3):  # With a copy of the perturbed weights within it, as in AWP.
        perturb_and_put_back(model, times, meanwhile=lambda: perturb_and_put_back(model))
        assert_same_bits(masters_of(model, optimizer), before)


def test_an_element_that_is_given_its_own_value_keeps_its_master(device, tmp_path):
    model, optimizer = trained(device, tmp_path)
    weight = model.embed.weight
    keep = weight.data > 0
    expected = optimizer.master_weight(weight) * keep.cpu()
    weight.data = weight.data * keep
    assert_same_bits(optimizer.master_weight(weight), expected)


def through_a_checkpoint(model, optimizer, directory):
    fastoffload.save_checkpoint(directory / "saved", model, optimizer)
    other = trained(CPU, directory)
    fastoffload.load_checkpoint(directory / "saved", *other)
    return masters_of(*other)


def through_state_dicts(model, optimizer, directory):
    other = offload(Net(seed=1), CPU, directory, dtype=torch.bfloat16)  # Which shows fp32.
    other[0].load_state_dict(model.state_dict())
    other[1].load_state_dict(optimizer.state_dict())
    return masters_of(*other)


def through_an_export(model, optimizer, directory):
    fastoffload.export_fp32(directory / "fp32", model)
    saved = load_file(directory / "fp32" / "model.safetensors")
    return [saved[name] for name, _ in model.named_parameters()]


def through_preparing_again(model, optimizer, directory):
    config = fastoffload.Config(verbose=False)
    return masters_of(*fastoffload.prepare(model, adamw(model), config, device=CPU))


@pytest.mark.parametrize("placement", ["ram", "all-swap"])
@pytest.mark.parametrize(
    "look", [through_a_checkpoint, through_state_dicts, through_an_export, through_preparing_again]
)
def test_an_edit_shows_wherever_the_master_does(look, placement, device, tmp_path):
    model, optimizer = trained(device, tmp_path, placement)
    expected = prune(masters_of(model, optimizer))
    prune(model.parameters())
    assert_same_bits(look(model, optimizer, tmp_path), expected)


@pytest.mark.parametrize("look", [through_a_checkpoint, through_an_export])
def test_saving_swapped_in_weights_keeps_the_masters(look, device, tmp_path):
    model, optimizer = trained(device, tmp_path, "all-swap")
    before = masters_of(model, optimizer)
    perturb_and_put_back(model, 1, lambda: look(model, optimizer, tmp_path))
    assert_same_bits(masters_of(model, optimizer), before)


def test_an_update_in_backward_sees_an_edit(device, tmp_path):
    results = []
    for early in (False, True):
        pair = offload(Net(), device, tmp_path, dtype=torch.bfloat16, update_in_backward=early)
        data = batches(3, device)
        train(*pair, data, clip=math.inf, after_step=lambda model, _: prune(model.parameters()))
        results.append(masters_of(*pair))
    assert_same_bits(*results)


@pytest.mark.parametrize("placement", ["ram", "all-swap"])
def test_a_large_table_is_edited_by_the_row_and_in_pieces(placement, device, tmp_path):
    reference = nn.Embedding(9000, 256)
    table, _ = offload(reference, device, tmp_path, placement, dtype=torch.bfloat16)
    rows, results = torch.tensor([8999, 7, -2, 7]), []
    for weight in (reference.weight.data, table.weight.data):
        weight[rows[:3]] = weight[rows].mean(0) + 1
        weight.index_add_(0, rows[:2].to(weight.device), weight[:2].clone())
        weight.t().mul_(torch.linspace(0, 1, 9000, device=weight.device))
        results.append(weight.cpu().clone())
    torch.testing.assert_close(*results)


def swaps_on_every_rank(swap_dir):
    results = []
    for after_step in (None, lambda model, _: perturb_and_put_back(model)):
        model, optimizer = trained(CPU, swap_dir)
        train(model, optimizer, batches(2, CPU), after_step=after_step)
        results.append(masters_of(model, optimizer))
    assert_same_bits(*results)


def test_ranks_keep_the_masters_of_weights_that_come_back(tmp_path):
    launch(swaps_on_every_rank, 2, tmp_path)
