"""A plan, for people."""

from collections.abc import Mapping

from fastoffload._planning.layout import STATE, Array, Plan, Tier
from fastoffload._sizes import format_size

_TYPICAL_ENDURANCE_TB = 1200  # A 2 TB consumer NVMe drive's rating.


def swap_written_per_step(plan: Plan) -> int:
    """With one micro-batch a step. Each further one writes the swapped gradients again."""
    return sum(
        tensor.nbytes(array)
        for tensor, tiers in zip(plan.tensors, plan.tiers, strict=True)
        for array, tier in tiers.items()
        if tier is Tier.SWAP and (tensor.has_state or array is Array.GRAD)
    )


def summarise(plan: Plan, labels: Mapping[Tier, str], notes: Mapping[Tier, str]) -> str:
    """A table with a row for each tier in `labels`."""
    total = sum(tensor.count for tensor in plan.tensors)
    trained = sum(tensor.count for tensor in plan.tensors if tensor.has_state)
    rows = [["", "weights", "gradients", "optimizer", "buffers", "total", ""]]
    for tier, label in labels.items():
        sizes = [
            plan.homed_nbytes(tier, *arrays) for arrays in ([Array.WEIGHT], [Array.GRAD], STATE)
        ]
        sizes += [plan.total_nbytes(tier) - sum(sizes), plan.total_nbytes(tier)]
        rows.append([label, *(format_size(size) if size else "-" for size in sizes), notes[tier]])
    lines = [f"fastoffload: {total:,} parameters, {trained:,} of them trained"]
    lines += [
        f"  {label:<6}{''.join(f'{cell:>11}' for cell in cells)}  {note}".rstrip()
        for label, *cells, note in rows
    ]
    if written := swap_written_per_step(plan):
        steps = _TYPICAL_ENDURANCE_TB * 10**12 // written
        lines.append(
            f"  Each step writes {format_size(written)} to swap. An SSD rated for "
            f"{_TYPICAL_ENDURANCE_TB:,} TB lasts {steps:,} such steps."
        )
    return "\n".join(lines)
