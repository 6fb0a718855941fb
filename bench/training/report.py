"""A run's summary as tables for people."""

from typing import Any

from .sizes import GIB, gib
from .systems import OURS, SYSTEMS

Summary = dict[str, Any]

_TERMS = {
    "compute": "compute alone",
    "link": "link",
    "swap": "swap",
    "backward_and_update": "backward + update",
    "reduction": "reduction",
}


def render(summary: Summary) -> str:
    sections = [_heading(summary), _systems(summary)]
    for name in [name for name in OURS if name in summary["systems"]] or OURS[:1]:
        sections += [part(summary, name) for part in (_floors, _ours, _comparison)]
    sections.append(_remarks(summary))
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
        + (f" in each of {job['accumulate']} micro-batches" if job["accumulate"] > 1 else "")
        + (f" on each of {job['ranks']} ranks" if job["ranks"] > 1 else "")
        + (", which share a GPU" if 0 < (machine["cards"] or 0) < job["ranks"] else ""),
        ("Gradient checkpointing" if job["checkpointing"] else "No gradient checkpointing")
        + f", {job['moments']} moments, clipping at {job['clip']:g}, one repeated batch"
        + (", evaluation after every step" if job["evaluate"] else "")
        + (", under Trainer" if job["loop"] == "trainer" else "")
        + (f", RAM cap {gib(cap)}" if cap else ""),
        f"Median of {job['steps']} applied steps after {job['warmup']} to warm up. Memory in GiB.",
    ]


def _systems(summary: Summary) -> list[str]:
    rows = [
        [
            *("", "", "", "start", "to first", "RAM", "RAM", "GPU", "GPU"),
            *("link", "swap", "loss", "loss", "fastoffload"),
        ],
        [
            *("System", "s/step", "tokens/s", "s", "step, s", "PSS", "fall", "alloc.", "reserved"),
            *("per step", "per step", "first", "last", "speed-up"),
        ],
    ]
    for name, entry in summary["systems"].items():
        facts, steps = entry["facts"], entry["steps"]
        memory = [
            entry["peak_pss_bytes"],
            entry["peak_available_fall_bytes"],
            facts.get("gpu_allocated_bytes"),
            facts.get("gpu_reserved_bytes"),
            entry.get("link_bytes_per_step") or None,
            entry.get("swap_bytes_per_step"),
        ]
        rows.append(
            [
                SYSTEMS[name].title,
                _cell(entry.get("step_seconds"), "{:.3f}", "failed"),
                _cell(entry.get("tokens_per_second"), "{:.0f}"),
                _cell(entry["startup_seconds"], "{:.0f}"),
                _cell(entry["first_step_seconds"], "{:.1f}"),
                *(_cell(nbytes and nbytes / GIB, "{:.2f}") for nbytes in memory),
                _cell(facts.get("first_loss"), "{:.3f}"),
                _cell(steps[-1]["loss"] if steps else None, "{:.3f}"),
                _cell(entry.get("fastoffload_speedup"), "{:.2f}x"),
            ]
        )
    return table(rows)


def _floors(summary: Summary, name: str) -> list[str]:
    entry = summary["systems"].get(name, {})
    if not summary["floors"]:
        return ["No floor: it needs the compute run."]
    if name != OURS[0] and "floors" not in entry:
        return []
    floors = [entry.get("floors", summary["floors"])[label] for label in ("net", "strict")]
    rows = [[f"Floor under {name}'s caps", "net of compute's memory", "strict: whole caps"]]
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
    if ratios := entry.get("steps_over_floor"):
        spans = (f"{min(each):.2f}x to {max(each):.2f}x" for each in ratios.values())
        rows.append([f"{name}'s steps over it", *spans])
    rates = summary["ceilings"]["gb_per_s"].items()
    measured = ", ".join(f"{name} {rate:.3g}" for name, rate in rates if rate)
    return [*table(rows), f"Ceilings in GB/s: {measured or 'none measured'}"]


