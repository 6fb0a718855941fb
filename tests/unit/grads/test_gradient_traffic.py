"""Neighbours' gradients go to the core together, and nobody can tell but by the count of calls."""

import weakref

import pytest
import torch
from torch import nn

from fastoffload import _native
from fastoffload._compute import bundles
from fastoffload._grads.gradients import Gradients
from support import Net, assert_close_weights, batches, offload, stock, train
from support.compare import gradients_of


@pytest.fixture
def calls(monkeypatch):
    """The names of the gradients in each call to the core."""
    seen = []

    def put(self, grads, real=Gradients.put):
        seen.append(sorted(record.name for record in grads))
        real(self, grads)

    monkeypatch.setattr(Gradients, "put", put)
    return seen


def wide_net(**settings):
    return Net(width=16, depth=3, vocabulary=4001, **settings)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_layers_gradients_leave_in_one_call(reentrant, calls, device, tmp_path):
    model, _ = offload(wide_net(reentrant=reentrant), device, tmp_path, "ram")
    model(*batches(1, device)).backward()
    layers = [
        sorted(name for name, _ in layer.named_parameters(f"layers.{index}"))
        for index, layer in enumerate(model.layers)
    ]
    assert calls == [*reversed(layers), ["embed.weight"]]


def test_a_large_gradient_does_not_wait_for_the_rest_of_its_layer(
    calls, device, tmp_path, monkeypatch
):
    monkeypatch.setattr(bundles, "_BUNDLE_NBYTES", 16 * 32 * 4)
    model, _ = offload(wide_net(), device, tmp_path, "ram")
    model(*batches(1, device)).backward()
    assert calls[0] == ["layers.2.3.bias", "layers.2.3.weight"]
    assert sorted(name for call in calls for name in call) == sorted(dict(model.named_parameters()))


@pytest.mark.parametrize("placement", ["ram", "all-swap", "device-state"])
def test_a_hook_sees_its_own_gradient_at_once(placement, device, tmp_path):
    def run(model, optimizer):
        seen = {}

        def halve(param, name):
            seen[name] = param.grad.cpu().clone()
            param.grad.mul_(0.5)

        for name, param in list(model.named_parameters())[1::2]:
            param.register_post_accumulate_grad_hook(lambda p, name=name: halve(p, name))
        return train(model, optimizer, batches(2, device), accumulate=2), seen

    reference, ours = stock(wide_net(), device), offload(wide_net(), device, tmp_path, placement)
    torch.testing.assert_close(run(*ours), run(*reference), rtol=1e-4, atol=1e-6)
    assert_close_weights(ours[0], reference[0])


@pytest.mark.parametrize("ending", ["grad", "clip", "step", "zero_grad"])
@pytest.mark.parametrize("placement", ["ram", "device-state"])
def test_the_gradients_of_a_pass_that_broke_off_count(placement, ending, device, tmp_path):
    def end(model, optimizer, clip):
        if ending == "clip":
            return clip(1e-3).item(), gradients_of(model)
        if ending != "grad":
            getattr(optimizer, ending)()
        return gradients_of(model)

    def interrupt(_):
        raise KeyboardInterrupt

    model, optimizer = offload(wide_net(), device, tmp_path, placement)
    model.layers[2][1].weight.register_post_accumulate_grad_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(*batches(1, device)).backward()
    actual = end(model, optimizer, optimizer.clip_grad_norm_)

    reference, adam = stock(wide_net(), device)
    reference(*batches(1, device)).backward(inputs=list(reference.layers[2].parameters()))
    expected = end(reference, adam, lambda x: nn.utils.clip_grad_norm_(reference.parameters(), x))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    assert_close_weights(model, reference)


def test_gradients_on_their_way_stay_within_their_room(device, tmp_path, monkeypatch):
    live, peaks = weakref.WeakSet(), []

    def put(self, grads, real=Gradients.put):
        peaks.append(sum(storage.nbytes() for storage in live))
        live.update(grad.untyped_storage() for grad in grads.values())
        real(self, grads)

    monkeypatch.setattr(Gradients, "put", put)
    model, optimizer = offload(Net(depth=12), device, tmp_path, "ram")
    try:
        _native.set_jitter(20_000)  # So that PCIe never catches up.
        model(*batches(1, device)).backward()
    finally:
        _native.set_jitter(0)
    room = optimizer._engine.store.plan.grad_queue_nbytes
    assert room / 2 < max(peaks) <= room
