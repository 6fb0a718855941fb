"""Measured spans of work as a Perfetto trace, and what they say that a step waited for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

COMPUTE, WAITS = "compute", "waits"
# As fo_activity.
ACTIVITIES = (
    "H2D",
    "D2H",
    "swap read",
    "swap write",
    "gradient sums",
    "Adam",
    "GPU kernels",
    "D2D",
)

_JOIN_NANOSECONDS = 20_000
_WARM_UP_STEPS = 2  # They measure activations, and read state that has never been written.
_NEGLIGIBLE_SHARE = 0.05
_RESOURCES = {
    "the disk": ("swap read", "swap write"),
    "the workers": ("Adam", "gradient sums"),
    "PCIe": ("H2D", "D2H"),
    "the GPU": ("GPU kernels",),
    "copies between GPUs": ("D2D",),
}
_WAITS_ON_CORE = ("weights", "gradients")
_ADVICE = {
    "the disk": "Raise host_memory, set moments='8bit', or add a disk to swap_dir.",
    "the workers": "Set moments='8bit', raise gpu_memory, or give the job more CPUs.",
    "PCIe": "Raise gpu_memory or micro_batch_group, unless the copies wait for a busy GPU.",
    "the GPU": "It is busy with the pass or the update, so only a larger batch would help.",
    "copies between GPUs": "Raise gpu_memory or micro_batch_group, or join the GPUs by NVLink.",
    "reduction": "Raise micro_batch_group, so that the ranks exchange gradients less often.",
    "gpu_update": "Use a larger batch.",
    "sharing": "Even out the ranks' batches, or use fewer machines.",
}

Interval = tuple[int, int]


class Span(NamedTuple):
    track: str
    label: str
    start: int  # In nanoseconds.
    end: int


def _in_turn(spans: Iterable[Span]) -> list[Span]:
    """Of work that overlaps, as in a queue, each piece gets the time since the one before ended."""
    slices: list[Span] = []
    for span in sorted(spans, key=lambda span: span.end):
        last = slices[-1] if slices else None
        if last and last.label == span.label and span.start - last.end <= _JOIN_NANOSECONDS:
            slices[-1] = last._replace(end=span.end)
        else:
            slices.append(span._replace(start=max(span.start, last.end if last else 0)))
    return slices


def events(spans: Sequence[Span], step_ends: Sequence[int], summary: Sequence[str]) -> Any:
    """In the JSON format of Chrome's traces."""
    tracks: dict[str, list[Span]] = {name: [] for name in ("steps", COMPUTE, WAITS, *ACTIVITIES)}
    for span in spans:
        tracks[span.track].append(span)
    origin = min((span.start for span in spans), default=step_ends[0])
    for number, (start, end) in enumerate(pairwise([origin, *step_ends]), 1):
        tracks["steps"].append(Span("steps", f"step {number}", start, end))
    listed: list[dict[str, Any]] = []
    for place, (name, members) in enumerate(tracks.items(), 1):
        where = {"pid": 1, "tid": place}
        listed.append({"ph": "M", "name": "thread_name", "args": {"name": name}, **where})
        for span in _in_turn(members):
            times = {"ts": (span.start - origin) / 1e3, "dur": (span.end - span.start) / 1e3}
            listed.append({"ph": "X", "name": span.label, **times, **where})
    return {"traceEvents": listed, "metadata": {"summary": list(summary)}}


def _union(spans: Iterable[Span], within: Interval) -> list[Interval]:
    merged: list[Interval] = []
    for start, end in sorted((max(s.start, within[0]), min(s.end, within[1])) for s in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        elif start < end:
            merged.append((start, end))
    return merged


def _length(spans: Iterable[Span], within: Interval) -> int:
    return sum(end - start for start, end in _union(spans, within))


def summarise(spans: Sequence[Span], step_ends: Sequence[int]) -> list[str]:
    if len(step_ends) < 2:
        return ["It has too few steps for a summary."]
    first = min(_WARM_UP_STEPS, len(step_ends) - 1)
    within, count = (step_ends[first - 1], step_ends[-1]), len(step_ends) - first
    whole = within[1] - within[0]
    waits = defaultdict(list)
    for span in spans:
        if span.track == WAITS:
            waits[span.label].append(span)
    work = {name: [s for s in spans if s.track in tracks] for name, tracks in _RESOURCES.items()}
    busy = {name: _length(each, within) for name, each in work.items()}
    waited = {cause: _length(each, within) for cause, each in waits.items()}

    # Waits on the core go to the resource that was at work during most of them.
    on_core = [span for cause in _WAITS_ON_CORE for span in waits.get(cause, ())]
    idle = _length(on_core, within)
    during = {name: busy[name] + idle - _length(work[name] + on_core, within) for name in work}
    blame = {cause: each for cause, each in waited.items() if cause not in _WAITS_ON_CORE}
    blame[max(during, key=during.__getitem__)] = idle
    culprit = max(blame, key=blame.__getitem__)

    def shares(parts: dict[str, int]) -> str:
        listed = (
            f"{name} {part / whole:.0%}" for name, part in parts.items() if 200 * part > whole
        )
        return ", ".join(listed) or "nothing"

    verdict = f"The step waits mostly for {culprit}. {_ADVICE[culprit]}"
    if blame[culprit] < _NEGLIGIBLE_SHARE * whole:
        verdict = "The step hardly waits for the engine, so no setting of it would help."
    return [
        f"Steps {first + 1} to {len(step_ends)} took {whole / count / 1e9:.3g} s each.",
        f"Waiting for: {shares(waited)}.",
        f"Busy: {shares(busy)}.",
        verdict,
    ]
