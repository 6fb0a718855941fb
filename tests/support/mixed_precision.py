"""Mixed precision in plain torch, as a reference."""

import copy
import math

import torch

SCALE, CLIP = 1024.0, 0.5


def to_weight(master, dtype):
    if dtype == torch.float16:
        return master.half()
    return ((master.view(torch.int32) + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16)


def as_stored(master, dtype):
    """fp16's low half resolves 2^-39, which rounds only masters below 2^-16."""
    return (
        (master.double() * 2**39).round().div(2**39).float() if dtype == torch.float16 else master
    )


class PlainMixedPrecision:
    """A 16-bit model, fp32 masters, and AdamW written out one IEEE operation at a time."""

    def __init__(self, model, dtype, device):
        self.dtype = dtype
        self.scale = SCALE if dtype == torch.float16 else 1.0
        self.model = copy.deepcopy(model).to(device, dtype)
        self.masters = [None for _ in model.parameters()]
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in model.parameters()]
        for index, param in enumerate(model.parameters()):
            self.store(index, param.detach())
        self.steps = 0

    def store(self, index, master):
        list(self.model.parameters())[index].data.copy_(to_weight(master, self.dtype))
        self.masters[index] = as_stored(master, self.dtype)

    def step(self, micro_batches):
        """Returns the clipped gradients."""
        for batch in micro_batches:
            (self.model(batch) / len(micro_batches) * self.scale).backward()
        grads = [p.grad.float().cpu() for p in self.model.parameters()]
        self.model.zero_grad()
        norm = math.sqrt(sum(g.double().square().sum().item() for g in grads)) / self.scale
        assert norm > CLIP
        grads = [g * (CLIP / (norm + 1e-6) / self.scale) for g in grads]
        self.steps += 1
        for index, g in enumerate(grads):
            m, v = self.moments[index]
            m = m + (g - m) * (1 - 0.9)
            v = v * 0.999 + g * (1 - 0.999) * g
            denominator = v.double().sqrt().float() * (1 / math.sqrt(1 - 0.999**self.steps)) + 1e-5
            change = m / denominator * (1e-2 / (1 - 0.9**self.steps))
            self.moments[index] = m, v
            self.store(index, self.masters[index] * (1 - 1e-2 * 0.1) - change)
        return grads


def masters_of(model, optimizer):
    return [optimizer.master_weight(param) for param in model.parameters()]
