"""How many micro-batches should pass each block together, by the plan and a measured pass."""

import torch

from fastoffload._engine import sinks
from fastoffload._engine.engine import Engine
from fastoffload._planning import hardware
from fastoffload._planning.layout import Array
from fastoffload._planning.planner import block_sizes
from fastoffload._planning.step_time import transfer_seconds
from fastoffload._sizes import MIB

# Transfers overlap compute, and only those beyond this share of it are worth a change of dropout.
_HIDDEN_SHARE = 0.25
_TURN_SECONDS = 0.5e-3  # For a micro-batch to give way at a layer, in forward and in backward.
_WORKSPACE_NBYTES = 33 * MIB  # cuBLAS's, for each thread.
_FLOPS_PER_PARAMETER = 6  # For each token.


def even_size(count: int, most: int) -> int:
    """The least size that makes no more groups of `count` micro-batches than `most` does."""
    return -(-count // -(-count // most))


def _card(device: torch.device) -> hardware.Card:
    if device.type == "cpu":
        return hardware.CARDS[hardware.NO_GPU]
    name = hardware.card_like(torch.cuda.get_device_name(device))
    return hardware.CARDS[name or hardware.USUAL_CARD]


def _extra_nbytes(engine: Engine, size: int) -> int:
    """Beside activations: a block's sums in fp32, and what each thread holds when it gives way."""
    sums = 2 * max(block_sizes(engine.plan.tensors, Array.GRAD).values())
    bundles = sinks.bundles(entry for entry in engine.entries if entry.has_grad).values()
    waiting = max((sum(entry.weight.nbytes for entry in each) for each in bundles), default=0)
    return sums + size * (waiting + _WORKSPACE_NBYTES * (engine.device.type == "cuda"))


def best_size(engine: Engine, count: int, tokens: int) -> int:
    """After a step of `count` micro-batches of `tokens` each, run one at a time. It reads no clock,
    so the same job on the same machine always gets the same answer."""
    if count < 2 or not engine.headroom:
        return 1
    card = _card(engine.device)
    flops = _FLOPS_PER_PARAMETER * tokens * sum(spec.count for spec in engine.plan.tensors)
    compute = flops / (card.tflops * 1e12 * hardware.SUSTAINED_SHARE)
    layers = len({entry.layer for entry in engine.entries})
    price = count * (compute * _HIDDEN_SHARE + layers * _TURN_SECONDS)
    costs = {}
    for size in sorted({even_size(count, most) for most in range(1, count + 1)}):
        plan = engine.headroom.plan_for_group(size, _extra_nbytes(engine, size))
        if plan is None:
            break
        costs[size] = transfer_seconds(plan, -(-count // size), card) + price * (size > 1)
    return min(costs, key=costs.__getitem__, default=1)


def make_room(engine: Engine, size: int) -> None:
    if engine.headroom and size > 1:
        engine.headroom.expect_group(size, _extra_nbytes(engine, size))
