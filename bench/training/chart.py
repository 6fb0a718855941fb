"""Draws fastoffload's speed over each job's peer, with the targets. Needs matplotlib."""

import argparse
import sys
from pathlib import Path

from .report import Summary
from .saved import read_summary
from .systems import SYSTEMS
from .targets import SPEEDUPS, rows_of

_BARS = {"fp32": ("fp32 moments", "#1f77b4"), "8bit": ("8-bit moments", "#d95f02")}
_HEIGHT = 0.36


def _title(summary: Summary, peer: str) -> str:
    job = summary["job"]
    count = f"{job['accumulate']} x " if job["accumulate"] > 1 else ""
    tokens = f"{count}{job['batch']} x {job['sequence']} tokens"
    return f"{job['model'].upper()}, {tokens}\nover {SYSTEMS[peer].title}"


def draw(summaries: list[Summary], output: Path) -> None:
    from matplotlib import pyplot  # type: ignore[import-not-found,unused-ignore]

    pyplot.switch_backend("agg")
    pyplot.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    figure, axes = pyplot.subplots(figsize=(8, 1.1 + 0.8 * len(summaries)), layout="constrained")
    titles, legend = {}, {}
    for place, summary in enumerate(summaries):
        for moments, entry in rows_of(summary).items():
            label, colour = _BARS[moments]
            middle = place + (list(_BARS).index(moments) - 0.5) * _HEIGHT
            speedup = entry["peer"]["speedup"]
            legend[label] = axes.barh(middle, speedup, _HEIGHT * 0.9, color=colour)
            target = SPEEDUPS.get(summary["preset"], {}).get(moments, 0)
            if target:
                ends = middle - _HEIGHT / 2, middle + _HEIGHT / 2
                legend["Target"] = axes.vlines(target, *ends, color="black", linewidth=2)
            axes.text(0, middle, f"  {speedup:.2f}x", color="white", weight="bold", va="center")
            titles[place] = _title(summary, entry["peer"]["system"])
    axes.axvline(1, color="black", linewidth=0.5, linestyle=":")
    axes.set_yticks(list(titles), list(titles.values()))
    axes.invert_yaxis()
    cards = ", ".join(sorted({summary["machine"]["gpu"] or "no GPU" for summary in summaries}))
    axes.set(xlabel=f"Speed as a multiple of the peer's ({cards})")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(output, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.training.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="from --json")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")
    args = parser.parse_args(argv)
    summaries = []
    for path in args.files:
        try:
            summary = read_summary(path)
        except ValueError as error:
            print(f"Left out: {error}", file=sys.stderr)
            continue
        if any("peer" in entry for entry in rows_of(summary).values()):
            summaries.append(summary)
        else:
            print(f"Left out: {path} lacks fastoffload or its peer", file=sys.stderr)
    if not summaries:
        parser.error("no file compares fastoffload with a peer; give those of the speed jobs")
    draw(summaries, args.output)


if __name__ == "__main__":
    main()
