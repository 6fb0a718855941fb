"""Prints how one file's runs compare, and says whether they agree."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from .jobs import ENGINES
from .plain import Steps
from .train import OVERFLOWS, STEPS

# Two fp16 runs may err in opposite directions, and the noise is itself the worst of one sample.
_NOISE_FACTOR = 4
_RATE_TOLERANCE = 1e-15  # A few roundings of a double, at a peak of 0.001 or less.


def is_whole(run: dict[str, Any]) -> bool:
    return len(run["steps"]) == STEPS


def _worst(gaps: Iterable[float]) -> float:
    """max() would pass over a NaN."""
    return max((math.inf if math.isnan(gap) else abs(gap) for gap in gaps), default=math.inf)


def _loss(step: dict[str, Any]) -> float:
    return float(sum(step["losses"]))


def _norm(step: dict[str, Any]) -> float:
    return float(step["log"]["grad_norm"])


def _loss_gap(left: Steps, right: Steps) -> float:
    return _worst(_loss(a) - _loss(b) for a, b in zip(left, right, strict=True))


def _norm_gap(left: Steps, right: Steps, left_out: set[int]) -> float:
    """Adam hides a gradient that is wrong by a factor from the loss, but the norm shows it."""
    pairs = enumerate(zip(left, right, strict=True), 1)
    return _worst(_norm(a) / _norm(b) - 1 for number, (a, b) in pairs if number not in left_out)


def _rises(steps: Steps) -> set[int]:
    """The steps at whose end the scale doubled.

    DeepSpeed divides their gradient by the new scale, which halves it. ZeRO-3 logs that norm.
    """
    return {a["step"] for a, b in itertools.pairwise(steps) if b["scales"][0] > a["scales"][0]}


def _scales(steps: Steps) -> str:
    """Powers of two, with an x after a step that was skipped."""
    return " ".join(f"{math.log2(s['scales'][0]):g}{'x' * s['skipped']}" for s in steps)


def _check(holds: bool, line: str) -> bool:
    print(f"  {'ok  ' if holds else 'FAIL'} {line}")
    return holds


def _ran(engine: str, run: dict[str, Any]) -> bool:
    steps = run["steps"]
    holds = is_whole(run) and run["status"] == 0
    signs = {step[key] for step in steps for key in ("is_deepspeed", "has_imported_deepspeed")}
    holds &= signs == {engine == "deepspeed"}
    line = f"{len(steps)} steps, status {run['status']}, {'with' if any(signs) else 'without'}"
    _check(holds, f"{engine}: {line} DeepSpeed loaded")
    if not holds:
        print("\n".join(f"       | {line[:200]}" for line in run["output"].splitlines()[-15:]))
    return holds


def _schedules_agree(theirs: Steps, ours: Steps) -> bool:
    pairs = list(zip(theirs, ours, strict=True))
    gap, peak = _worst(a["rate"] - b["rate"] for a, b in pairs), max(a["rate"] for a in theirs)
    rates = _check(gap <= _RATE_TOLERANCE, f"learning rate: worst gap {gap:.3g}, peak {peak:.3g}")
    same = all((a["scales"], a["skipped"]) == (b["scales"], b["skipped"]) for a, b in pairs)
    moves = [b["scales"][0] / a["scales"][0] for a, b in itertools.pairwise(theirs)]
    line = f"loss scale: {moves.count(0.5)} falls and {moves.count(2)} rises; log2, x if skipped"
    scales = _check(same, line)
    print(f"         deepspeed   {_scales(theirs)}\n         fastoffload {_scales(ours)}")
    skipped = {step["step"] for step in theirs if step["skipped"]}
    injected = _check(skipped == set(OVERFLOWS), "just the injected overflows were skipped")
    return rates and scales and injected


def _training_agrees(theirs: Steps, ours: Steps, plain: dict[str, Steps], max_norm: float) -> bool:
    exact, rounded = plain["fp32"], plain["fp16"]
    gap, noise = _loss_gap(ours, theirs), _loss_gap(rounded, exact)
    losses = _check(
        gap <= _NOISE_FACTOR * noise,
        f"loss, from {_loss(theirs[0]):.3f} to {_loss(theirs[-1]):.3f}: worst gap {gap:.2e}, "
        f"fp16 noise {noise:.2e}",
    )
    others = {"deepspeed": theirs, "fastoffload": ours}
    others |= {name: steps for name, steps in plain.items() if name not in ("fp32", "fp16")}
    gaps = ", ".join(f"{name} {_loss_gap(steps, exact):.2e}" for name, steps in others.items())
    print(f"         against fp32: {gaps}")
    rises = _rises(theirs)
    if halved := [n for n in sorted(rises) if _norm(ours[n - 1]) < 2 * max_norm]:
        print(f"         DeepSpeed halves the gradient of steps {halved}, beyond what is clipped")
    left_out = rises | {step["step"] for step in theirs + ours if step["skipped"]}
    gap, noise = _norm_gap(ours, theirs, left_out), _norm_gap(rounded, exact, left_out)
    line = f"gradient norm: worst relative gap {gap:.2e}, fp16 noise {noise:.2e}"
    return _check(gap <= _NOISE_FACTOR * noise, line) and losses


def agrees(name: str, record: dict[str, Any], max_norm: float) -> bool:
    print(f"{name} (ZeRO-{record['config'].get('zero_optimization', {}).get('stage', 0)})")
    checks = [_ran(engine, record[engine]) for engine in ENGINES]
    if not all(is_whole(record[engine]) for engine in ENGINES):
        return False
    theirs, ours = (record[engine]["steps"] for engine in ENGINES)
    checks.append(_schedules_agree(theirs, ours))
    checks.append(_training_agrees(theirs, ours, record["plain"], max_norm))
    return all(checks)
