"""Averaging gradients over the ranks, on their way to their owners.

Ranks may skip different layers, so no order of gradients can be assumed. Each collects a bucket's
worth and then meets the others. They compare what they hold and all draw the same conclusion about
what to exchange. A rank that has no gradient for a tensor sends nothing, which counts as zeros.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from fastoffload._engine import scope
from fastoffload._engine.entry import Entry
from fastoffload._engine.ranks import Ranks
from fastoffload._engine.stalls import Stalls
from fastoffload._engine.wire import Form, Parcel, Transfer, Wire

_PIECE_COUNT = 1 << 23  # Bounds the fp32 temporaries.
_LEAST_SPLIT_COUNT = 1 << 16


class Status(IntEnum):
    FULL = 0  # It is in backward, and needs room for more.
    DONE = 1  # Its backward has ended.
    NEEDY = 2  # It wants the final gradients, to clip or to step.


def choose(
    held: Sequence[Collection[int]], excess: dict[int, int], nbytes: Callable[[int], int]
) -> list[int]:
    """The tensors to exchange. `excess` has, for each full rank, its bytes beyond a bucket."""
    offered = sorted(set().union(*held), reverse=True)
    if ready := [index for index in offered if all(index in held[rank] for rank in excess)]:
        return ready
    # Each full rank waits for something that another lacks. Backward runs from the last layer, so
    # the highest index is the one most likely to have been skipped. If it does come, it is added.
    left, chosen = dict(excess), []
    for index in offered:
        if any(rest < 0 for rest in left.values()):
            break
        chosen.append(index)
        for rank in left:
            left[rank] -= nbytes(index) * (index in held[rank])
    return chosen


def _at_end_of_backward(callback: Callable[[], None]) -> None:
    """Of the outermost one: a reentrant checkpoint runs a backward pass of its own."""

    def ended() -> None:
        if (node := torch._C._current_autograd_node()) is None:
            callback()
            return

        def node_ended(*_: object) -> None:
            hook.remove()
            _at_end_of_backward(callback)

        hook = node.register_hook(node_ended)

    torch.autograd.Variable._execution_engine.queue_callback(ended)


def _average(parts: Sequence[Tensor], rank_count: int, out: Tensor) -> Tensor:
    """Summed in fp32 and in rank order, so the bits do not depend on who does it."""
    for start in range(0, len(out), _PIECE_COUNT):
        span = slice(start, start + _PIECE_COUNT)
        total = parts[0][span].to(torch.float32, copy=True)
        for part in parts[1:]:
            total += part[span]
        out[span] = total.mul_(1 / rank_count)
    return out


@dataclass(slots=True)
class _Item:
    entry: Entry
    senders: list[int]
    grad: Tensor | None  # This rank's, flat.
    dropped: bool = False


@dataclass(slots=True)
class _Exchange:
    items: list[_Item]
    stages: Iterator[Transfer]
    transfer: Transfer | None = None


class Reducer:
    """`deliver` gets each averaged gradient on its owner, and None in its place elsewhere."""

    def __init__(
        self,
        entries: Sequence[Entry],
        ranks: Ranks,
        wire: Wire,
        stalls: Stalls,
        bucket_nbytes: int,
        deliver: Callable[[Entry, Tensor | None], None],
    ) -> None:
        self._entries = entries
        self._ranks = ranks
        self._wire = wire
        self._stalls = stalls
        self._bucket_nbytes = bucket_nbytes
        self._deliver = deliver
        self._purpose = f"reducing the gradients of a model with {len(entries)} tensors"
        self._held: defaultdict[int, deque[Tensor]] = defaultdict(deque)
        self._held_nbytes = 0
        self._exchanges: deque[_Exchange] = deque()
        self._watched_pass = -1

    def add(self, entry: Entry, grad: Tensor) -> None:
        self._held[entry.index].append(grad.view(-1))
        self._held_nbytes += grad.nbytes
        # Or a rank could leave for a collective of the application's while others wait for it.
        if scope.in_backward() and self._watched_pass != torch._C._current_graph_task_id():
            self._watched_pass = torch._C._current_graph_task_id()
            _at_end_of_backward(self._backward_ended)
        while self._held_nbytes >= self._bucket_nbytes:
            self._meet(Status.FULL)

    def settle(self) -> None:
        """Serve the other ranks until all want their gradients, and have them."""
        while self._meet(Status.NEEDY) is not Status.NEEDY:
            pass

    def drop(self, entry: Entry) -> None:
        """Only after a backward pass that raised is there anything to drop."""
        self._held_nbytes -= sum(grad.nbytes for grad in self._held.pop(entry.index, ()))
        for item in (item for exchange in self._exchanges for item in exchange.items):
            item.dropped |= item.entry is entry

    def _backward_ended(self) -> None:
        if self._watched_pass != -1:
            self._watched_pass = -1
            while self._meet(Status.DONE) is None:
                pass

    def _meet(self, status: Status) -> Status | None:
        """One round. If there was nothing left to exchange, returns the least of the statuses."""
        mine = frozenset(self._held)
        with self._stalls.on("reduction"):
            digest = hash(tuple(sorted(mine)))
            rows = self._ranks.meet(self._purpose, status, digest, self._held_nbytes)
            alike = all(row[1] == digest for row in rows)
            held = [mine] * len(rows) if alike else self._ranks.gather(mine)
        if not any(held):
            while self._exchanges:
                self._finish_transfers()
                self._advance()
            return Status(min(row[0] for row in rows))
        excess = {
            rank: nbytes - self._bucket_nbytes
            for rank, (theirs, _, nbytes) in enumerate(rows)
            if theirs == Status.FULL
        }
        chosen = choose(held, excess, lambda index: self._entries[index].weight.nbytes)
        items = [self._take(index, held) for index in chosen]
        # The wire starts again before the last exchange's sums are made, but not before its memory
        # is free.
        self._finish_transfers()
        exchange = _Exchange(items, self._exchange(items))
        exchange.transfer = next(exchange.stages)
        self._advance()
        self._exchanges.append(exchange)
        return None

    def _take(self, index: int, held: Sequence[Collection[int]]) -> _Item:
        grad = None
        if index in self._held:
            grad = self._held[index].popleft()
            self._held_nbytes -= grad.nbytes
            if not self._held[index]:
                del self._held[index]
        senders = [rank for rank, indices in enumerate(held) if index in indices]
        return _Item(self._entries[index], senders, grad)

    def _finish_transfers(self) -> None:
        for exchange in self._exchanges:
            if exchange.transfer:
                with self._stalls.on("reduction"):
                    self._wire.finish(exchange.transfer)
            exchange.transfer = None

    def _advance(self) -> None:
        for exchange in list(self._exchanges):
            exchange.transfer = next(exchange.stages, None)
            if exchange.transfer is None:
                self._exchanges = deque(each for each in self._exchanges if each is not exchange)

    def _spans(self, entry: Entry) -> list[tuple[int, slice]]:
        """Who sums which elements. Beyond two ranks all take a share, to spare the owner's link."""
        count, size = entry.shape.numel(), self._ranks.size
        if size == 2 or count < _LEAST_SPLIT_COUNT:
            return [(entry.owner, slice(0, count))]
        return [(r, slice(count * r // size, count * (r + 1) // size)) for r in range(size)]

    def _exchange(self, items: Sequence[_Item]) -> Iterator[Transfer]:
        parts: list[list[Tensor]] = []
        yield self._scatter(items, parts)
        results: list[Tensor | None] = []
        transfer = self._collect(items, parts, results)
        if any(len(self._spans(item.entry)) > 1 for item in items):
            yield transfer
        for item, result in zip(items, results, strict=True):
            if not item.dropped:
                self._deliver(item.entry, None if result is None else result.view(item.entry.shape))

    def _scatter(self, items: Sequence[_Item], parts: list[list[Tensor]]) -> Transfer:
        """Send each span to its adder. `parts` gets, for each item, those that this rank adds."""
        me = self._ranks.rank
        sends: defaultdict[int, list[Tensor]] = defaultdict(list)
        receives: defaultdict[int, list[Form]] = defaultdict(list)
        own: list[list[Tensor | None]] = []  # None stands for a part that is to be received.
        for item in items:
            grad, item.grad = item.grad, None
            own.append([])
            for adder, span in self._spans(item.entry):
                if adder == me:
                    for sender in item.senders:
                        own[-1].append(grad[span] if grad is not None and sender == me else None)
                        if sender != me:
                            receives[sender].append((span.stop - span.start, item.entry.dtype))
                elif grad is not None:
                    sends[adder].append(grad[span])
        transfer, arriving = self._wire.start_packed(sends, receives)
        for item, mine in zip(items, own, strict=True):
            pairs = zip(mine, item.senders, strict=False)
            parts.append([next(arriving[rank]) if part is None else part for part, rank in pairs])
        return transfer

    def _collect(
        self, items: Sequence[_Item], parts: list[list[Tensor]], results: list[Tensor | None]
    ) -> Transfer:
        """Make the sums and send them to the owners, for whom `results` gets the whole tensors."""
        me, size = self._ranks.rank, self._ranks.size
        sends: list[Parcel] = []
        receives: list[Parcel] = []
        for item in items:
            entry, mine = item.entry, parts.pop(0)
            if entry.owner != me:
                results.append(None)
                if mine:
                    sends.append((_average(mine, size, torch.empty_like(mine[0])), entry.owner))
                continue
            # The sum may overwrite what was received, but autograd may have shared its own.
            theirs = [part for part, rank in zip(mine, item.senders, strict=True) if rank != me]
            reusable = theirs and len(theirs[0]) == entry.shape.numel()
            whole = theirs[0] if reusable else self._wire.buffer(entry.shape.numel(), entry.dtype)
            results.append(whole)
            for adder, span in self._spans(entry):
                if adder == me:
                    _average(mine, size, whole[span])
                else:
                    receives.append((whole[span], adder))
        return self._wire.start(sends, receives)
