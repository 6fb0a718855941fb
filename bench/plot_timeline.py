"""Draw one step of a trace that the `timeline` setting wrote. Needs matplotlib.

python -m bench.plot_timeline trace.json timeline.png
"""

import argparse
import json
import re
from pathlib import Path

from matplotlib import pyplot  # type: ignore[import-not-found,unused-ignore]

_NOT_A_LAYER = "0.6"


def _colour(label: str) -> str:
    number = re.search(r"\.(\d+)", label)
    return f"C{int(number[1]) % 7}" if number else _NOT_A_LAYER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--step", type=int, default=5)
    args = parser.parse_args()
    events = json.loads(args.trace.read_text())["traceEvents"]
    step = next(event for event in events if event["name"] == f"step {args.step}")
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
    del tracks[step["tid"]]
    figure, axes = pyplot.subplots(figsize=(10, 3.2), layout="constrained")
    for row, track in enumerate(tracks):
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == track]
        axes.broken_barh(
            [((event["ts"] - step["ts"]) / 1e3, event["dur"] / 1e3) for event in slices],
            (row - 0.4, 0.8),
            facecolors=[_colour(event["name"]) for event in slices],
        )
    axes.set_yticks(range(len(tracks)), list(tracks.values()))
    axes.set_xlim(0, step["dur"] / 1e3)
    axes.set_xlabel("ms since optimizer.step()")
    axes.invert_yaxis()
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
