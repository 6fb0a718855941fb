"""Reading an array that only its owner holds, while that rank goes on with its own work."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._planning.arrays import Array
from fastoffload._planning.layout import ALIGNMENT, round_up
from fastoffload._ranks.world import Ranks
from fastoffload._store import masters
from fastoffload._store.pipeline import Pipeline
from fastoffload._store.record import Place, Record

_SUM_SQUARES = -1  # In the place of an array's number.


def _copy_out(place: Place, start: int, stop: int) -> Tensor:
    """Without the mappings and the streams that the training thread uses."""
    items = place.tensor.view(-1)[start:stop]
    if place.swap is not None:
        offset = place.address + start * items.itemsize
        skipped = offset % ALIGNMENT
        memory = mmap.mmap(-1, round_up(skipped + items.nbytes, ALIGNMENT))
        buffer = torch.frombuffer(memory, dtype=torch.uint8)
        _native.swap_read(place.swap, buffer, offset - skipped)
        return buffer[skipped : skipped + items.nbytes]
    if items.is_cpu:
        return items
    with torch.cuda.stream(torch.cuda.Stream(items.device)):
        return items.cpu()


class Remote:
    """Made by all ranks together. `moving` is held while this rank's arrays change places."""

    def __init__(
        self,
        serial: int,
        records: Sequence[Record],
        pipeline: Pipeline,
        ranks: Ranks,
        moving: threading.Lock,
    ) -> None:
        self._serial = serial
        self._records = records
        self._pipeline = pipeline
        self._ranks = ranks
        self._moving = moving
        ranks.requests.serve(serial, self._answer)

    def _ask(self, record: Record, out: Tensor, *question: int) -> None:
        what = f"the gradient or the optimizer state of {record.name}"
        self._ranks.ask(record.spec.owner, what, out, self._serial, record.index, *question)

    def read(self, record: Record, array: Array, span: slice) -> Tensor:
        dtype, shape = record.form(record.spec.arrays[array])
        start, stop, _ = span.indices(shape.numel())
        values = torch.empty(stop - start, dtype=dtype, device="cpu")
        for (piece,) in masters.pieces(values):
            self._ask(record, piece, array, start, start + len(piece))
            start += len(piece)
        return values

    def grad_sum_squares(self, record: Record) -> float:
        total = torch.empty(1, dtype=torch.float64, device="cpu")
        self._ask(record, total, _SUM_SQUARES, 0, 0)
        return float(total)

    def _answer(self, index: int, number: int, start: int, stop: int) -> Tensor:
        record = self._records[index]
        if number == _SUM_SQUARES:
            total = self._pipeline.grad_sum_squares([record])
            return torch.tensor(total, dtype=torch.float64, device="cpu")
        with self._moving:
            self._pipeline.wait([record])
            return _copy_out(record.places[Array(number)], start, stop)
