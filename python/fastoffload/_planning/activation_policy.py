"""How much of the GPU to keep free for a measured peak. The engine and its forecast share this."""

from fastoffload._planning.layout import Plan

GROUP_SHARE = 0.75  # Of the GPU: the most that a group which nobody asked for may take.
SLACK_SHARE = 64  # Of the GPU: added to every margin, and the least that is worth taking back.
_FRAGMENT_SHARE = 4  # Of the need. torch's allocator strands up to a fifth as much again.


def with_margin(need: int, total: int, largest_block: int = 0) -> int:
    """Even a small need has fragments the size of its largest tensors, the gradients."""
    return need + max(need // _FRAGMENT_SHARE, largest_block) + total // SLACK_SHARE


def is_tight(need: int, free: int) -> bool:
    return need + need // _FRAGMENT_SHARE * 3 // 4 > free


def beside_exchange(need: int, plan: Plan) -> int:
    """A plan sets room aside for the exchange of gradients, which a peak includes."""
    return max(need - plan.exchange_nbytes, 0)
