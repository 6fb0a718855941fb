"""Saved activations that wait in pinned RAM while the GPU is short. No bit changes.

The first that a pass saves go, since backward needs them last. Under gradient checkpointing they
are the inputs of the layers. Each comes back while the one saved after it is in use.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._compute import microbatch_threads
from fastoffload._sizes import MIB
from fastoffload._store.allocate import Allocator
from fastoffload._store.pipeline import compute_stream
from fastoffload.errors import _warn_fallbacks

PAGE_NBYTES = 4 * MIB  # Nothing smaller is offloaded.
_POOL_PAGES = 64
_LEAVING_AT_ONCE = 2
_COPY = "_fastoffload_copy"


_Page = tuple["_native.Pool", int]  # With its offset in bytes.


def _is_plain(tensor: Tensor) -> bool:
    """Its bytes and geometry are all there is to it, and one version counter watches them all.

    The parts from unsafe_chunk() share a storage, and each has a counter of its own.
    """
    whole = tensor if tensor._base is None else tensor._base
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return not is_lazy and whole.nbytes == tensor.untyped_storage().nbytes()


class _Copy:
    """Of one storage. Its pages can be reclaimed once the graph has let go of it."""

    def __init__(
        self, owner: ActivationOffload, pages: tuple[_Page, ...], data: Tensor, version: int
    ) -> None:
        self.version = version
        self.before: Callable[[], _Copy | None] = lambda: None
        self.pages = pages
        self.transfer = owner.start_copy(data, pages, to_device=False)  # The latest one.
        self._owner, self._nbytes = owner, len(data)
        self._data: Tensor | None = None

    @property
    def away_nbytes(self) -> int:
        return self._nbytes if self._data is None else 0

    def send_for(self) -> Tensor:
        if self._data is None:
            data = torch.empty(self._nbytes, dtype=torch.uint8, device=self._owner.device)
            _native.finish_copy(self.transfer)
            self.transfer = self._owner.start_copy(data, self.pages, to_device=True)
            self._data = data
            self._owner.nbytes -= self._nbytes
        return self._data

    def restore(self) -> Tensor:
        data = self.send_for()
        if before := self.before():
            before.send_for()
        _native.finish_copy(self.transfer)
        return data


class Offloaded:
    """A saved tensor, without its memory."""

    def __init__(self, tensor: Tensor, copy: _Copy) -> None:
        self._copy = copy
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._witness = tensor.detach()  # It keeps the version counter through the next line.
        self._witness.data = tensor.new_empty(0)

    def restore(self) -> Tensor | None:
        """None if it has been modified since it was saved."""
        if self._witness._version != self._copy.version:
            return None
        storage = self._copy.restore().untyped_storage()
        return self._witness.new_empty(0).set_(storage, *self._geometry)


class ActivationOffload:
    """`spare_ram` says, when it is first needed, how much RAM the budget has left for this."""

    def __init__(
        self, allocator: Allocator, device: torch.device, spare_ram: Callable[[], int]
    ) -> None:
        self.device = device
        self.wanted = 0  # How many bytes should be away from the device.
        self.nbytes = 0  # How many are.
        self.most_nbytes = 0  # Since the pass began.
        self.lacks_ram = False
        self.free_pages: list[_Page] = []
        self._allocator = allocator
        self._pools: list[list[_Page]] = []
        self._copies: list[weakref.ref[_Copy]] = []
        self._spare_ram = cache(spare_ram)
        self._leaving: deque[_native.Copy] = deque()
        self._last: dict[int, Callable[[], _Copy | None]] = {}  # By micro-batch of the group.

    def reclaim(self) -> None:
        """Counts afresh from the copies that live. A destructor would swallow a Ctrl-C, and lose
        its pages to it."""
        if not self._pools:
            return
        copies = [copy for ref in self._copies if (copy := ref())]
        taken = {page for copy in copies for page in copy.pages}
        self.free_pages = [page for pool in self._pools for page in pool if page not in taken]
        self.nbytes = sum(copy.away_nbytes for copy in copies)
        self._copies = [weakref.ref(copy) for copy in copies]

    def begin_pass(self) -> None:
        self.finish_leaving()  # Which gives back what a failed pass had lent.
        self.wanted, self.most_nbytes = 0, self.nbytes

    def start_copy(
        self, data: Tensor, pages: tuple[_Page, ...], *, to_device: bool
    ) -> _native.Copy:
        stream = compute_stream(self.device)
        return _native.start_copy(
            self._allocator.device, to_device, data, pages, PAGE_NBYTES, stream
        )

    def finish_leaving(self) -> None:
        while self._leaving:
            _native.finish_copy(self._leaving.popleft())

    def take(self, tensor: Tensor) -> Offloaded | None:
        """None if it is to stay."""
        if len(self._leaving) >= _LEAVING_AT_ONCE:
            _native.finish_copy(self._leaving.popleft())
        if not (tensor.requires_grad and tensor.device == self.device and _is_plain(tensor)):
            return None
        storage = tensor.untyped_storage()
        copy = getattr(storage, _COPY, lambda: None)()
        if copy is None or copy.version != tensor._version:
            # A weight's storage is a part of its pool, and cannot be resized.
            worthwhile = storage.nbytes() >= PAGE_NBYTES and storage.resizable()
            copy = self._send_out(tensor) if worthwhile and self.nbytes < self.wanted else None
        return Offloaded(tensor, copy) if copy else None

    def _send_out(self, tensor: Tensor) -> _Copy | None:
        storage = tensor.untyped_storage()
        count = -(-storage.nbytes() // PAGE_NBYTES)
        while len(self.free_pages) < count:
            if not self._add_pool():
                return None
        pages = tuple(self.free_pages.pop() for _ in range(count))
        data = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
        copy = _Copy(self, pages, data, tensor._version)
        self._copies.append(weakref.ref(copy))
        self.nbytes += copy.away_nbytes
        self._leaving.append(copy.transfer)
        member = turn.index if (turn := microbatch_threads.current()) else 0
        copy.before, self._last[member] = self._last.get(member, copy.before), weakref.ref(copy)
        setattr(storage, _COPY, weakref.ref(copy))
        self.most_nbytes = max(self.most_nbytes, self.nbytes)
        return copy

    def _add_pool(self) -> bool:
        allowed = self._spare_ram() // PAGE_NBYTES
        count = min(allowed - len(self._pools) * _POOL_PAGES, _POOL_PAGES)
        if count <= 0:
            self.lacks_ram = True
            return False
        _warn_fallbacks(
            "the GPU is short of memory, so some saved activations wait in RAM. To avoid the "
            "copies, raise gpu_memory or activation_memory, or use a smaller batch."
        )
        pool, _ = self._allocator.in_ram(count * PAGE_NBYTES)
        self._allocator.pinner.pin(pool)
        self._pools.append([(pool, index * PAGE_NBYTES) for index in range(count)])
        self.free_pages += self._pools[-1]
        return True
