"""Trainer as it comes, with DDP on several ranks: the reference for a model that fits."""

import torch

from ..clock import StepClock
from ..job import Budget, Job
from ..model import build_model
from ..ranks import DEVICE
from .trainer import train


def run(job: Job, budget: Budget, clock: StepClock) -> None:
    clock.phase("load")
    with DEVICE:
        model = build_model(job, torch.float32)
    train(model, job, clock, on_ready=lambda optimizer: clock.start())
