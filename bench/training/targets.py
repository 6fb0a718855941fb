"""The speed jobs' figures, each beside what is asked of it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .report import Summary, table
from .systems import OURS

# Over the job's peer, by the kind of moments.
SPEEDUPS = {
    "reference-trainer": {"fp32": 2.5, "8bit": 3.5},
    "accumulate": {"fp32": 1.8, "8bit": 2.0},
    "disk": {"fp32": 1.4, "8bit": 3.0},
    "fits": {"fp32": 1 / 1.1},
}
_OFFLOADED = ("reference-trainer", "accumulate", "disk", "large")
_MOST_OVER_FLOOR = 1.2
_MOST_TRAFFIC_GROWTH = 1.2
_MOST_START_RATIO = 0.5
_LEAST_SHARE_OF_COMPUTE = 0.85
_LEAST_SHARE_IN_SWAP = 0.999  # Padding leaves the GPU room for a few biases' state.


class Figure(NamedTuple):
    job: str
    moments: str
    what: str
    value: float
    least: float | None = None
    most: float | None = None

    @property
    def is_met(self) -> bool:
        return (self.least or 0) <= self.value and (self.most is None or self.value <= self.most)


def rows_of(summary: Summary) -> dict[str, dict[str, Any]]:
    """fastoffload's that have a step time, by the kind of moments."""
    entries = (summary["systems"].get(name, {}) for name in OURS)
    return {entry["moments"]: entry for entry in entries if "step_seconds" in entry}


def figures(summaries: list[Summary]) -> Iterator[Figure]:
    for summary in summaries:
        for moments, entry in rows_of(summary).items():
            for what, value, least, most in _of_row(summary, entry):
                yield Figure(summary["preset"], moments, what, value, least, most)
    by_preset = {summary["preset"]: summary for summary in summaries}
    if {"large", "scaling"} <= by_preset.keys():
        yield from _of_scaling(by_preset["large"], by_preset["scaling"])


def _of_row(
    summary: Summary, entry: dict[str, Any]
) -> Iterator[tuple[str, float, float | None, float | None]]:
    preset, job = summary["preset"], summary["job"]
    is_offloaded = preset in _OFFLOADED
    yield "seconds a step", entry["step_seconds"], None, None
    if peer := entry.get("peer"):
        name, target = peer["system"], SPEEDUPS.get(preset, {}).get(entry["moments"])
        yield f"speed over {name}'s", peer["speedup"], target, None
        share = max(value for key, value in peer.items() if key.endswith("_share"))
        yield f"RAM or GPU memory over {name}'s", share, None, 1 if is_offloaded else None
        yield f"largest gap to {name}'s loss", peer["loss_gap"], None, None
        if ratio := peer.get("first_step_ratio"):
            yield f"start to first step over {name}'s", ratio, None, _MOST_START_RATIO
    if is_offloaded and "step_over_floor" in entry:
        yield "step over its floor", entry["step_over_floor"], None, _MOST_OVER_FLOOR
    if job["state_on_disk"]:
        share = entry["homes"]["swap_bytes"] / entry["optimizer_bytes"]
        yield "bytes in swap over the optimizer's", share, _LEAST_SHARE_IN_SWAP, None
    if not (later := entry.get("later")):
        return
    count = max(job["accumulate"], job["then_accumulate"])
    if preset == "large" and "share_of_compute" in later:
        what = f"tokens/s over compute alone's, {count} micro-batches"
        yield what, later["share_of_compute"], _LEAST_SHARE_OF_COMPUTE, None
    elif min(job["accumulate"], job["then_accumulate"]) == 1:
        one, many = (entry, later) if job["accumulate"] == 1 else (later, entry)
        for route in ("link", "swap"):
            if nbytes := one[f"{route}_bytes_per_step"]:
                growth = many[f"{route}_bytes_per_step"] / nbytes
                what = f"{route} bytes of {count} micro-batches over one's"
                yield what, growth, None, _MOST_TRAFFIC_GROWTH


def _of_scaling(large: Summary, small: Summary) -> Iterator[Figure]:
    scale = small["job"]["parameters"] / large["job"]["parameters"]
    sizes = f"{large['job']['model']} over {small['job']['model']}"
    for moments, big in rows_of(large).items():
        if (little := rows_of(small).get(moments)) is None:
            continue
        times = {"step": "step_seconds"}
        if big["preloaded"] == little["preloaded"]:
            times["start to first step"] = "first_step_seconds"
        for what, key in times.items():
            if big[key] and little[key]:
                growth = scale * big[key] / little[key]
                yield Figure("scaling", moments, f"{what} per parameter, {sizes}", growth, most=1)
        if little["homes"]["gpu_bytes"]:
            share = scale * big["homes"]["gpu_bytes"] / little["homes"]["gpu_bytes"]
            yield Figure("scaling", moments, f"GPU bytes per parameter, {sizes}", share)


def render(summaries: list[Summary]) -> str:
    rows = [["Job, moments: figure", "measured", "target", ""]]
    for each in figures(summaries):
        target = f">= {each.least:.3g}" if each.least else f"<= {each.most:g}" if each.most else ""
        verdict = target and ("met" if each.is_met else "MISSED")
        title = f"{each.job}, {each.moments}: {each.what}"
        rows.append([title, f"{each.value:.3f}", target, verdict])
    failures = [
        f"{summary['preset']}: {name} failed: {entry['error']}"
        for summary in summaries
        for name, entry in summary["systems"].items()
        if entry["error"]
    ]
    return "\n".join([*table(rows), *failures])
