"""How much of the GPU to keep free for a measured peak, and how much of that peak to offload. The
engine and its forecast share this."""

from typing import NamedTuple

from fastoffload._planning.layout import Plan

GROUP_SHARE = 0.75  # Of the GPU: the most that a group which nobody asked for may need on it.
SLACK_SHARE = 64  # Of the GPU: added to every margin, and the least that is worth taking back.
DOUBT_SHARE = 16  # Of a need that is only predicted.
_ROOM_SHARE = 7 / 8  # Of the GPU. Activations leave rather than take the rest from the buffers.
_FRAGMENT_SHARE = 4  # Of the need. torch's allocator strands up to a fifth as much again.
_ROUNDING_SHARE = 16  # Of the GPU. Tensors leave whole, so up to one more does than is wanted.


class Need(NamedTuple):
    """Of activations, in bytes."""

    whole: int  # On the GPU, if none are offloaded.
    least: int  # If all are that can be.
    movable: int = 0

    @classmethod
    def of(cls, nbytes: int, movable: int) -> "Need":
        movable = min(movable, max(nbytes, 0))
        return cls(nbytes, nbytes - movable, movable)

    def covering(self, other: "Need | None") -> "Need":
        return Need(*map(max, self, other or self))


def with_margin(need: int, total: int, largest_block: int = 0) -> int:
    """Even a small need has fragments the size of its largest tensors, the gradients."""
    return need + max(need // _FRAGMENT_SHARE, largest_block) + total // SLACK_SHARE


def is_tight(need: int, free: int) -> bool:
    return need + need // _FRAGMENT_SHARE * 3 // 4 > free


def beside_exchange(need: int, plan: Plan) -> int:
    """A plan sets room aside for the exchange of gradients, which a peak includes."""
    return max(need - plan.exchange_nbytes, 0)


def room_for(need: Need, total: int, largest_block: int, plan: Plan) -> Need:
    rooms = (beside_exchange(with_margin(each, total, largest_block), plan) for each in need[:2])
    return Need(next(rooms), next(rooms), need.movable)


def room_to_make(wanted: Need, total: int) -> int:
    return min(wanted.whole, max(int(total * _ROOM_SHARE), wanted.least))


def without_margin(nbytes: int) -> int:
    return max(nbytes, 0) * _FRAGMENT_SHARE // (_FRAGMENT_SHARE + 1)


def to_offload(wanted: Need, room: int, total: int, plan: Plan) -> int:
    """A room that is only tight is not worth the copies. A peak includes the gradient queue."""
    need = without_margin(wanted.whole)
    is_short = need + need // DOUBT_SHARE > room + plan.grad_queue_nbytes
    if not (is_short or room_to_make(wanted, total) < wanted.whole):
        return 0
    return min(without_margin(wanted.whole - room) + total // _ROUNDING_SHARE, wanted.movable)
