"""The values behind a tensor that user code holds: a weight, a gradient, or optimizer state.

Each is a flat array in the dtype that the user sees, whatever form and place it is stored in.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from fastoffload._grads.gradients import Gradients
from fastoffload._planning.arrays import Array
from fastoffload._store import masters
from fastoffload._store.record import Record
from fastoffload._store.shared.publish import EDITING
from fastoffload._store.store import Store
from fastoffload.errors import UnsupportedError


class Source:
    """An array that is shown as it is stored, as optimizer state is."""

    def __init__(self, store: Store, record: Record, array: Array, dtype: torch.dtype) -> None:
        self.store = store
        self.record = record
        self.array = array
        self.dtype = dtype

    @property
    def shape(self) -> torch.Size:
        spec = self.record.spec.arrays.get(self.array)
        return self.record.form(spec)[1] if spec else self.record.shape

    @property
    def device(self) -> torch.device:
        """Where it is stored now. Another rank's values come to RAM."""
        place = self.record.places.get(self.array)
        return place.tensor.device if place else torch.device("cpu")

    @property
    def compute_device(self) -> torch.device:
        return self.store.device

    @property
    def is_written_here(self) -> bool:
        return self.store.owns(self.record)

    @property
    def is_stored_as_shown(self) -> bool:
        """Then `read` returns the array's own memory."""
        return self.array in self.record.places

    def edit_dtype(self, *, is_assignment: bool) -> torch.dtype:
        """What an edit is computed in. An assignment only moves values of the dtype shown."""
        return self.dtype

    def read(self, span: slice, dtype: torch.dtype, device: torch.device) -> Tensor:
        """`dtype` is the one shown, or that of an edit. The result must not be written."""
        return self.store.read(self.record, self.array, span).to(device, dtype)

    def editing(self) -> AbstractContextManager[None]:
        """On every rank. In this block, the one that `is_written_here` may `write`."""
        return self.store.changing(f"{EDITING} the optimizer state of {self.record.name}")

    def write(self, span: slice, values: Tensor) -> None:
        self.store.write(self.record, self.array, span, values)

    def settle(self) -> None:
        """Before an operation, while none of the store's memory is in use."""
        self.store.flush(self.record)
        self.store.trim()

    def note_copy(self) -> None:
        """User code now holds a copy, and may put it back."""


class WeightSource(Source):
    def __init__(
        self, store: Store, record: Record, dtype: torch.dtype, check_use: Callable[[Record], None]
    ) -> None:
        super().__init__(store, record, Array.WEIGHT, dtype)
        self._check_use = check_use

    @property
    def device(self) -> torch.device:
        return self.store.shown_device(self.record)

    @property
    def is_stored_as_shown(self) -> bool:
        return self.dtype == self.record.dtype and self.device == self.record.weight.device

    def edit_dtype(self, *, is_assignment: bool) -> torch.dtype:
        has_master = Array.LOW in self.record.spec.arrays
        return torch.float32 if has_master and not is_assignment else self.dtype

    def read(self, span: slice, dtype: torch.dtype, device: torch.device) -> Tensor:
        self._check_use(self.record)
        if dtype != self.record.dtype and self.record.low is not None:
            return self.store.read_master(self.record, span, device)
        return super().read(span, dtype, device)

    def editing(self) -> AbstractContextManager[None]:
        return self.store.changing(f"{EDITING} {self.record.name}", [self.record])

    def write(self, span: slice, values: Tensor) -> None:
        self.store.write_weight(self.record, span, values)

    def note_copy(self) -> None:
        if self.dtype == self.record.dtype:
            self.store.undo.note_copy(self.record)


def gradient_dtype(record: Record) -> torch.dtype:
    """fp16 could not show an unscaled gradient's small values."""
    return torch.float32 if record.dtype == torch.float16 else record.user_dtype


class GradientSource(Source):
    """Unscaled, clipped as far as clipping was asked for, and averaged over the ranks."""

    def __init__(self, store: Store, record: Record, gradients: Gradients) -> None:
        super().__init__(store, record, Array.GRAD, gradient_dtype(record))
        self.gradients = gradients

    @property
    def device(self) -> torch.device:
        """Its parameter's, as torch has it."""
        return self.store.shown_device(self.record)

    @property
    def is_stored_as_shown(self) -> bool:
        return False

    def edit_dtype(self, *, is_assignment: bool) -> torch.dtype:
        return torch.float32

    def read(self, span: slice, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.gradients.read(self.record, span, device).to(dtype)

    def editing(self) -> AbstractContextManager[None]:
        return self.gradients.editing(self.record)

    def write(self, span: slice, values: Tensor) -> None:
        self.gradients.write(self.record, span, values)


class DetachedSource(Source):
    """Values that the engine has let go of, as the old ones after `p.data = new`."""

    values: Tensor | None

    @classmethod
    def take_over(cls, source: Source, values: Tensor | None) -> None:
        """The views of `source` follow. None stands for values that went with another rank."""
        source.__class__ = cls
        vars(source).update(values=values, gradients=None, _check_use=None)

    def _flat(self) -> Tensor:
        if self.values is None:
            raise UnsupportedError(
                f"This tensor showed the gradient or the optimizer state of {self.record.name} on "
                "another rank, and its model has been released since. Clone it before that."
            )
        return self.values.view(-1)

    @property
    def shape(self) -> torch.Size:
        return self._flat().shape

    @property
    def device(self) -> torch.device:
        return self._flat().device

    @property
    def is_written_here(self) -> bool:
        return True

    @property
    def is_stored_as_shown(self) -> bool:
        return True

    def read(self, span: slice, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._flat()[span].to(device, dtype)

    def settle(self) -> None:
        pass

    def editing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def write(self, span: slice, values: Tensor) -> None:
        self._flat()[span] = values


def copy_of(source: Source, target: Tensor) -> Tensor:
    """Fill the flat `target`, with no temporary larger than a piece."""
    for span in masters.spans(len(target)):
        target[span] = source.read(span, source.dtype, target.device)
    source.note_copy()
    return target
