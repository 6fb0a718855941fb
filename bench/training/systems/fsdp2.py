"""PyTorch FSDP2: fp32 weights and fused AdamW in pinned RAM, bf16 compute, one group per layer."""

from typing import cast

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.models.opt.modeling_opt import OPTDecoderLayer

from ..clock import StepClock
from ..job import BETAS, EPSILON, WEIGHT_DECAY, Budget, Job
from ..model import DTYPES, build_device_batch, build_model
from ..ranks import DEVICE
from .single_rank import init_process_group


def run(job: Job, budget: Budget, clock: StepClock) -> None:
    init_process_group("cpu:gloo,cuda:nccl")
    with DEVICE:
        model = build_model(job, torch.float32)
    mesh = init_device_mesh(DEVICE.type, (1,))
    precision = MixedPrecisionPolicy(param_dtype=DTYPES[job.dtype])
    offload = CPUOffloadPolicy(pin_memory=DEVICE.type == "cuda")
    layers = [module for module in model.modules() if isinstance(module, OPTDecoderLayer)]
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(
        parameters, job.learning_rate, BETAS, EPSILON, WEIGHT_DECAY, fused=True
    )
    batch = build_device_batch(job)

    clock.start()
    while True:
        loss = model(**batch).loss
        loss.backward()
        if not clock.end_backward(loss):
            return
        _clip(parameters, job.clip)
        optimizer.step()
        optimizer.zero_grad()


def _clip(parameters: list[torch.nn.Parameter], max_norm: float) -> None:
    # The two halves of clip_grad_norm_, less a collective that one rank has no use for.
    norm = torch.nn.utils.get_total_norm([cast(DTensor, p.grad).to_local() for p in parameters])
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
