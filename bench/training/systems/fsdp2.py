"""PyTorch FSDP2: fp32 weights and fused AdamW in pinned RAM, bf16 compute, one group per layer."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from ..clock import StepClock
from ..jobs import Job
from ..model import DEVICE, DTYPES, GPUS, build, for_training, micro_batches


def run(job: Job, clock: StepClock) -> None:
    with DEVICE:
        model = for_training(build(job, torch.float32), job)
    mesh = init_device_mesh(DEVICE.type, (1,))
    precision = MixedPrecisionPolicy(param_dtype=DTYPES[job.dtype])
    offload = CPUOffloadPolicy(pin_memory=bool(GPUS))
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, job.learning_rate, weight_decay=0, fused=True)
    batches = micro_batches(job)

    clock.start(model)
    while True:
        losses = []
        for batch in batches:
            loss = model(**batch).loss / len(batches)
            loss.backward()
            losses.append(loss.detach())
        if not clock.end_backward(torch.stack(losses).sum()):
            return
        if job.clip:  # The two halves of clip_grad_norm_, less a collective that one rank can skip.
            norm = torch.nn.utils.get_total_norm([each.grad.to_local() for each in parameters])
            torch.nn.utils.clip_grads_with_norm_(parameters, job.clip, norm)
        optimizer.step()
        optimizer.zero_grad()
