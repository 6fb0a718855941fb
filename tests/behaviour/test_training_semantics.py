"""A hand-written loop means on the engine what it means in plain torch."""

import gc
import os
import weakref
from contextlib import suppress

import pytest
import torch
from torch import nn

import fastoffload
from fastoffload._compute import block
from support import (
    Net,
    adamw,
    assert_close_weights,
    assert_same_bits,
    batches,
    next_token_loss,
    offload,
    stock,
    train,
    weights_of,
)


def compare(start, device, tmp_path, placement="part-swap", make=adamw, steps=6, **loop):
    reference, reference_optimizer = stock(start, device, make)
    expected = train(reference, reference_optimizer, batches(steps, device), **loop)
    model, optimizer = offload(start, device, tmp_path, placement, make)
    actual = train(model, optimizer, batches(steps, device), **loop)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    assert_close_weights(model, reference)
    return model, optimizer


@pytest.mark.parametrize("placement", ["ram", "all-swap", "device"])
@pytest.mark.parametrize(
    "reentrant", [None, True, False], ids=["plain", "reentrant", "non-reentrant"]
)
def test_checkpointing_of_either_kind_with_tied_weights(reentrant, placement, device, tmp_path):
    compare(Net(reentrant=reentrant), device, tmp_path, placement, accumulate=2)


def test_a_checkpoint_outside_the_model_still_recomputes(device, tmp_path):
    calls = []

    def loss_of(model, batch):
        model.layers[0].register_forward_pre_hook(lambda *_: calls.append("forward"))
        loss = torch.utils.checkpoint.checkpoint(model, batch, use_reentrant=False)
        loss.register_hook(lambda _: calls.append("backward"))
        return loss

    compare(Net(), device, tmp_path, loss_of=loss_of, steps=1)
    assert calls == ["forward", "backward", "forward"] * 2


def test_hooks_of_the_users_own_may_save_the_tensors(device, tmp_path):
    def loss_of(model, batch):
        with torch.autograd.graph.save_on_cpu():
            return model(batch)

    compare(Net(), device, tmp_path, loss_of=loss_of, steps=3)


def test_groups_schedules_and_l2_decay(device, tmp_path):
    def make(model):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        vectors = [p for p in model.parameters() if p.ndim == 1]
        groups = [
            {"params": matrices, "weight_decay": 0.05},
            {"params": vectors, "betas": (0.8, 0.95), "maximize": True},
        ]
        optimizer = torch.optim.Adam(groups, eps=1e-5)
        # Built on the optimizer before it is prepared. It moves beta1 as well as the rate.
        model.schedule = [
            torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-2, 1e-3], total_steps=7)
        ]
        return optimizer

    compare(Net(), device, tmp_path, make=make, after_step=lambda m, _: m.schedule[0].step())


def test_frozen_and_unused_parameters_are_left_alone(device, tmp_path):
    start = Net()
    start.layers[1].requires_grad_(False)
    start.spare = nn.Linear(8, 8)
    model, optimizer = compare(start, device, tmp_path)
    for name in ("layers.1.1.weight", "spare.weight"):
        assert_same_bits(weights_of(model)[name], weights_of(start)[name])
        assert model.get_parameter(name) not in optimizer.state


def test_layers_skipped_at_random_keep_their_own_step_counts(device, tmp_path):
    def loss_of(model, batch):
        return model(batch, skip={int(batch[0, 0]) % 4, int(batch[0, 1]) % 4})

    _, optimizer = compare(Net(), device, tmp_path, "ram", loss_of=loss_of, steps=8)
    assert len({int(state["step"]) for state in optimizer.state.values()}) > 1


@pytest.mark.parametrize("placement", ["all-swap", "device"])
def test_weights_used_outside_the_forward_pass_get_their_gradients(placement, device, tmp_path):
    def loss_of(model, batch):
        logits = nn.functional.linear(model.hidden(batch), model.head.weight)
        penalty = sum(param.square().sum() for param in model.parameters())
        return next_token_loss(logits, batch) + 1e-3 * penalty

    compare(Net(), device, tmp_path, placement, loss_of=loss_of)


def test_a_cached_reference_inside_the_forward_pass(device, tmp_path):
    class Caching(Net):
        def __init__(self):
            super().__init__()
            self.cached = [self.layers[0][1].weight]

        def forward(self, tokens):
            assert self.cached[0].device == next(self.parameters()).device == tokens.device
            return super().forward(tokens) + torch.cat(self.cached).square().mean()

    compare(Caching(), device, tmp_path, "ram")


