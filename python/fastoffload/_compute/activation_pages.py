"""The pages of pinned RAM and of swap that hold offloaded activations. They are made on demand."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._planning.layout import checksums_nbytes
from fastoffload._sizes import MIB
from fastoffload._store.allocate import Allocator

PAGE_NBYTES = 4 * MIB
_POOL_PAGES = 64

Slot = tuple["_native.Swap", int]  # A page of swap, with its offset in bytes.


def page_count(nbytes: int) -> int:
    return -(-nbytes // PAGE_NBYTES)


class Pages:
    def __init__(self, allocator: Allocator) -> None:
        self.free: list[Tensor] = []
        self.free_slots: list[Slot] = []
        self.most = self.most_slots = 0  # As planned.
        self._allocator = allocator
        self._pools: list[tuple[Tensor, ...]] = []
        self._slots: list[Slot] = []

    @property
    def count(self) -> int:
        """Of RAM."""
        return sum(map(len, self._pools))

    def allow(self, ram_nbytes: int, swap_nbytes: int, *, is_idle: bool) -> None:
        """With no page in use, what exceeds that is given back."""
        self.most, self.most_slots = ram_nbytes // PAGE_NBYTES, page_count(swap_nbytes)
        if is_idle:
            while self.count > self.most:
                self._pools.pop()
            if len(self._slots) > self.most_slots:
                self._slots = []
            self.recount((), ())

    def recount(self, taken: Collection[Tensor], taken_slots: Collection[Slot]) -> None:
        self.free = [page for pool in self._pools for page in pool if page not in taken]
        self.free_slots = [slot for slot in reversed(self._slots) if slot not in taken_slots]

    def grow(self) -> bool:
        if (count := min(self.most - self.count, _POOL_PAGES)) <= 0:
            return False
        pool, extent = self._allocator.in_ram(count * PAGE_NBYTES)
        self._allocator.pinner.pin(pool)
        self._pools.append(extent.as_tensor(torch.uint8, count * PAGE_NBYTES).split(PAGE_NBYTES))
        self.free += self._pools[-1]
        return True

    def write(self, pages: Collection[Tensor]) -> tuple[Slot, ...]:
        """To swap, which outgrows the plan rather than fail."""
        if (missing := len(pages) - len(self.free_slots)) > 0:
            nbytes = max(self.most_slots - len(self._slots), missing) * PAGE_NBYTES
            checksums, _ = self._allocator.in_ram(checksums_nbytes(nbytes))
            swap = self._allocator.in_swap(nbytes, checksums).swap
            assert swap is not None
            added = [(swap, offset) for offset in range(0, nbytes, PAGE_NBYTES)]
            self._slots += added
            self.free_slots += reversed(added)
        slots = tuple(self.free_slots.pop() for _ in pages)
        for page, (swap, offset) in zip(pages, slots, strict=True):
            _native.swap_write(swap, page, offset)
        return slots

    def read(self, slots: Collection[Slot], pages: Collection[Tensor]) -> None:
        for page, (swap, offset) in zip(pages, slots, strict=True):
            _native.swap_read(swap, page, offset)
