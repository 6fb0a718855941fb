"""Budgets that force each placement."""

import dataclasses

import pytest
import torch

import fastoffload
from fastoffload import _native
from fastoffload._system import limits

PLACEMENTS = ("ram", "part-swap", "all-swap", "device", "device-state")
_GPU_ACTIVATIONS = 8 << 30


def _whatever_else_is_on_the_gpu(*args, real=limits.device_budget):
    """A stock model beside ours would take all of a tiny budget. It counts as activations."""
    found = real(*args)
    return dataclasses.replace(found, taken=0) if found.activations == _GPU_ACTIVATIONS else found


limits.device_budget = _whatever_else_is_on_the_gpu


def budget(placement, model, device, swap_dir, dtype=torch.float32, **settings):
    """A Config under which `model`, trained in `dtype`, gets `placement`."""
    counts = [param.numel() for param in model.parameters()]
    padding = 4096 * len(counts)
    weights = sum(counts) * dtype.itemsize + padding
    everything = 16 * sum(counts) + 5 * padding
    streaming = 2 * (max(counts) * 4 + 4096)
    staging = 2 * _native.staging_nbytes(max(counts)) + everything // 1024  # With checksums.
    on_device, in_ram = {
        "ram": (streaming, "auto"),
        "part-swap": (streaming + weights // 2, staging + everything // 2),
        "all-swap": (streaming, staging),
        "device": (3 * weights, "auto"),
        "device-state": (2 * everything, staging),
    }[placement]
    activations = _GPU_ACTIVATIONS if device.type == "cuda" else 0
    return fastoffload.Config(
        swap_dir=swap_dir if "swap" in placement else None,
        host_memory=in_ram,
        gpu_memory=on_device + activations,
        activation_memory=activations,
        verbose=False,
        **settings,
    )


def placements_with(names, ways):
    """Each placement with one of `ways` in rotation, and with the others as slow tests."""
    cases = [
        pytest.param(placement, *way, marks=[pytest.mark.slow] * (turn != index % len(ways)))
        for index, placement in enumerate(PLACEMENTS)
        for turn, way in enumerate(ways)
    ]
    return pytest.mark.parametrize(("placement", *names), cases, ids=str)
