"""The order in which things are measured."""

import argparse
import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import budget, ceilings, report
from .job import Budget, Job
from .options import parse
from .progress import Result
from .run import Run
from .saved import Saved, write_json
from .supervisor import run_system
from .systems import SYSTEMS

_CORES_PER_WRITER = 4
_MOST_WRITERS = 4


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    run = Run(
        job=Job(**_fields(Job, options)),
        ram_cap=options.ram_cap,
        budget=Budget(**_fields(Budget, options)),
        other_losses=options.compare or [],
    )
    saved = Saved(options.ceilings)
    if not options.no_ceilings:
        run.ceiling_rows, errors = ceilings.measure(
            options.ceiling_seconds,
            options.dtype,
            options.swap_dir,
            options.ceiling_swap_size,
            saved,
        )
        run.notes += [f"No ceiling for {error}" for error in errors]
    _save(run, options)
    for system in filter(options.systems.__contains__, SYSTEMS):
        if system == "fastoffload":
            run.results[system] = _run_fastoffload(run, options)
        elif system == "compute":
            run.results[system] = _run_compute(run, options, saved)
        else:
            run.results[system] = _measure(system, run, run.job, options)
        _save(run, options)
    print(f"\n{report.render(run.summary())}", flush=True)
    return int(any(result.error for result in run.results.values()))


def _measure(system: str, run: Run, job: Job, options: argparse.Namespace) -> Result:
    def keep(unfinished: Result) -> None:
        run.results[system] = unfinished
        _save(run, options)

    return run_system(
        system,
        job,
        run.budget if system == "fastoffload" else Budget(),
        ram_cap=run.ram_cap,
        timeout=options.timeout,
        idle_timeout=options.idle_timeout,
        on_news=keep,
    )


def _run_compute(run: Run, options: argparse.Namespace, saved: Saved) -> Result:
    job = dataclasses.replace(run.job, moments="fp32", save=False)  # Neither matters to it.
    key = f"compute {json.dumps(dataclasses.asdict(job))}"
    if earlier := saved.get(key):
        _note(run, f"The compute run is the one in {options.ceilings}.")
        return Result(**earlier)
    result = _measure("compute", run, job, options)
    if result.error is None:
        saved.put(key, dataclasses.asdict(result))
    return result


def _run_fastoffload(run: Run, options: argparse.Namespace) -> Result:
    def attempt(job: Job) -> Result:
        _note(run, f"fastoffload was given {budget.describe(run.budget)}.")
        return _measure("fastoffload", run, job, options)

    given = run.budget
    compute, zero2 = run.succeeded("compute"), run.succeeded("zero2")
    with contextlib.ExitStack() as stack:
        try:
            run.budget = budget.derive(given, run.ram_cap, compute, zero2, options.process_memory)
            folder = stack.enter_context(_checkpoint(run.job, options)) if options.load else None
        except ValueError as error:
            return Result(error=str(error))
        run.job = dataclasses.replace(run.job, checkpoint=folder)
        if run.budget.gpu_memory is None and "zero2" in run.results:
            _note(run, "ZeRO-2 gave no GPU peak, so fastoffload is not held to its GPU memory.")
        result = attempt(run.job)
        was_derived = run.budget.activation_memory != given.activation_memory
        if was_derived and result.facts.get("gpu_out_of_memory"):
            _note(run, "That ran out of GPU memory, and was retried with more for activations.")
            run.budget = budget.with_more_for_activations(run.budget)
            result = attempt(run.job)
        return result


@contextlib.contextmanager
def _checkpoint(job: Job, options: argparse.Namespace) -> Iterator[str]:
    """The folder of the job's weights. Writing them is no part of the job, and has no RAM cap."""
    with tempfile.TemporaryDirectory(dir=options.checkpoint_dir) as scratch:
        folder = Path(options.checkpoint_dir or scratch, f"{job.model}-{job.dtype}-seed{job.seed}")
        if not folder.exists():
            partial = tempfile.mkdtemp(dir=scratch)
            count = min(max(len(os.sched_getaffinity(0)) // _CORES_PER_WRITER, 1), _MOST_WRITERS)
            writers = dataclasses.replace(job, checkpoint=partial, ranks=count)
            limits = {"timeout": options.timeout, "idle_timeout": options.idle_timeout}
            result = run_system("checkpoint", writers, Budget(), ram_cap=None, **limits)
            if result.error:
                raise ValueError(f"writing the checkpoint failed: {result.error}")
            shutil.move(partial, folder)
        yield str(folder)


def _note(run: Run, text: str) -> None:
    print(text, flush=True)
    run.notes.append(text)


def _save(run: Run, options: argparse.Namespace) -> None:
    if options.json is not None:
        write_json(options.json, run.summary())


def _fields(cls: type[Job] | type[Budget], options: argparse.Namespace) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(cls)}
    return {name: value for name, value in vars(options).items() if name in names}