def test_stock_modules_that_handle_their_own_weights(device, tmp_path):
    class Zoo(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.embed = nn.Embedding(101, 16, max_norm=2.0)  # Edits its weight in forward.
            self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 16, 1, bias=False))
            self.norm = nn.BatchNorm1d(16)
            self.lstm = nn.LSTM(16, 16, batch_first=True)
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
            self.gain = nn.Parameter(torch.tensor(1.0))
            self.nothing = nn.Parameter(torch.empty(0))
            self.table = nn.Parameter(torch.arange(101), requires_grad=False)
            self.head = nn.Linear(16, 101)

        def forward(self, tokens):
            x = self.norm(self.conv(self.embed(self.table[tokens]).mT)).mT
            x = self.lstm(x)[0] * self.gain + self.nothing.sum()
            return next_token_loss(self.head(self.attention(x, x, x)[0]), tokens)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compare(Zoo(), device, tmp_path, "ram")


def test_a_tensor_of_many_chunks_with_the_least_staging(device, tmp_path):
    compare(Net(vocabulary=25_003, depth=1), device, tmp_path, "all-swap", steps=4, accumulate=2)


def test_clipping_each_micro_batch_and_zeroing_in_place(device, tmp_path):
    def run(model, optimizer, clip):
        for index, batch in enumerate(batches(6, device)):
            model(batch, skip={index // 2}).backward()
            clip(0.3)
            if index % 2:
                optimizer.step()
                model.zero_grad(set_to_none=False)

    reference, reference_optimizer = stock(Net(), device)
    run(
        reference,
        reference_optimizer,
        lambda x: nn.utils.clip_grad_norm_(reference.parameters(), x),
    )
    model, optimizer = offload(Net(), device, tmp_path)
    run(model, optimizer, optimizer.clip_grad_norm_)
    assert_close_weights(model, reference)


def test_an_optimizer_that_has_already_stepped_carries_on(device, tmp_path):
    data = batches(4, device)
    reference, reference_optimizer = stock(Net(), device)
    train(reference, reference_optimizer, data)
    model, adam = stock(Net(), device)
    train(model, adam, data[:2])
    _, optimizer = fastoffload.prepare(model, adam, device=device)
    train(model, optimizer, data[2:])
    assert_close_weights(model, reference)
    with pytest.raises(fastoffload.UnsupportedError, match="prepare"):
        adam.step()


def test_evaluation_between_steps_and_an_interrupted_forward(device, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    def after_step(model, _):
        with torch.inference_mode():
            model(batches(1, device)[0])
        hook = model.layers[2].register_forward_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            model(batches(1, device)[0])
        hook.remove()
        assert isinstance(model.head.weight, nn.Parameter)

    compare(Net(), device, tmp_path, "ram", after_step=after_step)


@pytest.mark.parametrize("placement", ["ram", "device"])
def test_a_graph_from_before_the_step_is_refused(placement, device, tmp_path):
    model, optimizer = offload(Net(), device, tmp_path, placement)
    stale = model(batches(1, device)[0])
    train(model, optimizer, batches(1, device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_autograd_holds_no_streamed_weights(device, tmp_path, monkeypatch):
    live = weakref.WeakSet()

    def allocate(nbytes, device, original=block.allocate_buffer):
        slot = original(nbytes, device)
        live.add(slot.untyped_storage())
        return slot

    monkeypatch.setattr(block, "allocate_buffer", allocate)
    model, optimizer = offload(Net(depth=12), device, tmp_path, "ram")
    loss = model(batches(1, device)[0])
    assert 0 < sum(storage.nbytes() for storage in live) <= optimizer.stats()["gpu_bytes"]
    loss.backward()


def test_an_old_optimizer_does_not_keep_its_memory(device, tmp_path):
    model, old = offload(Net(), device, tmp_path, "ram")
    train(model, old, batches(1, device))
    moment = weakref.ref(old.state[model.embed.weight]["exp_avg"].untyped_storage())
    assert moment() is not None
    fastoffload.prepare(model, adamw(model), device=device)
    assert moment() is None


def test_a_model_with_a_parametrization_is_freed(tmp_path):
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)))
    engine = weakref.ref(fastoffload.prepare(model, adamw(model), device="cpu")[1]._engine)
    del model
    gc.collect()
    assert engine() is None


def test_dropping_the_model_frees_threads_and_swap(device, tmp_path):
    def resources():
        gc.collect()
        names = []
        for task in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{task}/comm") as comm:  # It may end.
                names.append(comm.read())
        files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        ours = ("fo-worker", "fo-swap", "fo-h2d", "fo-d2h")
        return sum(n.startswith(ours) for n in names), sum(str(tmp_path) in f for f in files)

    before = resources()
    model, optimizer = offload(Net(), device, tmp_path, "all-swap")
    train(model, optimizer, batches(1, device))
    assert resources()[1] == 1
    assert os.listdir(tmp_path) == []
    del model, optimizer
    assert resources() == before
