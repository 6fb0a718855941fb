"""Whether the arrays hold one whole step, so that nothing half done is trained on or saved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fastoffload._planning.arrays import Array
from fastoffload._store.record import Record
from fastoffload._system.autograd import in_backward
from fastoffload.errors import EngineError, UnsupportedError


class Integrity:
    def __init__(self) -> None:
        self.half_loaded: set[tuple[Record, Array]] = set()
        self.is_updating_in_backward = False  # A pass has updated some tensors, and has not ended.
        self._under_way: list[str] = []

    @contextmanager
    def amid(self, what: str) -> Iterator[None]:
        self._under_way.append(what)
        try:
            yield
        finally:
            self._under_way.remove(what)

    @contextmanager
    def loading(self, records: Sequence[Record], *arrays: Array) -> Iterator[None]:
        """If this block raises, these arrays are refused until another one has filled them."""
        loaded = {(record, array) for record in records for array in arrays}
        try:
            self.half_loaded -= loaded
            with self.amid("a load"):
                yield
        except BaseException:
            self.half_loaded |= loaded
            raise

    def backward_broke_off(self) -> bool:
        return self.is_updating_in_backward and not in_backward()

    def check_updated(self) -> None:
        if self.backward_broke_off():
            raise EngineError(
                "A backward pass broke off under update_in_backward=True, so the model is half "
                "updated and can be neither trained nor saved. Load it again, and resume from the "
                "last checkpoint."
            )

    def check(self, record: Record, array: Array) -> None:
        self.check_updated()
        if (record, array) in self.half_loaded:
            what = "weight" if array in record.spec.value_arrays else "optimizer state"
            raise EngineError(
                f"A checkpoint failed to load part way, and the {what} of {record.name} may be "
                "half old and half new. Call fastoffload.load_checkpoint(), or resume, again."
            )

    def check_all(self) -> None:
        self.check_updated()
        for record, array in sorted(self.half_loaded, key=lambda each: (each[1], each[0].index)):
            self.check(record, array)

    def check_savable(self, record: Record, array: Array) -> None:
        """A signal handler, a hook or another thread may ask for a save at any moment."""
        self.check(record, array)
        if changes := ["an update in backward"] * self.is_updating_in_backward + self._under_way:
            raise UnsupportedError(
                f"A save began in the middle of {changes[0]}, so it would hold no whole step. Let "
                "a signal handler or a hook only set a flag, and save after optimizer.step()."
            )
