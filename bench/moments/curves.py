"""Loss curves: their file, and the gaps between the two runs of a pair."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

MOMENTS = ("fp32", "8bit")


@dataclass(kw_only=True, slots=True)
class Curve:
    """`train` has each step's loss, and `held_out` one for each of `held_out_steps`."""

    seed: int
    moments: str
    train: list[float] = field(default_factory=list)
    held_out_steps: list[int] = field(default_factory=list)
    held_out: list[float] = field(default_factory=list)


def write(path: Path, title: str, settings: dict[str, Any], curves: list[Curve]) -> None:
    plain = {name: value for name, value in settings.items() if not isinstance(value, Path)}
    content = {"title": title, "settings": plain, "curves": [asdict(curve) for curve in curves]}
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(content, separators=(",", ":")) + "\n")
    partial.replace(path)


def read(path: Path) -> tuple[str, list[Curve]]:
    content = json.loads(path.read_text())
    return content["title"], [Curve(**curve) for curve in content["curves"]]


def pairs(curves: list[Curve]) -> list[tuple[Curve, Curve]]:
    """For each seed that has both, its fp32 run and its 8-bit run."""
    found = {(curve.seed, curve.moments): curve for curve in curves}
    return [
        (exact, found[seed, "8bit"])
        for (seed, moments), exact in sorted(found.items())
        if moments == "fp32" and (seed, "8bit") in found
    ]


def gaps(exact: list[float], small: list[float]) -> list[float]:
    """How far each loss in `small` is above its twin, as a share, as far as both runs got."""
    return [b / a - 1 for a, b in zip(exact, small, strict=False)]


def compare(curves: list[Curve]) -> str:
    lines = []
    for exact, small in pairs(curves):
        lines.append(
            f"Seed {exact.seed}: held-out loss from {exact.held_out[0]:.4f} to "
            f"{exact.held_out[-1]:.4f} with fp32 moments and {small.held_out[-1]:.4f} with 8 bits "
            f"({gaps(exact.held_out, small.held_out)[-1]:+.3%}); the worst step's loss is "
            f"{max(gaps(exact.train, small.train)):+.2%} from its twin's"
        )
    finals = [exact.held_out[-1] for exact, _ in pairs(curves)]
    if len(finals) > 1:
        spread = (max(finals) - min(finals)) / statistics.fmean(finals)
        lines.append(f"With fp32 moments, the seeds end within {spread:.3%} of each other")
    return "\n".join(lines)
