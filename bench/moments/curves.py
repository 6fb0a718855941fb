"""Loss curves: their file, and the gaps between a run and its twin with fp32 state."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
FORMATS: dict[str, dict[str, Any]] = {
    moments + suffix: {"moments": moments, "master_weights": not suffix}
    for moments in ("fp32", "8bit", "4bit")
    for suffix in ("", "-no-master")
}
EXACT, SMALLEST = "fp32", "4bit-no-master"


@dataclass(kw_only=True, slots=True)
class Curve:
    """`train` has each step's loss, and `held_out` one for each of `held_out_steps`."""

    rate: float
    dtype: str
    format: str
    seed: int
    train: list[float] = field(default_factory=list)
    held_out_steps: list[int] = field(default_factory=list)
    held_out: list[float] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"rate {self.rate:g}, {self.dtype}, {self.format}, seed {self.seed}"

    @property
    def fall(self) -> float:
        return self.held_out[0] - self.held_out[-1]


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
    """Each run that has a twin, after that twin."""
    twins = {(c.rate, c.dtype, c.seed): c for c in curves if c.format == EXACT}
    return [
        (twins[key], curve)
        for curve in sorted(curves, key=lambda each: each.name)
        if curve.format != EXACT and (key := (curve.rate, curve.dtype, curve.seed)) in twins
    ]


def gaps(exact: list[float], small: list[float]) -> list[float]:
    """How far each loss in `small` is above its twin, as a share."""
    return [b / a - 1 for a, b in zip(exact, small, strict=True)]


def share_of_fall(exact: Curve, small: Curve) -> float:
    """From the twin's start, so that rounding the weights at first counts too."""
    return (exact.held_out[0] - small.held_out[-1]) / exact.fall


def compare(curves: list[Curve]) -> str:
    return "\n".join(
        f"{small.name}: held-out loss from {small.held_out[0]:.4f} to {small.held_out[-1]:.4f}, "
        f"against its twin's {exact.held_out[-1]:.4f}, which is "
        f"{share_of_fall(exact, small):.2%} of the fall; the worst step's loss is "
        f"{max(gaps(exact.train, small.train)):+.2%} from its twin's"
        for exact, small in pairs(curves)
    )
