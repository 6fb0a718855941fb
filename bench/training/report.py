"""A run's summary as tables for people."""

from typing import Any

from .sizes import GIB, gib
from .systems import SYSTEMS

Summary = dict[str, Any]

_TERMS = {
    "compute": "compute alone",
    "link": "link",
    "swap": "swap",
    "backward_and_update": "backward + update",
}


def render(summary: Summary) -> str:
    sections = [_heading(summary), _systems(summary), _floors(summary), _remarks(summary)]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _heading(summary: Summary) -> list[str]:
    machine, job, cap = summary["machine"], summary["job"], summary["ram_cap_bytes"]
    versions = [f"{name} {machine[name]}" for name in ("torch", "deepspeed") if machine[name]]
    hardware = [
        machine["gpu"] or "No GPU",
        f"{machine['cores']} cores of {machine['cpu']}",
        f"{gib(machine['ram_bytes'])} of RAM",
    ]
    return [
        ", ".join(hardware + versions),
        f"The shape of {job['model']} ({job['parameters']:,} parameters) with seeded random "
        f"weights, {job['dtype']}, {job['batch']} x {job['sequence']} tokens",
        f"Gradient checkpointing, clipping at {job['clip']:g}, one repeated batch"
        + (", fastoffload under Trainer" if job["loop"] == "trainer" else "")
        + (f", RAM cap {gib(cap)}" if cap else ""),
        f"Median of {job['steps']} applied steps after {job['warmup']} to warm up. Memory in GiB.",
    ]


def _systems(summary: Summary) -> list[str]:
    rows = [
        ["", "", "", "start", "RAM", "RAM", "GPU", "GPU", "swap", "loss", "loss", "fastoffload"],
        [
            *("System", "s/step", "tokens/s", "s", "PSS", "fall", "alloc.", "reserved"),
            *("per step", "first", "last", "speed-up"),
        ],
    ]
    for name, entry in summary["systems"].items():
        facts, steps = entry["facts"], entry["steps"]
        memory = [
            entry["peak_pss_bytes"],
            entry["peak_available_fall_bytes"],
            facts.get("gpu_allocated_bytes"),
            facts.get("gpu_reserved_bytes"),
            entry.get("swap_bytes_per_step"),
        ]
        rows.append(
            [
                SYSTEMS[name].title,
                "failed" if entry["error"] else _cell(entry["step_seconds"], "{:.3f}"),
                _cell(entry.get("tokens_per_second"), "{:.0f}"),
                _cell(entry["startup_seconds"], "{:.0f}"),
                *(_cell(nbytes and nbytes / GIB, "{:.2f}") for nbytes in memory),
                _cell(facts.get("first_loss"), "{:.3f}"),
                _cell(steps[-1]["loss"] if steps else None, "{:.3f}"),
                _cell(entry.get("fastoffload_speedup"), "{:.2f}x"),
            ]
        )
    return _table(rows)


def _floors(summary: Summary) -> list[str]:
    if not summary["floors"]:
        return ["No floor: it needs the compute run."]
    floors = [summary["floors"][name] for name in ("net", "strict")]
    rows = [["Floor under fastoffload's caps", "net of compute's memory", "strict: whole caps"]]
    for key, title in [
        ("ram_room_bytes", "room in RAM"),
        ("gpu_room_bytes", "room on the GPU"),
        ("h2d_bytes", "fewest bytes to the GPU"),
        ("d2h_bytes", "fewest bytes from the GPU"),
        ("swap_bytes", "fewest swap bytes"),
    ]:
        rows.append([title, *(gib(floor[key]) for floor in floors)])
    for key, title in _TERMS.items():
        rows.append([title, *(_cell(f["terms"][key], "{:.3f} s", "not measured") for f in floors)])
    rows.append(["floor", *(f"{floor['seconds']:.3f} s" for floor in floors)])
    if ratios := summary["systems"].get("fastoffload", {}).get("steps_over_floor"):
        spans = (f"{min(each):.2f}x to {max(each):.2f}x" for each in ratios.values())
        rows.append(["fastoffload's steps over it", *spans])
    rates = summary["ceilings"]["gb_per_s"].items()
    measured = ", ".join(f"{name} {rate:.3g}" for name, rate in rates if rate)
    return [*_table(rows), f"Ceilings in GB/s: {measured or 'none measured'}"]


def _remarks(summary: Summary) -> list[str]:
    lines = list(summary["notes"])
    for name, entry in summary["systems"].items():
        if retries := entry["facts"].get("gpu_allocator_retries"):
            lines.append(f"{name} had to empty torch's GPU cache to fit, {retries} times.")
        if entry["error"]:
            lines.append(f"{name} failed: {entry['error']}")
            lines += [f"    {line}" for line in entry["error_tail"][-8:]]
    return lines


def _cell(value: float | None, template: str, missing: str = "-") -> str:
    return missing if value is None else template.format(value)


def _table(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
