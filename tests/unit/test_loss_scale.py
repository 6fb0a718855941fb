"""The fp16 loss scale, and the watch on losses that are not finite."""

import math

import pytest
import torch

import fastoffload
from fastoffload._optim.loss_scale import LossScale, LossWatch


def test_the_loss_scale_follows_grad_scaler():
    ours, theirs = LossScale(65536.0), torch.amp.GradScaler("cpu")
    param = torch.nn.Parameter(torch.zeros(1))
    sgd = torch.optim.SGD([param])
    for step in range(4200):
        overflow = step in (0, 1, 150)
        theirs.scale(param.sum() * (math.inf if overflow else 1)).backward()
        theirs.step(sgd)
        theirs.update()
        sgd.zero_grad()
        ours.record(overflow=overflow)
        assert ours.value == theirs.get_scale()
    assert ours.value == 32768


def test_only_frequent_bad_losses_stop_training():
    def run(period):
        watch = LossWatch()
        for step in range(20 * period):
            watch.see(torch.tensor(1.0))
            watch.see(torch.tensor(1.0 if step % period else torch.inf))
            watch.end_step(step % period == 0 or step % 7 == 0, lambda value: [value])

    with pytest.warns(UserWarning, match="loss is not finite"):
        run(2001)
        with pytest.raises(fastoffload.EngineError, match="not finite in 16 steps"):
            run(5)
