"""Budgets, models and batches for tests that run on several ranks."""

import copy
import dataclasses
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastoffload
from fastoffload import _native
from support import adamw, batches, budget


def shared_budget(placement, model, device, swap_dir, dtype=torch.float32, **settings):
    """As `budget`, with room for what ranks need beyond one's: the exchange and shared weights."""
    config = budget(placement, model, device, swap_dir, dtype, **settings)
    local_size = int(os.environ["LOCAL_WORLD_SIZE"])
    counts = [param.numel() for param in model.parameters()]
    weights = sum(counts) * dtype.itemsize + 4096 * len(counts)
    host = config.host_memory
    if host != "auto":
        host += (local_size - 1) * 2 * _native.staging_nbytes(max(counts))
        host += _native.commons_nbytes(len(counts), local_size)
        host += weights * (4 // dtype.itemsize) * (placement == "device-state")  # With low halves.
    exchange = 4 * (max(counts) * 4 + 4096) if "device" not in placement else 2 * weights
    return dataclasses.replace(config, host_memory=host, gpu_memory=config.gpu_memory + exchange)


def offload(model, device, swap_dir, placement="part-swap", dtype=None, **settings):
    model = copy.deepcopy(model)
    config = shared_budget(placement, model, device, swap_dir, dtype or torch.float32, **settings)
    return fastoffload.prepare(model, adamw(model), config, dtype=dtype, device=device)


def ddp(model, device):
    model = copy.deepcopy(model).to(device)
    return DistributedDataParallel(model, find_unused_parameters=True), adamw(model)


def my_batches(count, device):
    size = dist.get_world_size()
    return batches(count * size, device)[dist.get_rank() :: size]
