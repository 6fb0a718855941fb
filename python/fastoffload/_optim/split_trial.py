"""Whether the GPU should take a share of the update, found by trying both ways.

It pays where the cores bound the CPU's rate. Where RAM itself does, the link only takes bandwidth
from them. No benchmark at the start would tell, since the neighbours on a machine come and go.
"""

import time
from collections import deque

_OPENING = (True, False, True)  # The first update loads kernels, and so does not count.
_REMEMBERED = 2  # The fastest counts: an evaluation or a save can only add to a time.
_RETRY_PERIOD = 32


class SplitTrial:
    def __init__(self) -> None:
        self._count = 0
        self._seconds = {way: deque[float](maxlen=_REMEMBERED) for way in (False, True)}
        self._open: tuple[bool, float] | None = None

    def begin(self) -> bool:
        """An update starts. Returns whether to share it."""
        if self._count < len(_OPENING):
            shares = _OPENING[self._count]
        else:
            shared, alone = (min(self._seconds[way], default=0.0) for way in (True, False))
            shares = (shared < alone) != (self._count % _RETRY_PERIOD == 0)
        self._open = (shares, time.monotonic()) if self._count else None
        self._count += 1
        return shares

    def end(self) -> None:
        """The forward pass after it has ended, and so has had every new weight."""
        if self._open:
            shares, began = self._open
            self._seconds[shares].append(time.monotonic() - began)
            self._open = None
