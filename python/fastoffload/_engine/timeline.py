"""Recording the first steps of training, for the `timeline` setting."""

import json
import os
import struct
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path

from fastoffload._compute.block import Block
from fastoffload._compute.blocks import PassObserver
from fastoffload._planning import trace
from fastoffload._planning.trace import Span
from fastoffload._store.record import Record
from fastoffload._system.autograd import in_backward
from fastoffload._system.waits import Stalls

STEP_COUNT = 6  # Recording stops after these, so the setting may stay on for a long run.
SPAN_CAPACITY = 1 << 21  # Between two steps. Only the part in use takes memory.
_SPAN = struct.Struct("QQII")  # As the C header's fo_span.


def _block_names(records: Sequence[Record]) -> dict[int, str]:
    """The module that holds a block's parameters."""
    paths = defaultdict(list)
    for record in records:
        paths[record.spec.block].append(record.name.split("."))
    names = {}
    for block, each in paths.items():
        columns = zip(*(path[:-1] for path in each), strict=False)
        shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns)]
        names[block] = ".".join(shared or each[0])
    return names


class Timeline(PassObserver):
    """It holds nothing of the engine, so that it can be finished when that is collected."""

    def __init__(
        self,
        path: Path,
        records: Sequence[Record],
        take_spans: Callable[[bool], tuple[bytes, int]],
        stalls: Stalls,
        rank: int,
    ) -> None:
        self._path = path.with_stem(f"{path.stem}-rank{rank}") if rank else path
        self._names = _block_names(records)
        self._tensor_names = [self._names[record.spec.block] for record in records]
        self._take_spans: Callable[[bool], tuple[bytes, int]] | None = take_spans
        self._stalls = stalls
        self._pid = os.getpid()
        self._spans: list[Span] = []
        self._lost_count = 0
        self._step_ends: list[int] = []
        self._computing: Span | None = None
        stalls.log = []

    def enter_block(self, block: Block) -> None:
        """A pass has come to this block, and so has left the one before."""
        if not self._take_spans:
            return
        label = f"{'backward' if in_backward() else 'forward'} {self._names[block.index]}"
        now = time.monotonic_ns()
        if self._computing:
            self._spans.append(self._computing._replace(end=now))
        self._computing = Span(trace.COMPUTE, label, now, now)

    def end_step(self) -> None:
        """Before its update, so that a step holds one whole update however that overlaps."""
        if self._take_spans:
            self._computing = None
            self._step_ends.append(time.monotonic_ns())
            self._collect(stop=False)
            if len(self._step_ends) == STEP_COUNT:
                self.finish()

    def _collect(self, *, stop: bool) -> None:
        while self._take_spans:
            data, lost_count = self._take_spans(stop)
            self._lost_count += lost_count
            if not data:
                return
            self._spans += (
                Span(trace.ACTIVITIES[activity], self._tensor_names[tensor], start, end)
                for start, end, tensor, activity in _SPAN.iter_unpack(data)
            )

    def finish(self) -> None:
        if not self._take_spans or self._pid != os.getpid():
            return
        self._collect(stop=True)
        self._take_spans = None
        spans, self._spans = self._spans, []
        spans += (Span(trace.WAITS, *wait) for wait in self._stalls.log or ())
        self._stalls.log = None
        if not self._step_ends:  # A model that was only evaluated must not replace a real trace.
            return
        lines = trace.summarise(spans, self._step_ends)
        if self._lost_count:
            lines.append(f"{self._lost_count:,} pieces of work were too many to record.")
        try:
            self._path.write_text(json.dumps(trace.events(spans, self._step_ends, lines)))
        except OSError as error:
            warnings.warn(
                f"fastoffload: cannot write timeline={str(self._path)!r} ({error.strerror}). "
                "Choose another file.",
                stacklevel=2,
            )
        heading = f"fastoffload: the timeline is in {self._path}. Open it in ui.perfetto.dev."
        print(heading, *lines, sep="\n  ", file=sys.stderr, flush=True)
