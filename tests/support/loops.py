"""One hand-written training loop, for the engine and for plain torch."""

import copy

import torch
from torch import nn

import fastoffload
from support.budgets import budget


def adamw(model):
    # A large eps, since Adam would blow rounding noise in a near-zero gradient up to a full step.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1, eps=1e-5)


def offload(model, device, swap_dir, placement="part-swap", make=adamw, dtype=None, **settings):
    """A copy of `model` on the engine, with its optimizer."""
    model = copy.deepcopy(model)
    config = budget(placement, model, device, swap_dir, dtype or torch.float32, **settings)
    return fastoffload.prepare(model, make(model), config, dtype=dtype, device=device)


def stock(model, device, make=adamw):
    """A copy of `model` in plain torch, with its optimizer."""
    model = copy.deepcopy(model).to(device)
    return model, make(model)


def train(model, optimizer, data, *, accumulate=1, clip=0.5, loss_of=None, after_step=None):
    """The same loop for either. Returns the losses and the gradient norms."""
    offloaded = isinstance(optimizer, fastoffload.OffloadOptimizer)
    losses, norms = [], []
    for index, batch in enumerate(data):
        loss = (loss_of(model, batch) if loss_of else model(batch)) / accumulate
        (optimizer.scale(loss) if offloaded else loss).backward()
        losses.append(loss.item())
        if (index + 1) % accumulate:
            continue
        if offloaded:
            norms.append(optimizer.clip_grad_norm_(clip).item())
        else:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(model, optimizer)
    return losses, norms
