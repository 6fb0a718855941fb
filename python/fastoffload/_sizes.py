"""Sizes as people write them."""

import math
import re
from fractions import Fraction

from fastoffload.errors import ConfigError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(%|b|(?:[kmgt](?:ib|i|b)?))?")


def parse_size(name: str, value: object) -> int | Fraction:
    """Bytes, or for a percentage the share. "GB" is 10^9; "GiB" and a bare "G" are 2^30."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    text = str(value).strip().lower() if is_number or isinstance(value, str) else ""
    match = _SIZE.fullmatch(text)
    if not match:
        raise ConfigError(
            f"{name}={value!r} is not a size. Give bytes, or text like '64GiB', '64 GB' or '80%'."
        )
    number, unit = Fraction(match[1].replace("_", "")), match[2] or "b"
    if unit == "%":
        if not 0 < number <= 100:
            raise ConfigError(f"{name}={value!r} is out of range. Use above 0% and up to 100%.")
        return number / 100
    if unit == "b" and number.denominator != 1:
        raise ConfigError(
            f"{name}={value!r} is not a whole number of bytes. Add a unit, as in '1.5GiB' or '80%'."
        )
    base = 1000 if len(unit) == 2 and unit.endswith("b") else 1024
    return int(number * base ** "bkmgt".index(unit[0]))


def resolve_size(name: str, value: int | str, whole: int) -> int | None:
    """The bytes that a setting stands for, where 100% is `whole`. None for "auto"."""
    if value == "auto":
        return None
    size = parse_size(name, value)
    return size if isinstance(size, int) else int(size * whole)


def format_size(nbytes: int, *, round_up: bool = False) -> str:
    """Text that `parse_size` reads back. A size offered as a remedy must be rounded up."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes >= unit:
            tenths = math.ceil(nbytes * 10 / unit) if round_up else round(nbytes * 10 / unit)
            return f"{tenths / 10:.1f} {name}"
    return f"{nbytes} B"
