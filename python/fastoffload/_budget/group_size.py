"""How many micro-batches should pass each block together, by the plan and a measured pass."""

from collections.abc import Callable, Sequence

from fastoffload._budget.activation_budget import ActivationBudget
from fastoffload._budget.tuning import card_of
from fastoffload._compute.bundles import find_bundles
from fastoffload._planning import hardware
from fastoffload._planning.arrays import Array
from fastoffload._planning.layout import Plan, Tier
from fastoffload._planning.planner import block_sizes
from fastoffload._planning.step_time import transfer_seconds
from fastoffload._sizes import MIB
from fastoffload._store.record import Record
from fastoffload._store.store import Store
from fastoffload._system import limits

_LEAST_GAIN = 1 / 16  # Of the compute time. Less is not worth a change of dropout.
_DISK_SHARE = 0.5  # Of the free space: the most for what a group's activations push into swap.
_YIELD_SECONDS = 0.5e-3  # For a micro-batch to yield at a layer, in forward and in backward.
_WORKSPACE_NBYTES = 33 * MIB  # cuBLAS's, for each thread.
_FLOPS_PER_PARAMETER = 6  # For each token.


def even_size(count: int, most: int) -> int:
    """The least size that makes no more groups of `count` micro-batches than `most` does."""
    return -(-count // -(-count // most))


def extra_nbytes(records: Sequence[Record], plan: Plan, size: int, *, on_gpu: bool) -> int:
    """Beside activations: a block's sums in fp32, and what each thread holds when it yields."""
    sums = 2 * max(block_sizes(plan.tensors, Array.GRAD).values())
    bundles = find_bundles(record for record in records if record.spec.has_grad)
    waiting = max((sum(record.nbytes for record in each) for each in bundles), default=0)
    return sums + size * (waiting + _WORKSPACE_NBYTES * on_gpu)


def cheapest_size(
    records: Sequence[Record],
    count: int,
    tokens: int,
    card: hardware.Card,
    disk_free: int | None,
    plan_for: Callable[[int], Plan | None],
) -> int:
    """For a step of `count` micro-batches of `tokens` each. It reads no clock, so the same inputs
    always get the same answer. `plan_for` gives None for a size too large."""
    flops = _FLOPS_PER_PARAMETER * tokens * sum(record.shape.numel() for record in records)
    compute = count * flops / (card.tflops * 1e12 * hardware.SUSTAINED_SHARE)
    layers = len({record.layer for record in records})
    price = compute * _LEAST_GAIN + count * layers * _YIELD_SECONDS
    costs, alone = {}, None
    for size in sorted({even_size(count, most) for most in range(1, count + 1)}):
        if (plan := plan_for(size)) is None:
            break
        alone = alone or plan
        more = plan.seat.local_size * (alone.peak_swap_to(plan) - alone.total_nbytes(Tier.SWAP))
        if disk_free is not None and more > disk_free * _DISK_SHARE:
            break
        costs[size] = transfer_seconds(plan, -(-count // size), card, compute) + price * (size > 1)
    return min(costs, key=costs.__getitem__, default=1)


def _extra_nbytes(store: Store, size: int) -> int:
    return extra_nbytes(store.records, store.plan, size, on_gpu=store.device.type == "cuda")


def best_size(store: Store, budget: ActivationBudget | None, count: int, tokens: int) -> int:
    """After a step whose micro-batches ran one at a time."""
    if count < 2 or not budget:
        return 1

    def plan_for(size: int) -> Plan | None:
        return budget.plan_for_group(size, _extra_nbytes(store, size))

    free = limits.free_swap_nbytes(store.allocator.swap_dirs)
    return cheapest_size(store.records, count, tokens, card_of(store.device), free, plan_for)


def make_room(store: Store, budget: ActivationBudget | None, size: int) -> None:
    if budget and size > 1:
        budget.expect_group(size, _extra_nbytes(store, size))
