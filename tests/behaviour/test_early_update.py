"""update_in_backward=True gives the bits of the usual update, or is refused."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastoffload
from fastoffload._planning.arrays import Array
from support import (
    CPU,
    Net,
    arguments,
    assert_close_weights,
    assert_same_bits,
    batches,
    budget,
    logged,
    offload,
    stock,
    tiny_gpt2,
    token_dataset,
    train,
    weights_of,
)
from support.budgets import placements_with
from support.checkpoints import state_of

EARLY = {"update_in_backward": True}


@placements_with(["reentrant"], [[None], [False], [True]])
def test_it_is_torchs_adam_and_no_gradient_has_a_home(device, tmp_path, placement, reentrant):
    source, data = Net(reentrant=reentrant), batches(4, device)
    reference, usual = stock(source, device), offload(source, device, tmp_path, "ram")
    early = offload(source, device, tmp_path, placement, **EARLY)
    logs = [train(*each, data, clip=math.inf) for each in (reference, usual, early)]
    assert_close_weights(early[0], reference[0])
    assert_same_bits((logs[2][0], weights_of(early[0])), (logs[1][0], weights_of(usual[0])))
    assert logs[2][1] == pytest.approx(logs[0][1], rel=1e-4)
    assert not any(Array.GRAD in record.places for record in early[1]._engine.store.records)


def make_trainer(folder, device, early, **overrides):
    model = tiny_gpt2()
    settings = {"max_grad_norm": 0, "bf16": True, "warmup_steps": 2, "save_strategy": "steps"}
    args = arguments(folder / "out", device, save_steps=2, **settings | overrides)
    config = budget("part-swap", model, device, folder / "swap", torch.bfloat16, moments="8bit")
    config = dataclasses.replace(config, update_in_backward=early)
    return fastoffload.Trainer(model, args, train_dataset=token_dataset(), offload=config)


def test_trainer_gives_the_same_bits_and_resumes_either_way(device, tmp_path):
    results = []
    for early, resume in ((True, None), (False, "2"), (False, None), (True, "2")):
        trainer = make_trainer(tmp_path, device, early)
        trainer.train(resume and str(tmp_path / "out" / f"checkpoint-{resume}"))
        results.append((state_of(trainer), logged(trainer, "loss")))
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"max_grad_norm": 1.0}, "max_grad_norm=1 needs"),
        ({"gradient_accumulation_steps": 2}, "sums 2 backward passes"),
        ({"bf16": False, "fp16": True}, "fp16 must skip"),
    ],
)
def test_what_needs_the_whole_gradient_is_refused_at_the_start(tmp_path, overrides, cause):
    with pytest.raises(fastoffload.UnsupportedError, match=f"{cause}.*update_in_backward=False"):
        make_trainer(tmp_path, CPU, True, **overrides).train()


@pytest.mark.parametrize(
    ("loop", "cause"), [({"accumulate": 2}, "used again"), ({"clip": 0.5}, "before clipping")]
)
def test_a_loop_that_accumulates_or_clips_is_refused(tmp_path, loop, cause):
    with pytest.raises(fastoffload.UnsupportedError, match=cause):
        train(*offload(Net(), CPU, tmp_path, **EARLY), batches(2, CPU), **{"clip": math.inf} | loop)


@pytest.mark.parametrize(
    ("meddle", "cause"),
    [
        (lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1), "read or set after"),
        (lambda model, _: setattr(model.embed.weight, "grad", None), "read or set after"),
        (lambda _, optimizer: optimizer.param_groups[0].update(lr=1), "a rate or a group changed"),
    ],
)
def test_what_would_come_too_late_to_count_is_refused(tmp_path, meddle, cause):
    model, optimizer = offload(Net(), CPU, tmp_path, **EARLY)
    model(batches(1, CPU)[0]).backward()
    with pytest.raises(fastoffload.UnsupportedError, match=cause):
        meddle(model, optimizer)
        optimizer.step()


def test_a_step_that_was_left_after_backward_can_be_finished(tmp_path):
    data = batches(2, CPU)
    calm, (model, optimizer) = (offload(Net(), CPU, tmp_path, **EARLY) for _ in range(2))
    train(*calm, data, clip=math.inf)
    model(data[0]).backward()
    with pytest.raises(
        fastoffload.UnsupportedError, match=r"finish that step with optimizer\.step"
    ):
        optimizer.zero_grad()
    optimizer.step()
    train(model, optimizer, data[1:], clip=math.inf)
    assert_same_bits(weights_of(model), weights_of(calm[0]))


class Twice(nn.Module):
    """Its first layer's weight is read again after autograd has finished its gradient."""

    def __init__(self, how):
        super().__init__()
        self.how, self.layers = how, nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        shared = self.layers[0]
        if self.how == "detached":
            x = self.layers[1](x) @ shared.weight.detach()
        elif self.how == "data":
            x = self.layers[1](x) @ shared.weight.data
        else:
            x = checkpoint(shared, self.layers[1](x), use_reentrant=True)
        return shared(self.layers[3](self.layers[2](x))).sum()


@pytest.mark.parametrize("placement", ["ram", "device"])
@pytest.mark.parametrize("how", ["detached", "data", "reentrant"])
def test_no_pass_reads_a_weight_that_was_updated_too_early(tmp_path, how, placement):
    model, _ = offload(Twice(how), CPU, tmp_path, placement, **EARLY)
    with pytest.raises(RuntimeError, match=r"used again|modified by an inplace"):
        model(torch.ones(2, 64)).backward()
