"""The table of a parameter's arrays. The C core supplies the rows that belong to an update rule."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from fastoffload import _native
from fastoffload._planning.library_rules import LIBRARY_RULES, Shape

SCALE_COUNT = 64  # The elements of packed moments that share a scale.
_ITEMSIZES = {"uint8": 1, "int16": 2, "int32": 4, "float32": 4}


class Array(IntEnum):
    """Numbered as in the C header."""

    WEIGHT = 0
    LOW = 1  # What a 16-bit weight lacks of its fp32 master.
    GRAD = 2
    CARRY = 3  # What a 16-bit gradient lacks of its fp32 sum.
    STATE_0 = 4  # These belong to the rule, which names them.
    STATE_1 = 5
    STATE_2 = 6
    STATE_3 = 7


GRADIENT = (Array.GRAD, Array.CARRY)
RULE_STATE = (Array.STATE_0, Array.STATE_1, Array.STATE_2, Array.STATE_3)
STATE = (Array.LOW, *RULE_STATE)


class ArraySpec(NamedTuple):
    name: str  # Of a rule's array, its key in the optimizer's state and in checkpoints.
    dtype: str | None  # torch's name for it. None stands for the weight's.
    elements_per_item: int = 1
    shape: Callable[[Shape], Shape] | None = None  # From the weight's, for a library's rule.

    @property
    def holds_scales(self) -> bool:
        return self.elements_per_item == SCALE_COUNT

    def item_count(self, element_count: int) -> int:
        return -(-element_count // self.elements_per_item)

    def itemsize(self, weight_itemsize: int) -> int:
        return _ITEMSIZES[self.dtype] if self.dtype else weight_itemsize


COMMON_ARRAYS = {
    Array.WEIGHT: ArraySpec("weight", None),
    Array.LOW: ArraySpec("low half", "int16"),
    Array.GRAD: ArraySpec("gradient", None),
    Array.CARRY: ArraySpec("carry", "int16"),
}


@cache
def state_arrays(rule: str | None) -> Mapping[Array, ArraySpec]:
    if library := LIBRARY_RULES.get(rule or ""):
        specs = (ArraySpec(key, "float32", shape=shape) for key, shape in library.state.items())
        return dict(zip(RULE_STATE, specs, strict=False))
    rows = _native.rules()[rule][1] if rule else ()
    return {array: ArraySpec(*row) for array, row in zip(RULE_STATE, rows, strict=False)}


def holds_state_of(held: str | None, wanted: str | None) -> bool:
    """Whether arrays made for the rule `held` will do for `wanted`. State is never given up."""
    return bool(held and wanted) and state_arrays(wanted).items() <= state_arrays(held).items()
