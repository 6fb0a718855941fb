"""The state and the working memory of the rules that a library computes, and the core does not."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

Shape = tuple[int, ...]


class LibraryRule(NamedTuple):
    # The fp32 arrays, by their keys in the library's state, and each one's shape from the weight's.
    state: Mapping[str, Callable[[Shape], Shape]]
    temporary_nbytes: int  # For each element: the most that the library's step allocates at once.
    flops: Callable[[Shape], int] = lambda _: 0  # Of its products of matrices, which are in bf16.


def _newton_schulz_flops(shape: Shape) -> int:
    """For torch's five iterations, each of three products."""
    short, long = sorted(shape)
    return 5 * 2 * short * short * (2 * long + short)


_VECTOR = {"RMS": lambda _: (), "exp_avg_sq": tuple}
_MATRIX = {
    "RMS": lambda _: (),
    "exp_avg_sq_row": lambda shape: shape[:-1],
    "exp_avg_sq_col": lambda shape: (*shape[:-2], shape[-1]),
}
_FACTORS = {
    "row_var": lambda shape: (*shape[:-1], 1),
    "col_var": lambda shape: (*shape[:-2], 1, shape[-1]),
}

LIBRARY_RULES = {
    "muon": LibraryRule({"momentum_buffer": tuple}, 14, _newton_schulz_flops),
    "adafactor_torch": LibraryRule({"variance": tuple}, 12),
    "adafactor_torch_factored": LibraryRule(_FACTORS, 8),
    "adafactor_transformers": LibraryRule(_VECTOR, 8),
    "adafactor_transformers_momentum": LibraryRule({**_VECTOR, "exp_avg": tuple}, 8),
    "adafactor_transformers_factored": LibraryRule(_MATRIX, 8),
    "adafactor_transformers_factored_momentum": LibraryRule({**_MATRIX, "exp_avg": tuple}, 8),
}
