"""Memory for code that goes past torch's dispatcher: numpy, `data_ptr()` and `other.data = ...`.

It gets a copy. For as long as anyone holds the copy of a weight, what is written to it reaches the
weight before that is next used, and the copy follows the weight. After `param.data = x`, the memory
of `x` is such a copy.
"""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from fastoffload._compute.blocks import Inputs, PassObserver
from fastoffload._params.sources import Source, WeightSource, copy_of
from fastoffload._store import masters
from fastoffload._store.record import Record
from fastoffload._store.store import Store
from fastoffload.errors import UnsupportedError

# The oldest torch has it only with CUDA. Without it, what was given is watched for good.
_use_count = getattr(torch._C, "_storage_Use_Count", lambda _: math.inf)


def snapshot(source: Source, device: torch.device) -> Tensor:
    count, purpose = source.shape.numel(), f"a copy of {source.record.name}"
    with torch.inference_mode(False):
        if device.type == "cpu":
            return copy_of(source, source.store.allocator.scratch(count, source.dtype, purpose))
        return copy_of(source, torch.empty(count, dtype=source.dtype, device=device))


def _checksums(values: Tensor) -> list[int]:
    return [zlib.crc32(p.cpu().view(torch.uint8).numpy().data) for (p,) in masters.pieces(values)]


@dataclass(slots=True)
class _Export:
    source: WeightSource
    values: Tensor
    checksums: list[int]
    loans: list[StorageWeakRef] = field(default_factory=list)  # A storage for each taker.
    is_kept: bool = False  # Until the next pass or step, though nobody holds it.
    given: torch.UntypedStorage | None = None  # That of `values`, if user code made it.


class Exports(PassObserver):
    def __init__(self, store: Store) -> None:
        self._exports: dict[tuple[Record, torch.dtype, torch.device], _Export] = {}
        self._is_busy = False
        # Parameters that hold an export until the next pass or step, and what makes each let go.
        self.borrowers: dict[Record, Callable[[Record], None]] = {}
        # Weights that were given another as `.data`. In a swap, that one is replaced next.
        self.ties: dict[Record, Source] = {}
        store.copies.append(self)

    def of(self, source: WeightSource, device: torch.device, *, keep: bool = False) -> Tensor:
        """The whole weight, flat."""
        key = source.record, source.dtype, device
        if key not in self._exports:
            self._drop_unheld(even_kept=False)
            values = snapshot(source, device)
            self._exports[key] = _Export(source, values, _checksums(values))
        export = self._exports[key]
        export.is_kept |= keep
        with torch.inference_mode(False):
            lent: Tensor = from_dlpack(to_dlpack(export.values))
        export.loans.append(StorageWeakRef(lent.untyped_storage()))
        return lent

    def adopt(self, source: WeightSource, given: Tensor) -> None:
        """`given` is contiguous, and has the weight's values."""
        storage = given.untyped_storage()
        with torch.inference_mode(False):
            values = torch.empty(0, dtype=given.dtype, device=given.device)
            values.set_(storage, given.storage_offset(), (given.numel(),), (1,))
        self._drop_unheld(even_kept=False)
        key = source.record, source.dtype, given.device
        self._exports[key] = _Export(source, values, _checksums(values), given=storage)

    def forget(self, record: Record) -> None:
        """Its copies keep the values that they have."""
        self.flush(record)
        self.ties.pop(record, None)
        self._exports = {key: each for key, each in self._exports.items() if key[0] is not record}

    @contextmanager
    def _busy(self) -> Iterator[None]:
        try:
            self._is_busy = True
            yield
        finally:
            self._is_busy = False

    def _store_edits(self, export: _Export) -> None:
        if self._is_busy or (checksums := _checksums(export.values)) == export.checksums:
            return
        source, step = export.source, masters.PIECE_COUNT
        with self._busy(), source.editing():
            for index, (old, new) in enumerate(zip(export.checksums, checksums, strict=True)):
                if old != new and source.is_written_here:
                    span = slice(index * step, (index + 1) * step)
                    source.write(span, export.values[span].to(source.device))
        self._refresh([source.record])

    def _refresh(self, records: Sequence[Record]) -> None:
        changed = set(records) if self._exports and not self._is_busy else ()
        for export in [each for each in self._exports.values() if each.source.record in changed]:
            with self._busy():
                export.checksums = _checksums(copy_of(export.source, export.values))

    def _drop_unheld(self, *, even_kept: bool) -> None:
        ours = Counter(
            each.given._cdata for each in self._exports.values() if each.given is not None
        )
        # Each tensor counts as a use of its storage, and so does the storage's Python object.
        held = {at for at, count in ours.items() if _use_count(at) > count + 1}
        for key, export in list(self._exports.items()):
            export.loans = [loan for loan in export.loans if not loan.expired()]
            is_held = export.loans or (export.given is not None and export.given._cdata in held)
            if not (is_held or (export.is_kept and not even_kept)):
                self._store_edits(export)
                del self._exports[key]

    def flush(self, record: Record) -> None:
        for export in [each for each in self._exports.values() if each.source.record is record]:
            self._store_edits(export)

    def flush_all(self) -> None:
        while self.borrowers:
            record, let_go = self.borrowers.popitem()
            let_go(record)
        self._drop_unheld(even_kept=True)
        for export in list(self._exports.values()):
            self._store_edits(export)

    def begin_pass(self, inputs: Inputs) -> None:
        while self.ties:
            record, other = self.ties.popitem()
            is_trained = record.param.requires_grad or other.record.param.requires_grad
            if is_trained and isinstance(other, WeightSource):
                raise UnsupportedError(
                    f"{record.name} was given {other.record.name} as its .data, and two weights "
                    "cannot share memory. Use copy_(), or tie the parameters before training."
                )
        self.flush_all()

    @contextmanager
    def outdating(self, records: Sequence[Record]) -> Iterator[None]:
        yield
        self._refresh(records)
