"""One picture: for each file, the held-out curves above and the gaps between them below."""

import argparse
from typing import Any

from matplotlib import pyplot  # type: ignore[import-not-found,unused-ignore]

from . import curves

_EXACT, _SMALL, _STEPS = "#1f77b4", "#d95f02", "#bbbbbb"
_TOLERANCE_PERCENT = 0.5


def run(args: argparse.Namespace) -> None:
    pyplot.switch_backend("agg")
    pyplot.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    count = len(args.files)
    figure, axes = pyplot.subplots(
        2, count, figsize=(4.5 * count, 5), sharex="col", squeeze=False, layout="constrained"
    )
    for path, losses, gaps in zip(args.files, *axes, strict=True):
        title, found = curves.read(path)
        pairs = curves.pairs(found)
        for exact, small in pairs:
            _draw(exact, small, losses, gaps)
        seeds = f", {len(pairs)} seeds" if len(pairs) > 1 else ""
        losses.set(title=title + seeds, ylabel="Held-out loss")
        gaps.set(xlabel="Step", ylabel="8-bit loss above fp32, %")
        for sign in (1, -1):
            gaps.axhline(sign * _TOLERANCE_PERCENT, color="black", linewidth=0.5, linestyle=":")
        for each in (losses, gaps):
            handles, labels = each.get_legend_handles_labels()
            each.legend(handles[:2], labels[:2], frameon=False)
    figure.savefig(args.output, dpi=100)


def _draw(exact: curves.Curve, small: curves.Curve, losses: Any, gaps: Any) -> None:
    losses.plot(exact.held_out_steps, exact.held_out, color=_EXACT, label="fp32 moments")
    losses.plot(small.held_out_steps, small.held_out, "--", color=_SMALL, label="8-bit moments")
    train = [100 * gap for gap in curves.gaps(exact.train, small.train)]
    held_out = [100 * gap for gap in curves.gaps(exact.held_out, small.held_out)]
    steps = range(1, len(train) + 1)
    gaps.plot(steps, train, color=_STEPS, linewidth=0.5, zorder=1, label="Each step's batch")
    gaps.plot(exact.held_out_steps[: len(held_out)], held_out, color=_SMALL, label="Held out")