def _ours(summary: Summary, name: str) -> list[str]:
    entry = summary["systems"].get(name)
    if not entry or not entry["ram_by_phase"]:
        return []
    rows = [[f"{name}'s phases", "s", "PSS", "fall"]]
    for phase, peaks in entry["ram_by_phase"].items():
        seconds = entry["seconds_by_phase"].get(phase, 0)
        rows.append([phase, f"{seconds:.1f}", *(f"{n / GIB:.2f}" for n in peaks.values())])
    lines = [*table(rows), f"Peak RAM: {gib(entry['peak_ram_bytes'])}, in {entry['peak_phase']}"]
    if homes := entry.get("homes"):
        lines.append(
            f"The engine holds {gib(homes['gpu_bytes'])} on GPUs, {gib(homes['host_bytes'])} in "
            f"RAM and {gib(homes['swap_bytes'])} in swap. The rest of the peak is "
            f"{gib(entry['process_memory_bytes'])}."
        )
    if summary["job"]["state_on_disk"] and "optimizer_bytes" in entry:
        lines.append(f"The low halves and moments are {gib(entry['optimizer_bytes'])}.")
    if entry["losses"]:
        lines.append("Loss: " + ", ".join(f"{loss:.5f}" for loss in entry["losses"]))
    if gaps := entry.get("loss_gaps"):
        lines.append("Gap to the compared run's: " + ", ".join(f"{gap:.1e}" for gap in gaps))
    if reduced := entry.get("reduced_bytes_per_step"):
        waited = entry["reduction_wait_seconds_per_step"]
        lines.append(f"A step reduces {gib(reduced)} and waits {waited:.2f} s for that.")
    if saved := entry["facts"].get("saved_bytes"):
        lines.append(f"save_model wrote {gib(saved)}.")
    return lines + list(entry["facts"].get("timeline", ()))


def _comparison(summary: Summary, name: str) -> list[str]:
    entry, lines = summary["systems"].get(name, {}), []
    if peer := entry.get("peer"):
        parts = {"ram": "RAM", "gpu_allocated": "GPU allocated", "gpu_reserved": "GPU reserved"}
        shares = (f"{v} {peer[f'{k}_share']:.0%}" for k, v in parts.items() if f"{k}_share" in peer)
        lines += [
            f"{name} is {peer['speedup']:.2f}x as fast as {SYSTEMS[peer['system']].title}.",
            f"It used {'no more' if peer['memory_held'] else 'MORE'} memory: {', '.join(shares)}.",
        ]
        if ratio := peer.get("first_step_ratio"):
            lines.append(f"From its start to the end of its first step took {ratio:.2f}x as long.")
    if later := entry.get("later"):
        lines.append(
            f"With {summary['job']['then_accumulate']} in each step, micro-batches make "
            f"{later['tokens_per_second']:.0f} tokens/s, "
            f"{_cell(later.get('share_of_compute'), '{:.0%}')} of compute alone. A step takes "
            f"{later['step_seconds']:.3f} s, {gib(later['link_bytes_per_step'])} of the link and "
            f"{gib(later['swap_bytes_per_step'])} of swap."
        )
    return lines


def _remarks(summary: Summary) -> list[str]:
    lines = list(summary["notes"])
    if forked := [name for name, entry in summary["systems"].items() if entry["preloaded"]]:
        lines.append(f"Started with torch and transformers imported: {', '.join(forked)}.")
    for name, entry in summary["systems"].items():
        if retries := entry["facts"].get("gpu_allocator_retries"):
            lines.append(f"{name} had to empty torch's GPU cache to fit, {retries} times.")
        if entry["error"]:
            lines.append(f"{name} failed: {entry['error']}")
            lines += [f"    {line}" for line in entry["error_tail"][-8:]]
    return lines


def _cell(value: float | None, template: str, missing: str = "-") -> str:
    return missing if value is None else template.format(value)


def table(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
