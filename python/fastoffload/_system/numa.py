"""Which NUMA node a pool goes on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from fastoffload import _native


class Nodes:
    """One rank's account of the machine's free memory. Each of `rank_count` ranks keeps one."""

    def __init__(
        self, topology: _native.Topology, workers: _native.Workers, rank_count: int
    ) -> None:
        self._topology = topology
        self._rank_count = rank_count
        self._crews = Counter(_native.worker_nodes(workers))
        self._loads: Counter[int] = Counter()
        self._chosen: dict[Hashable, int] = {}

    def for_update(self, tensor: Hashable, count: int) -> int:
        """The node whose workers are to update `tensor`. Each worker gets as many elements."""
        if tensor not in self._chosen:
            node = min(self._crews, key=lambda n: (self._loads[n] + count) / self._crews[n])
            self._loads[node] += count
            self._chosen[tensor] = node
        return self._chosen[tensor]

    def take(self, near: int, nbytes: int, *, is_shared: bool) -> int:
        """`near`, or the nearest node with room. Every rank makes a private pool like this one."""
        return _native.place(self._topology, near, nbytes * (1 if is_shared else self._rank_count))
