"""The fused Lion gives the bits of the same algorithm in torch operations."""

import copy
import math

import pytest
import torch
import transformers

import fastoffload
from support import Net, assert_same_bits, batches, offload, tiny_gpt2, train, weights_of
from support.trainers import both, train_alike


def lion(model):
    return fastoffload.Lion(model.parameters(), lr=1e-3, betas=(0.8, 0.95), weight_decay=0.1)


def test_two_steps_by_hand():
    param = torch.nn.Parameter(torch.tensor([1.0, 1.0, 1.0]))
    optimizer = fastoffload.Lion([param], lr=0.25, betas=(0.5, 0.75), weight_decay=2)
    for grad, expected in (
        ([8.0, 8, 0], [0.25, 0.25, 0.5]),
        ([-1.0, -4, 0], [-0.125, 0.375, 0.25]),
    ):
        param.grad = torch.tensor(grad)
        optimizer.step()
        assert param.tolist() == expected
    assert optimizer.state[param]["exp_avg"].tolist() == [1.25, 0.5, 0]


@pytest.mark.parametrize("placement", ["ram", "all-swap", "device-state"])
def test_the_kernel_gives_the_bits_of_torch_operations(device, tmp_path, placement):
    source, data = Net(depth=1), batches(4, device)
    plain = copy.deepcopy(source).to(device)
    pairs = offload(source, device, tmp_path, placement, lion), (plain, lion(plain))
    for pair in pairs:
        train(*pair, data, clip=math.inf)
    assert_same_bits(*(weights_of(model) for model, _ in pairs))
    assert_same_bits(
        *([o.state[p]["exp_avg"].cpu().clone() for p in m.parameters()] for m, o in pairs)
    )


def test_a_checkpoint_resumes_to_the_same_bits(device, tmp_path):
    data = batches(4, device)
    first, second = (
        offload(Net(depth=1, seed=seed), device, tmp_path, placement, lion, torch.bfloat16)
        for seed, placement in enumerate(("ram", "all-swap"))
    )
    train(*first, data[:2])
    fastoffload.save_checkpoint(tmp_path / "saved", *first)
    fastoffload.load_checkpoint(tmp_path / "saved", *second)
    for pair in (first, second):
        train(*pair, data[2:])
    assert_same_bits(weights_of(second[0]), weights_of(first[0]))


def test_trainer_takes_it_by_name(device, tmp_path):
    theirs, ours = both(tiny_gpt2, device, tmp_path, max_steps=3, max_grad_norm=0, adam_beta2=0.99)
    theirs.optimizer_cls_and_kwargs = fastoffload.Lion, {"lr": 1e-3}
    ours.args.optim = transformers.training_args.OptimizerNames.LION
    train_alike(theirs, ours)
    assert_same_bits(weights_of(ours.model), weights_of(theirs.model))
