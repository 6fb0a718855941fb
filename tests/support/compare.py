"""Comparing weights, element by element."""

import torch


def weights_of(model):
    return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def assert_close_weights(model, reference):
    torch.testing.assert_close(weights_of(model), weights_of(reference), rtol=1e-4, atol=2e-5)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def gradients_of(model):
    named = model.named_parameters()
    return {name: p.grad if p.grad is None else p.grad.cpu().clone() for name, p in named}
