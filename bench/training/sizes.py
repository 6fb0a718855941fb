"""Byte counts to and from text."""

import re

MIB = 1 << 20
GIB = 1 << 30

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}


def size(text: str) -> int:
    """Read ``"1024"``, ``"8.2GiB"`` or ``"64 GB"`` as a number of bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if match is None or match[2] not in _UNITS:
        raise ValueError(f"{text!r} is not a size such as 32GiB")
    return int(float(match[1]) * _UNITS[match[2]])


def gib(nbytes: float) -> str:
    return f"{nbytes / GIB:.2f} GiB"
