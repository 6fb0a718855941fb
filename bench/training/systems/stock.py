"""Trainer as it comes, with DDP on several ranks: the baseline for a model that fits."""

import torch

from ..clock import StepClock
from ..jobs import Job
from ..model import DEVICE, build
from ..trainer import train


def run(job: Job, clock: StepClock) -> None:
    with DEVICE:
        model = build(job, torch.float32)
    train(model, job, clock)
