"""The program that trials.py starts: a tiny model must get the same bits wherever it is stored."""

import dataclasses
import gc
import os
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

import fastoffload
from fastoffload._cli.doctor.trials import RESULT, STAGE
from fastoffload._ranks.transport import connect_gpus
from fastoffload._ranks.world import Ranks
from fastoffload._sizes import MIB
from fastoffload._store.allocate import open_device
from fastoffload._store.shared import gpu_memory

_CPU = torch.device("cpu")
_LAYERS, _COUNT, _STEPS = 16, (1 << 17) + 3, 2  # An odd count, to reach each kernel's tail.
_ACTIVATIONS = 256 * MIB
# For each tier: the bytes that the engine gets on the GPU and in RAM, and where it must use them.
_TIERS: dict[str, tuple[int, int | str, str]] = {
    "GPU memory": (256 * MIB, "auto", "gpu_bytes"),
    "RAM": (4 * MIB, "auto", "host_bytes"),
    "swap": (4 * MIB, 8 * MIB, "swap_bytes"),
}


class _Layer(nn.Module):
    """Its gradient is its input, on any device. A matrix product would round differently."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, gradient: torch.Tensor) -> torch.Tensor:
        return (self.weight * gradient).float().sum()


class _Model(nn.Module):
    def __init__(self, weights: torch.Tensor) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(row.clone()) for row in weights)

    def forward(self, gradient: torch.Tensor) -> torch.Tensor:
        return torch.stack([layer(gradient.roll(i)) for i, layer in enumerate(self.layers)]).sum()


@dataclasses.dataclass(frozen=True)
class _Outcome:
    weights: torch.Tensor
    norms: torch.Tensor
    stats: dict[str, float]


def _stage(text: str) -> None:
    print(f"{STAGE}{text}", flush=True)


def _train(device: torch.device, dtype: torch.dtype, **settings: object) -> _Outcome:
    generator = torch.Generator().manual_seed(0)
    model = _Model(torch.randn(_LAYERS, _COUNT, generator=generator))
    config = fastoffload.Config(verbose=False, initial_loss_scale=16, **settings)  # type: ignore[arg-type]
    adam = torch.optim.AdamW(model.parameters(), lr=0.01)
    _, optimizer = fastoffload.prepare(model, adam, config, dtype=dtype, device=device)
    norms = []
    for _ in range(_STEPS):
        for _ in range(2):  # Small integers, so that their sums and averages are exact.
            gradient = torch.randint(-15, 16, (_COUNT,), generator=generator)
            optimizer.scale(model(gradient.to(device, dtype))).backward()
        norms.append(float(optimizer.clip_grad_norm_(1e9)))
        optimizer.step()
        optimizer.zero_grad()
    weights = torch.stack([optimizer.master_weight(p).cpu() for p in model.parameters()])
    outcome = _Outcome(weights, torch.tensor(norms), dict(optimizer.stats()))
    fastoffload.release(model)
    return outcome


def _try_tier(
    tier: str, device: torch.device, dtype: torch.dtype, expected: _Outcome, **settings: object
) -> None:
    on_gpu, in_ram, used = _TIERS[tier]
    room = _ACTIVATIONS if device.type == "cuda" else 0
    gc.collect()  # What the last run left on the GPU would count against this one.
    budgets = {"gpu_memory": on_gpu + room, "activation_memory": room, "host_memory": in_ram}
    found = _train(device, dtype, **budgets, **settings)
    if wrong := int((found.weights.view(torch.int32) != expected.weights.view(torch.int32)).sum()):
        raise ValueError(f"{wrong:,} of {_LAYERS * _COUNT:,} weights differ from the CPU's")
    if not torch.allclose(found.norms, expected.norms, rtol=1e-4):
        raise ValueError(f"the norms are {found.norms}, and the CPU's {expected.norms}")
    if found.stats[used] * Ranks.current().size < 3 * _LAYERS * _COUNT:
        raise ValueError(f"only {found.stats[used]:,} bytes were stored in {tier}")


def try_tiers(devices: Sequence[torch.device], swap_dir: str) -> str:
    has_bf16 = all(d == _CPU or torch.cuda.get_device_capability(d) >= (8, 0) for d in devices)
    other = torch.bfloat16 if has_bf16 else torch.float32
    for dtype, moments in ((torch.float16, "fp32"), (torch.float16, "8bit"), (other, "fp32")):
        _stage(f"training {dtype} on the CPU, with {moments} moments")
        expected = _train(_CPU, dtype, moments=moments, isa="portable")
        for device in devices:
            for tier in _TIERS:
                _stage(f"training {dtype} on {device}, with {moments} moments in {tier}")
                swap = swap_dir if tier == "swap" else None
                _try_tier(tier, device, dtype, expected, moments=moments, swap_dir=swap)
    where = "the CPU, as a simulated GPU," if _CPU in devices else "each GPU"
    return f"{_STEPS} steps on {where} gave the CPU's bits from GPU memory, RAM and swap"


def _try_peer_copies(device: torch.device, devices: Sequence[torch.device]) -> None:
    pattern = torch.arange(4 * MIB, dtype=torch.int32)
    peers = [peer for peer in devices if peer != device]
    for peer in peers:
        _stage(f"copying from {device} to {peer}")
        if not torch.equal(pattern.to(device).to(peer).cpu(), pattern):
            raise ValueError("other values arrived")


def try_ranks(devices: Sequence[torch.device], store: str) -> str:
    rank, size = int(os.environ["RANK"]), len(devices)
    device = devices[rank]
    expected = _train(_CPU, torch.float16)
    if on_gpu := device.type == "cuda":
        torch.cuda.set_device(device)
    _try_peer_copies(device, devices)
    _stage("connecting the ranks")
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    ranks = Ranks.current()
    if on_gpu:
        _stage("an all-reduce, and sending between every two GPUs")
        connect_gpus(ranks, device)
    _stage("mapping each other's memory")
    home = "on the GPUs" if gpu_memory.works(open_device(device), device, ranks) else "in RAM"
    done = "a collective and peer copies"
    if size.bit_count() == 1:  # Otherwise an average rounds.
        for tier in ("GPU memory", "RAM"):
            _stage(f"training on {size} ranks, with state in {tier}")
            _try_tier(tier, device, torch.float16, expected)
        done = "a collective, peer copies and training"
    dist.destroy_process_group()
    return f"{done} gave the right values on {size} ranks, which share weights {home}"


def main(check: str, store: str, swap_dir: str, *names: str) -> int:
    torch.set_num_threads(1)
    devices = [torch.device(name) for name in names]
    try:
        result = try_ranks(devices, store) if check == "ranks" else try_tiers(devices, swap_dir)
    except Exception as error:
        print(f"{RESULT}{type(error).__name__}:", *str(error).split(), flush=True)
        return 1
    print(f"{RESULT}{result}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
