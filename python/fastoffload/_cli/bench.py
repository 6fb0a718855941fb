"""``fastoffload bench``: the C benchmarks, which parse their own arguments."""

import signal
from collections.abc import Sequence

from fastoffload import _native

SUMMARY = "measure the bandwidth of RAM, the GPU link, swap and Adam"


def main(argv: Sequence[str]) -> int:
    # Python's handler only sets a flag, which the C code would never look at.
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return _native.bench(["fastoffload bench", *argv])
    finally:
        signal.signal(signal.SIGINT, previous)
