"""One exchange: averaging some gradients over the ranks, on their way to their owners.

The bits must not depend on which gradients travel together. The order of a collective's sums does,
so beyond two ranks the sums are made here, in rank order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastoffload._planning.layout import BUFFER_ALIGNMENT, round_up
from fastoffload._ranks.transport import Form, Parcel, Transfer, Transport
from fastoffload._ranks.world import Ranks
from fastoffload._store.record import Record

Deliver = Callable[[Mapping[Record, Tensor | None]], None]

_PIECE_COUNT = 1 << 23  # Bounds the temporaries.
_LEAST_SPLIT_COUNT = 1 << 16
_MOST_PADDING = 0.25


@dataclass(slots=True)
class Item:
    record: Record
    senders: list[int]
    grad: Tensor | None  # This rank's, flat.
    dropped: bool = False


def _average(parts: Sequence[Tensor], rank_count: int, out: Tensor) -> Tensor:
    for start in range(0, len(out), _PIECE_COUNT):
        first, *others = (part[start : start + _PIECE_COUNT] for part in parts)
        if rank_count == 2:  # As the reduce-scatter has it, and DistributedDataParallel too.
            total = first * 0.5
            for other in others:
                total += other * 0.5
        else:
            total = first.to(torch.float32, copy=True)
            for other in others:
                total += other
            total *= 1 / rank_count
        out[start : start + _PIECE_COUNT] = total
    return out


class Averager:
    def __init__(self, ranks: Ranks, transport: Transport, deliver: Deliver) -> None:
        self._ranks = ranks
        self._transport = transport
        self._deliver = deliver

    def stages(self, items: Sequence[Item]) -> Iterator[Transfer]:
        """On every rank. Each transfer must finish before the next is asked for."""
        results: list[Tensor | None] = []
        if layout := self._even_rows(items):
            yield self._reduce_scatter(items, *layout, results)
        else:
            parts: list[list[Tensor]] = []
            yield self._scatter(items, parts)
            transfer = self._collect(items, parts, results)
            if any(len(self._spans(item.record)) > 1 for item in items):
                yield transfer
        self._deliver(
            {
                item.record: None if result is None else result.view(item.record.shape)
                for item, result in zip(items, results, strict=True)
                if not item.dropped
            }
        )

    def _even_rows(self, items: Sequence[Item]) -> tuple[list[slice], int] | None:
        """Each item's place in its owner's row, and the rows' length, if a collective will do."""
        dense = all(len(item.senders) == 2 for item in items)
        alike = len({item.record.dtype for item in items}) == 1
        if not (self._ranks.size == 2 and self._transport.has_reduce_scatter and dense and alike):
            return None
        places, ends = [], [0, 0]
        for record in (item.record for item in items):
            start = round_up(ends[record.spec.owner], BUFFER_ALIGNMENT)
            ends[record.spec.owner] = start + record.shape.numel()
            places.append(slice(start, ends[record.spec.owner]))
        length = round_up(max(ends), BUFFER_ALIGNMENT)
        return (places, length) if min(ends) > length * (1 - _MOST_PADDING) else None

    def _reduce_scatter(
        self, items: Sequence[Item], places: list[slice], length: int, results: list[Tensor | None]
    ) -> Transfer:
        dtype = items[0].record.dtype
        rows = self._transport.buffer(2 * length, dtype).view(2, length)
        for item, place in zip(items, places, strict=True):
            assert item.grad is not None
            torch.mul(item.grad, 0.5, out=rows[item.record.spec.owner, place])
            item.grad = None
        total = self._transport.buffer(length, dtype)
        for item, place in zip(items, places, strict=True):
            results.append(total[place] if item.record.spec.owner == self._ranks.rank else None)
        return self._transport.start_reduce_scatter(rows, total)

    def _spans(self, record: Record) -> list[tuple[int, slice]]:
        """Who sums which elements. Beyond two ranks all take a share, to spare the owner."""
        count, size = record.shape.numel(), self._ranks.size
        if size == 2 or count < _LEAST_SPLIT_COUNT:
            return [(record.spec.owner, slice(0, count))]
        return [(r, slice(count * r // size, count * (r + 1) // size)) for r in range(size)]

    def _scatter(self, items: Sequence[Item], parts: list[list[Tensor]]) -> Transfer:
        """Send each span to its adder. `parts` gets, for each item, those that this rank adds."""
        me = self._ranks.rank
        sends: defaultdict[int, list[Tensor]] = defaultdict(list)
        receives: defaultdict[int, list[Form]] = defaultdict(list)
        own: list[list[Tensor | None]] = []  # None stands for a part that is to be received.
        for item in items:
            grad, item.grad = item.grad, None
            own.append([])
            for adder, span in self._spans(item.record):
                if adder == me:
                    for sender in item.senders:
                        own[-1].append(grad[span] if grad is not None and sender == me else None)
                        if sender != me:
                            receives[sender].append((span.stop - span.start, item.record.dtype))
                elif grad is not None:
                    sends[adder].append(grad[span])
        transfer, arriving = self._transport.start_packed(sends, receives)
        for item, mine in zip(items, own, strict=True):
            pairs = zip(mine, item.senders, strict=False)
            parts.append([next(arriving[rank]) if part is None else part for part, rank in pairs])
        return transfer

    def _collect(
        self, items: Sequence[Item], parts: list[list[Tensor]], results: list[Tensor | None]
    ) -> Transfer:
        """Make the sums and send them to the owners, for whom `results` gets the whole tensors."""
        me, size = self._ranks.rank, self._ranks.size
        sends: list[Parcel] = []
        receives: list[Parcel] = []
        for item in items:
            record, mine = item.record, parts.pop(0)
            if record.spec.owner != me:
                results.append(None)
                if mine:
                    sends.append(
                        (_average(mine, size, torch.empty_like(mine[0])), record.spec.owner)
                    )
                continue
            # The sum may overwrite what was received, but autograd may have shared its own.
            theirs = [part for part, rank in zip(mine, item.senders, strict=True) if rank != me]
            reusable = theirs and len(theirs[0]) == record.shape.numel()
            whole = (
                theirs[0]
                if reusable
                else self._transport.buffer(record.shape.numel(), record.dtype)
            )
            results.append(whole)
            for adder, span in self._spans(record):
                if adder == me:
                    _average(mine, size, whole[span])
                else:
                    receives.append((whole[span], adder))
        return self._transport.start(sends, receives)
