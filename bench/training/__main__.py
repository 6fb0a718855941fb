"""Train one model with seeded random weights on each system in turn, and compare them."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, get_args

import fastoffload

from .jobs import JOBS, Job
from .lower_bound import STATE, lower_bound, measure_bandwidth
from .report import render, table
from .shapes import SHAPES
from .supervisor import Result, supervise
from .systems import ONE_RANK_ONLY, SYSTEMS

_FLAGS = {f.name: get_args(f.type) for f in fields(Job) if hasattr(f.type, "__metadata__")}
_CHOICES = {"model": list(SHAPES), "dtype": ["bf16", "fp16"]}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.training", description=__doc__)
    add = parser.add_argument
    add("job", choices=JOBS, help="docs/benchmarks.md describes them")
    add(
        "--systems",
        nargs="+",
        metavar="SYSTEM",
        help=f"any of {', '.join(SYSTEMS)}. One run of fastoffload can have settings of its own, "
        "as in fastoffload:moments=8bit,threads=4",
    )
    add("--set", nargs="+", action="extend", metavar="KEY=VALUE", help="of fastoffload.Config")
    add("--lower-bound", action="store_true", help="measure bandwidth and compute, and give it")
    add("--rounds", type=int, default=1, help="run the systems in turn this often, and pool steps")
    add("--json", type=Path, metavar="FILE", help="every step, rewritten after each system")
    add = parser.add_argument_group("changes to the job").add_argument
    for name, (kind, text) in _FLAGS.items():
        how: dict[str, Any] = {"type": kind, "choices": _CHOICES.get(name)}
        how = {"action": argparse.BooleanOptionalAction} if kind is bool else how
        add(f"--{name.replace('_', '-')}", help=text, **how)
    return parser


def _with_settings(job: Job, pairs: Iterable[str]) -> Job:
    settings: dict[str, Any] = job.settings | dict(pair.partition("=")[::2] for pair in pairs)
    names = [each.name for each in fields(fastoffload.Config)]
    for name in settings.keys() - names:
        raise ValueError(f"{name!r} is not a setting. Use one of {', '.join(names)}.")
    fastoffload.Config(**settings)  # So that a typo does not come out only after minutes.
    return replace(job, settings=settings)


def plan(options: argparse.Namespace) -> dict[str, Job]:
    """The job of each system, by its label and in running order."""
    given = {name: value for name in _FLAGS if (value := getattr(options, name)) is not None}
    for name, value in given.items():
        least = int(name in ("ranks", "batch", "sequence", "accumulate", "steps", "timeout"))
        if not isinstance(value, str) and value < least:
            raise ValueError(
                f"--{name.replace('_', '-')} {value} is too low. Give {least} or more."
            )
    if options.rounds < 1:
        raise ValueError(f"--rounds {options.rounds} is too low. Give 1 or more.")
    job = _with_settings(replace(JOBS[options.job], **given), options.set or [])
    jobs = {}
    for label in ["compute"] * options.lower_bound + list(options.systems or job.systems):
        system, _, pairs = label.partition(":")
        jobs[label] = _with_settings(job, filter(None, pairs.split(",")))
        _check(system, jobs[label], options.lower_bound)
    return jobs


def _check(system: str, job: Job, wants_bound: bool) -> None:
    swaps = system == "zero3-nvme" or (system == "fastoffload" and job.needs_swap)
    if system not in SYSTEMS:
        raise ValueError(f"{system!r} is not a system. Use one of {', '.join(SYSTEMS)}.")
    if job.script and system != "fastoffload":
        raise ValueError(f"An example cannot run on {system}. Use --systems fastoffload alone.")
    if job.script and (job.layers or job.load or job.save or job.evaluate):
        raise ValueError("An example takes none of --layers, --load, --save and --evaluate.")
    if job.model.startswith("opt") and job.sequence > 2048:
        raise ValueError(f"--sequence {job.sequence} is too long: OPT has 2048 positions.")
    if job.ranks > 1 and system in ONE_RANK_ONLY:
        raise ValueError(f"{system} is run on one rank only. Leave it out of --systems.")
    if job.dtype == "fp16" and system == "fsdp2":
        raise ValueError("fsdp2 is run without loss scaling. Use --dtype bf16.")
    if swaps and "swap_dir" not in job.settings:
        raise ValueError(f"{system} needs a disk for this job. Add --set swap_dir=DIR.")
    if wants_bound and job.settings.get("moments", "fp32") not in STATE:
        raise ValueError(f"The lower bound knows only these moments: {', '.join(STATE)}.")


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        jobs = plan(options)
        if options.json:
            options.json.write_text("{}")
    except (ValueError, OSError, fastoffload.ConfigError) as error:
        parser.error(str(error))
    job, rates = next(iter(jobs.values())), {}
    print(f"fastoffload is that of {Path(fastoffload.__file__).parent}", flush=True)
    if options.lower_bound:
        rates = measure_bandwidth(job.settings.get("swap_dir"))
        print("GB/s:", ", ".join(f"{name} {rate:.3g}" for name, rate in rates.items()), flush=True)

    results: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as scratch:
        # Writing the weights is no part of the job, and has no RAM cap.
        if job.load and supervise("checkpoint", replace(job, ranks=1, ram_cap=0), scratch).error:
            sys.exit(f"Could not write the weights in {scratch}. Set TMPDIR, or add --no-load.")
        for label, own in list(jobs.items()) * options.rounds:
            result = results[label] = supervise(label, own, scratch).after(results.get(label))
            if rates and label.startswith("fastoffload") and not results["compute"].error:
                result.lower_bound = lower_bound(own, results["compute"], rates)
            if options.json:
                systems = {name: asdict(each) for name, each in results.items()}
                options.json.write_text(json.dumps({"gb_per_s": rates, "systems": systems}))
            print(result.error or "\n".join(table({label: result})), flush=True)
    print(f"\n{render(job, results)}")
    return int(any(result.error for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
