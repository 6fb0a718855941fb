"""A plan, for people."""

from collections.abc import Mapping, Sequence

from fastoffload._planning.arrays import GRADIENT, STATE, Array
from fastoffload._planning.layout import Plan, Tier
from fastoffload._planning.traffic import is_all_on_gpu
from fastoffload._sizes import format_size

TYPICAL_ENDURANCE_TB = 1200  # A 2 TB consumer NVMe drive's rating.


def swap_written_per_step(plan: Plan) -> int:
    """With one micro-batch a step. Each further one writes the swapped gradients again.

    A shared weight counts on the machine's first rank, whichever rank writes it.
    """
    return plan.offload.swap + sum(
        tensor.nbytes(array)
        for tensor, tiers in zip(plan.tensors, plan.tiers, strict=True)
        for array, tier in tiers.items()
        if tier is Tier.SWAP
        and (tensor.rule or array is Array.GRAD)
        and not (plan.seat.local_rank and array in tensor.value_arrays)
    )


def _streamed_count(plan: Plan) -> int:
    chosen = ((plan.tensors[index], plan.tiers[index]) for index in plan.updated_on_gpu)
    return sum(tensor.count for tensor, tiers in chosen if not is_all_on_gpu(tiers))


def _describe_offload(plans: Sequence[Plan]) -> str:
    sizes = {"RAM": sum(p.offload.ram for p in plans), "swap": sum(p.offload.swap for p in plans)}
    parts = " and ".join(f"{format_size(size)} in {tier}" for tier, size in sizes.items() if size)
    return parts and f"Of the buffers, offloaded activations take {parts}."


def summarise(plans: Sequence[Plan], labels: Mapping[Tier, str], notes: Mapping[Tier, str]) -> str:
    """A table for the ranks of one machine together, with a row for each tier in `labels`."""
    tensors, seat = plans[0].tensors, plans[0].seat
    total = sum(tensor.count for tensor in tensors)
    trained = sum(tensor.count for tensor in tensors if tensor.rule)
    rows = [["", "weights", "gradients", "optimizer", "buffers", "total", ""]]
    for tier, label in labels.items():
        sizes = [
            sum(plan.stored_nbytes(tier, *arrays) for plan in plans)
            for arrays in ([Array.WEIGHT], GRADIENT, STATE)
        ]
        everything = sum(plan.total_nbytes(tier) for plan in plans)
        sizes += [everything - sum(sizes), everything]
        rows.append([label, *(format_size(size) if size else "-" for size in sizes), notes[tier]])
    lines = [f"fastoffload: {total:,} parameters, {trained:,} of them trained"]
    if seat.shares_weights:
        here = "" if seat.local_size == seat.size else f", {seat.local_size} on this machine"
        lines[0] += f", on {seat.size} ranks{here}"
    width = max(6, *map(len, labels.values()))
    lines += [
        f"  {label:<{width}}{''.join(f'{cell:>11}' for cell in cells)}  {note}".rstrip()
        for label, *cells, note in rows
    ]
    if streamed := sum(map(_streamed_count, plans)):
        lines.append(f"  The GPU updates {streamed / trained:.0%} of the trained ones over PCIe.")
    if seat.local_size > 1:
        lent = any(plan.stored_nbytes(Tier.DEVICE, Array.WEIGHT) for plan in plans)
        source = "each other's GPUs" if lent else "RAM, and none from another GPU"
        lines.append(f"  The ranks copy weights from {source}.")
    if offloaded := _describe_offload(plans):
        lines.append(f"  {offloaded}")
    if written := sum(map(swap_written_per_step, plans)):
        steps = TYPICAL_ENDURANCE_TB * 10**12 // written
        lines.append(
            f"  Each step writes {format_size(written)} to swap. An SSD rated for "
            f"{TYPICAL_ENDURANCE_TB:,} TB lasts {steps:,} such steps."
        )
    return "\n".join(lines)
