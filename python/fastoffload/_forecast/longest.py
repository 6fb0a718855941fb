"""The longest sequence that a job could train on, found by planning it."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from fastoffload._forecast.advice import SHORT_OF
from fastoffload._planning.remedies import Foresee
from fastoffload._planning.scenario import Forecast, Shortage

_LENGTHS = [eighths << shift for shift in range(4, 19) for eighths in range(8, 16)]


class Longest(NamedTuple):
    tokens: int  # 0 if not even a short one fits.
    limit: Shortage | None  # Of the next longer one. None: there is no longer one to try.

    def describe(self) -> str:
        if not self.tokens:
            return "No shorter sequence fits either."
        why = "no position"
        if limit := self.limit:
            why = f"too little {SHORT_OF[limit.resource]} for {limit.what}"
        return f"The longest sequence that fits has {self.tokens:,} tokens. Past it there is {why}."


def longest_sequence(forecast: Forecast, foresee: Foresee, positions: int | None) -> Longest:
    """To within an eighth. `positions` is the most that the model takes."""
    now = forecast.scenario
    most = positions or max(_LENGTHS[-1], now.seq_len)
    lengths = sorted(each for each in {*_LENGTHS, now.seq_len, most} if each <= most)
    place = lengths.index(now.seq_len)

    @cache
    def at(length: int) -> Forecast:
        return forecast if length == now.seq_len else foresee(replace(now, seq_len=length))

    span = (place + 1, len(lengths)) if forecast.fits else (0, place)
    count = bisect_left(lengths, True, *span, key=lambda length: not at(length).fits)
    limit = at(lengths[count]).shortages[0] if count < len(lengths) else None
    return Longest(lengths[count - 1] if count else 0, limit)
