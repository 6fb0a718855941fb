"""`module.weight` inside forward does what it does in plain torch, resident or streamed."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from support import (
    Net,
    assert_close_weights,
    assert_same_bits,
    batches,
    offload,
    stock,
    train,
    weights_of,
)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


class Rereading(nn.Module):
    """It reads one weight several times, and uses some of the reads more than once."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(48, 48) for _ in range(3))

    def forward(self, x):
        for layer in (*self.layers, *self.layers[::-1]):
            weight = layer.weight
            x = torch.tanh(layer(x @ weight) @ weight.t())
        return x.square().sum()


@pytest.mark.parametrize("placement", ["ram", "device"])
def test_the_uses_of_a_weight_are_summed_in_torchs_order(placement, device, tmp_path):
    start, given = Rereading().bfloat16(), torch.randn(2, 5, 48).to(device, torch.bfloat16)
    found = []
    for model, optimizer in (
        stock(start, device),
        offload(start, device, tmp_path, placement, dtype=torch.bfloat16),
    ):
        for _ in range(2):
            optimizer.zero_grad()
            (model(given[0]) + model(given[1])).backward()
        found.append([param.grad.cpu() for param in model.parameters()])
    assert_same_bits(found[1], found[0])


def frozen_for_one_call(layer, x):
    layer.requires_grad_(False)
    fooled = layer(x)
    layer.requires_grad_(True)
    return fooled + layer(x.detach())


def frozen_through_the_weight(layer, x):
    weight = layer.weight
    weight.requires_grad = False
    fooled = functional.linear(x, weight) + layer(x)
    weight.requires_grad_(True)
    return fooled + functional.linear(x.detach(), weight).sin() + layer(x).cos()


def flag_saved_and_restored(layer, x):
    with torch.no_grad():
        learns = layer.weight.requires_grad
        layer.weight.requires_grad_(False)
        target = layer(x)
        layer.weight.requires_grad_(learns)
    return layer(x) * target


def read_without_grad(layer, x):
    with torch.no_grad():
        weight, twin = layer.weight, copy.deepcopy(layer.weight)
    weight.retain_grad()
    return functional.linear(x, weight) * functional.linear(x, twin)


def counted_on_the_weight(layer, x):
    layer.weight.calls = getattr(layer.weight, "calls", 0) + 1
    return layer(x) / next(layer.parameters()).calls


def inner_backward(layer, x):
    if torch.is_grad_enabled():
        layer(x.detach()).square().mean().backward(inputs=[layer.weight])
    return layer(x)


def selectively_checkpointed(layer, x):
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False, context_fn=policy)


def vectorised(layer, x):
    return torch.func.vmap(layer)(x)


def with_a_tangent(layer, x):
    return sum(torch.func.jvp(layer, (x,), (x,)))


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        torch.manual_seed(0)
        self.use, self.first = use, nn.Linear(12, 48)
        self.layers = nn.ModuleList(nn.Linear(48, 48) for _ in range(4))

    def forward(self, tokens):
        x = self.first(tokens / 100)
        for layer in self.layers:
            x = self.use(layer, x).tanh()
        return x.square().mean()


@pytest.mark.parametrize("placement", ["ram", "device"])
@pytest.mark.parametrize(
    "use",
    [
        frozen_for_one_call,
        frozen_through_the_weight,
        flag_saved_and_restored,
        read_without_grad,
        counted_on_the_weight,
        inner_backward,
        selectively_checkpointed,
        vectorised,
        with_a_tangent,
    ],
)
def test_a_use_of_a_layer_trains_as_in_torch(use, placement, device, tmp_path):
    start, trained = Using(use), []
    for model, optimizer in (
        stock(start, device, sgd),
        offload(start, device, tmp_path, placement, sgd),
    ):
        for batch in batches(3, device):
            train(model, optimizer, [batch])
            with torch.no_grad():
                model(batch)
        assert all(param.requires_grad for param in model.parameters())
        trained.append(list(weights_of(model).values()))
    torch.testing.assert_close(trained[1], trained[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("placement", ["ram", "device"])
def test_layers_freeze_and_thaw_between_passes_and_evaluations(placement, device, tmp_path):
    trained = []
    for model, optimizer in (stock(Net(), device), offload(Net(), device, tmp_path, placement)):
        for step, batch in enumerate(batches(6, device)):
            model.requires_grad_(True)
            model.layers[step % 2][1].requires_grad_(False)
            with torch.inference_mode():
                model(batch)
            train(model, optimizer, [batch])
        trained.append(model)
    assert_close_weights(trained[1], trained[0])


def test_an_edit_that_autograd_records_is_no_part_of_a_later_pass(device, tmp_path):
    def halve(module, _):
        module.weight.mul_(0.5)

    trained = []
    for placement in ("ram", "device"):
        model, optimizer = offload(Net(), device, tmp_path, placement, sgd)
        model.layers[1][1].register_forward_pre_hook(halve)
        train(model, optimizer, batches(4, device), accumulate=2)
        trained.append(model)
    assert_close_weights(*trained)
