"""One picture: for each file and rate, the held-out curves above and their gaps below."""

import argparse
from typing import Any

from matplotlib import pyplot  # type: ignore[import-not-found,unused-ignore]

from . import curves

_DASHES = {"fp32": ":", "fp16": "--", "bf16": "-"}


def main(args: argparse.Namespace) -> None:
    pyplot.switch_backend("agg")
    pyplot.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    columns: dict[str, list[tuple[curves.Curve, curves.Curve]]] = {}
    for title, found in map(curves.read, args.files):
        for pair in curves.pairs(found):
            columns.setdefault(f"{title}, rate {pair[0].rate:g}", []).append(pair)
    count = len(columns)
    figure, axes = pyplot.subplots(
        2, count, figsize=(3.6 * count, 6), sharex="col", squeeze=False, layout="constrained"
    )
    lines: dict[str, Any] = {}
    for (title, pairs), losses, gaps in zip(columns.items(), *axes, strict=True):
        for exact, small in pairs:
            for curve in (exact, small):
                label = f"{curve.format} in {curve.dtype}"
                (lines[label],) = _draw(losses, curve, curve.held_out)
            excess = zip(exact.held_out, small.held_out, strict=True)
            _draw(gaps, small, [100 * (b - a) / exact.fall for a, b in excess])
        losses.set(title=title, ylabel="Held-out loss")
        gaps.set(xlabel="Step", ylabel="Above fp32 state, % of its fall")
        gaps.axhline(0, color="black", linewidth=0.5)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(args.output, dpi=90)


def _draw(axes: Any, curve: curves.Curve, values: list[float]) -> Any:
    colour = f"C{list(curves.FORMATS).index(curve.format)}"
    return axes.plot(curve.held_out_steps, values, _DASHES[curve.dtype], color=colour, linewidth=1)
