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
    "reduction": "reduction",
}


def render(summary: Summary) -> str:
    sections = [part(summary) for part in (_heading, _systems, _floors, _ours, _remarks)]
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
        f"weights, {job['dtype']}, {job['batch']} x {job['sequence']} tokens"
        + (f" on each of {job['ranks']} ranks" if job["ranks"] > 1 else "")
        + (", which share a GPU" if 0 < (machine["cards"] or 0) < job["ranks"] else ""),
        ("Gradient checkpointing" if job["checkpointing"] else "No gradient checkpointing")
        + f", {job['moments']} moments, clipping at {job['clip']:g}, one repeated batch"
        + (", evaluation after every step" if job["evaluate"] else "")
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
        ("gpu_room_bytes", "room on each GPU"),
        ("h2d_bytes", "fewest bytes to the GPU"),
        ("d2h_bytes", "fewest bytes from the GPU"),
        ("swap_bytes", "fewest swap bytes"),
    ]:
        rows.append([title, *(gib(floor[key]) for floor in floors)])
    for key in floors[0]["terms"]:
        cells = (_cell(floor["terms"][key], "{:.3f} s", "not measured") for floor in floors)
        rows.append([_TERMS[key], *cells])
    rows.append(["floor", *(f"{floor['seconds']:.3f} s" for floor in floors)])
    if ratios := summary["systems"].get("fastoffload", {}).get("steps_over_floor"):
        spans = (f"{min(each):.2f}x to {max(each):.2f}x" for each in ratios.values())
        rows.append(["fastoffload's steps over it", *spans])
    rates = summary["ceilings"]["gb_per_s"].items()
    measured = ", ".join(f"{name} {rate:.3g}" for name, rate in rates if rate)
    return [*_table(rows), f"Ceilings in GB/s: {measured or 'none measured'}"]


def _ours(summary: Summary) -> list[str]:
    entry = summary["systems"].get("fastoffload")
    if not entry or not entry["ram_by_phase"]:
        return []
    rows = [["fastoffload's phases", "s", "PSS", "fall"]]
    for phase, peaks in entry["ram_by_phase"].items():
        seconds = entry["seconds_by_phase"].get(phase, 0)
        rows.append([phase, f"{seconds:.1f}", *(f"{n / GIB:.2f}" for n in peaks.values())])
    lines = [*_table(rows), f"Peak RAM: {gib(entry['peak_ram_bytes'])}, in {entry['peak_phase']}"]
    if homes := entry.get("homes"):
        lines.append(
            f"The engine holds {gib(homes['gpu_bytes'])} on GPUs, {gib(homes['host_bytes'])} in "
            f"RAM and {gib(homes['swap_bytes'])} in swap. The rest of the peak is "
            f"{gib(entry['process_memory_bytes'])}."
        )
    if entry["losses"]:
        lines.append("Loss: " + ", ".join(f"{loss:.5f}" for loss in entry["losses"]))
    if gaps := entry.get("loss_gaps"):
        lines.append("Gap to the compared run's: " + ", ".join(f"{gap:.1e}" for gap in gaps))
    if reduced := entry.get("reduced_bytes_per_step"):
        waited = entry["reduction_wait_seconds_per_step"]
        lines.append(f"A step reduces {gib(reduced)} and waits {waited:.2f} s for that.")
    if saved := entry["facts"].get("saved_bytes"):
        lines.append(f"save_model wrote {gib(saved)}.")
    return lines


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
