"""The results of one job, for people."""

import os
from collections.abc import Iterator

import psutil

from .jobs import GIB, Job
from .supervisor import Result

_HEADINGS = ("s/step", "range", "tokens/s", "start, s", "RAM", "GPU", "reserved", "loss")
_HELD = {"gpu_bytes": "on GPUs", "host_bytes": "in RAM", "swap_bytes": "in swap"}
_MOVED = {"h2d_bytes": "to the GPU", "d2h_bytes": "from it", "reduced_bytes": "to other ranks"}
_MOVED |= {"swap_read_bytes": "from swap", "swap_write_bytes": "to swap"}
_MOVED |= {"d2d_bytes": "from GPU memory"}


def render(job: Job, results: dict[str, Result]) -> str:
    timed = {label: result for label, result in results.items() if result.each_step()}
    sections = [_heading(job, list(timed.values())), table(timed)] if timed else []
    sections += [_details(label, timed) for label in timed if label.startswith("fastoffload")]
    sections.append(f"{label} failed: {r.error}." for label, r in results.items() if r.error)
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _heading(job: Job, results: list[Result]) -> Iterator[str]:
    record = results[0].ranks[0]
    gpus = f"{len(record.gpus)} x {record.gpus[0]}" if record.gpus else "No GPU"
    versions = dict.fromkeys(each for result in results for each in result.ranks[0].versions)
    cores, ram = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / GIB
    yield f"{gpus}, {cores} cores, {ram:.0f} GiB of RAM, {', '.join(versions)}"
    yield (
        f"The shape of {job.model} with random weights ({record.parameters:,}), {job.dtype}, "
        f"{job.ranks} x {job.accumulate} x {job.batch} x {job.sequence} tokens "
        "(ranks, micro-batches, batch, sequence)"
    )
    yield (
        f"Gradient checkpointing {'on' if job.checkpointing else 'off'}, clipping "
        f"{job.clip or 'off'}. The median step after {job.warmup} to warm up. Peaks in GiB."
    )


def table(results: dict[str, Result]) -> Iterator[str]:
    rows = [["", *_HEADINGS]]
    for label, result in results.items():
        seconds = result.each_step()
        rows.append(
            [
                label,
                f"{result.median():.3f}",
                f"{min(seconds):.3f}-{max(seconds):.3f}",
                f"{result.job.rows * result.job.sequence / result.median():.0f}",
                f"{result.start_seconds:.0f}",
                f"{result.peak_ram_nbytes / GIB:.2f}",
                f"{max(rank.peak_allocated_nbytes for rank in result.ranks) / GIB:.2f}",
                f"{max(rank.peak_reserved_nbytes for rank in result.ranks) / GIB:.2f}",
                f"{result.losses[0]:.4f} to {result.losses[-1]:.4f}",
            ]
        )
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        yield "  ".join([label.ljust(first), *map(str.rjust, cells, widths)])


def _details(label: str, results: dict[str, Result]) -> Iterator[str]:
    ours = results[label]
    yield f"{label}:"
    for name, other in results.items():
        if not name.startswith("fastoffload"):
            ratio = ours.median() / other.median()
            yield f"  {ratio:.2f}x the time of {name}, or {1 / ratio:.2f}x its speed"
    if terms := ours.lower_bound:
        ratio = ours.median() / max(terms.values())
        yield f"  {ratio:.2f}x its lower bound, the largest of: {_listed(terms, 's')}"
    held = {name: sum(rank.stats[key] for rank in ours.ranks) / GIB for key, name in _HELD.items()}
    moved = {name: ours.median(key) / 1e9 for key, name in _MOVED.items()}
    waits = (key for key in ours.ranks[0].steps[-1] if key.startswith("wait_"))
    waited = {key.replace("wait_", "for "): ours.median(key) for key in waits}
    yield f"  Holds {_listed(held, 'GiB')}"
    yield f"  In a step, a rank moves {_listed(moved, 'GB')}"
    yield f"  In a step, a rank waits {_listed(waited, 's')}"
    peaks = {f"({phase})": nbytes / GIB for phase, nbytes in ours.ram_by_phase.items()}
    yield f"  Peak RAM: {_listed(peaks, 'GiB')}"


def _listed(figures: dict[str, float], unit: str) -> str:
    parts = [f"{value:.3f} {unit} {name}" for name, value in figures.items() if value >= 0.0005]
    return ", ".join(parts) or f"0 {unit}"
