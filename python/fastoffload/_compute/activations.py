"""Saved activations that wait in pinned RAM, or in swap, while the GPU is short. No bit changes.

The first that a pass saves go, since backward needs them last. Under gradient checkpointing they
are the inputs of the layers. Each comes back while the one saved after it is in use. When RAM is
full, the oldest in it moves on to swap, while the GPU works through the kernels that are queued.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._compute import activation_pages, microbatch_threads
from fastoffload._compute.activation_pages import Pages, Slot, page_count
from fastoffload._store.allocate import Allocator
from fastoffload._store.pipeline import compute_stream

_LEAVING_AT_ONCE = 2
_MOST_SENDS = 4  # Of one storage. A loop over its slices would send all of it for each.
_COPY = "_fastoffload_copy"


def movable_nbytes(tensor: Tensor) -> int:
    """In whole pages. 0 unless its bytes and geometry are all there is to it, one version counter
    watches them all, and it fills a page.

    The parts from unsafe_chunk() share a storage, and each has a counter of its own. A weight's
    storage is a part of its pool, and cannot be resized.
    """
    storage, page = tensor.untyped_storage(), activation_pages.PAGE_NBYTES
    if not (tensor.requires_grad and storage.nbytes() >= page and storage.resizable()):
        return 0
    whole = tensor if tensor._base is None else tensor._base
    is_plain = not (tensor.is_conj() or tensor.is_neg()) and whole.nbytes == storage.nbytes()
    return is_plain * page_count(storage.nbytes()) * page


class _Copy:
    """Of one storage. It is in `pages`, in `slots` or back on the device."""

    def __init__(
        self, owner: ActivationOffload, pages: tuple[Tensor, ...], data: Tensor, version: int
    ) -> None:
        self.version = version
        self.send_count = 1
        self.before: Callable[[], _Copy | None] = lambda: None
        self.pages = pages
        self.slots: tuple[Slot, ...] = ()
        self.transfer = owner.start_copy(data, pages, to_device=False)  # The latest one.
        self._owner, self._nbytes = owner, len(data)
        self._data: Tensor | None = None

    @property
    def away_nbytes(self) -> int:
        return self._nbytes if self._data is None else 0

    def refresh(self, data: Tensor) -> bool:
        """In the same pages, if it is still there."""
        if is_in_ram := bool(self.pages) and self._data is None:
            self.transfer = self._owner.start_copy(data, self.pages, to_device=False)
            self.send_count += 1
        return is_in_ram

    def leave_ram(self) -> None:
        _native.finish_copy(self.transfer)
        if self._data is None:
            self.slots = self._owner.pages.write(self.pages)
        pages, self.pages = self.pages, ()
        self._owner.pages.free += pages

    def send_for(self) -> Tensor:
        owner = self._owner
        if self._data is None:
            if not self.pages:
                pages = owner.take_pages(len(self.slots))
                owner.pages.read(self.slots, pages)
                self.pages = pages
            slots, self.slots = self.slots, ()
            owner.pages.free_slots += slots
            data = torch.empty(self._nbytes, dtype=torch.uint8, device=owner.device)
            _native.finish_copy(self.transfer)
            self.transfer = owner.start_copy(data, self.pages, to_device=True)
            self._data = data
            owner.nbytes -= self._nbytes
        return self._data

    def restore(self) -> Tensor:
        data = self.send_for()
        self.leave_ram()
        if before := self.before():
            before.send_for()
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
    def __init__(self, allocator: Allocator, device: torch.device) -> None:
        self.device = device
        self.pages = Pages(allocator)
        self.wanted = 0  # How many bytes should be away from the device.
        self.nbytes = 0  # How many are.
        self.most_nbytes = 0  # Since the pass began.
        self.movable = 0  # How many of the pass's could be, if it `is_counting`.
        self.is_counting = False
        self.lacks_ram = False
        self._device = allocator.device
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._copies: list[weakref.ref[_Copy]] = []
        self._leaving: deque[_native.Copy] = deque()
        self._last: dict[int, Callable[[], _Copy | None]] = {}  # By micro-batch of the group.

    def _live(self) -> list[_Copy]:
        """The oldest first."""
        return [copy for ref in self._copies if (copy := ref())]

    def reclaim(self) -> None:
        """Counts afresh from the copies that live. A destructor would swallow a Ctrl-C, and lose
        its pages to it."""
        if not self.pages.count:
            return
        copies = self._live()
        pages = {page for copy in copies for page in copy.pages}
        self.pages.recount(pages, {slot for copy in copies for slot in copy.slots})
        self.nbytes = sum(copy.away_nbytes for copy in copies)
        self._copies = [weakref.ref(copy) for copy in copies]

    @property
    def held_nbytes(self) -> int:
        """The RAM that cannot be given back now."""
        return self.pages.count * activation_pages.PAGE_NBYTES if self._live() else 0

    def allow(self, ram_nbytes: int, swap_nbytes: int) -> None:
        self.finish_leaving()
        self.pages.allow(ram_nbytes, swap_nbytes, is_idle=not self._live())

    def begin_pass(self) -> None:
        self.finish_leaving()  # Which gives back what a failed pass had lent.
        self.wanted, self.most_nbytes, self.movable = 0, self.nbytes, 0
        self.lacks_ram = False
        self._counted.clear()

    def start_copy(
        self, data: Tensor, pages: tuple[Tensor, ...], *, to_device: bool
    ) -> _native.Copy:
        stream, page_nbytes = compute_stream(self.device), activation_pages.PAGE_NBYTES
        return _native.start_copy(self._device, to_device, data, pages, page_nbytes, stream)

    def finish_leaving(self) -> None:
        while self._leaving:
            _native.finish_copy(self._leaving.popleft())

    def take(self, tensor: Tensor) -> Offloaded | None:
        """None if it is to stay."""
        if len(self._leaving) >= _LEAVING_AT_ONCE:
            _native.finish_copy(self._leaving.popleft())
        if tensor.device != self.device or not (nbytes := movable_nbytes(tensor)):
            return None
        storage = tensor.untyped_storage()
        if storage not in self._counted:
            self._counted.add(storage)
            self.movable += nbytes
        copy = getattr(storage, _COPY, lambda: None)()
        if copy.send_count >= _MOST_SENDS if copy else self.nbytes >= self.wanted:
            return None
        data = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
        # One that is saved again may have been edited through `.data`, which has no version.
        if not (copy and copy.version == tensor._version and copy.refresh(data)):
            copy = self._send_out(data, tensor._version) if self.nbytes < self.wanted else None
        if copy is None:
            return None
        self._leaving.append(copy.transfer)
        return Offloaded(tensor, copy)

    def take_pages(self, count: int) -> tuple[Tensor, ...]:
        pages = self.pages
        while len(pages.free) < count and pages.grow():
            pass
        if len(pages.free) < count:
            self.finish_leaving()
            self.reclaim()
            # Those that are back on the device give theirs up for nothing.
            for copy in sorted(self._live(), key=lambda copy: bool(copy.away_nbytes)):
                if copy.pages and len(pages.free) < count:
                    copy.leave_ram()
        return tuple(pages.free.pop() for _ in range(count))

    def _has_room(self, count: int) -> bool:
        pages = self.pages
        taken = sum(len(copy.pages or copy.slots) for copy in self._live() if copy.away_nbytes)
        return count <= pages.most and taken + count <= pages.most + pages.most_slots

    def _send_out(self, data: Tensor, version: int) -> _Copy | None:
        storage = data.untyped_storage()
        if not self._has_room(count := page_count(storage.nbytes())):
            self.lacks_ram = True
            return None
        copy = _Copy(self, self.take_pages(count), data, version)
        self._copies.append(weakref.ref(copy))
        self.nbytes += copy.away_nbytes
        member = microbatch_threads.current_index()
        copy.before, self._last[member] = self._last.get(member, copy.before), weakref.ref(copy)
        setattr(storage, _COPY, weakref.ref(copy))
        self.most_nbytes = max(self.most_nbytes, self.nbytes)
        return copy
