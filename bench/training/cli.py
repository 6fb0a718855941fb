"""The order in which things are measured."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import budget, ceilings, report
from .job import Budget, Job
from .options import parse
from .preloader import Preloader
from .progress import Result
from .run import Run
from .saved import Saved, read_summary, write_json
from .supervisor import environment, run_system
from .systems import OFFLOADING_PEERS, OURS, SYSTEMS

_CORES_PER_WRITER = 4
_MOST_WRITERS = 4
_COMPUTE_STEPS: dict[str, Any] = {"warmup": 1, "steps": 3}
_SAME_JOB = ("model", "dtype", "batch", "sequence", "accumulate", "ranks", "loop", "checkpointing")


def main(argv: list[str] | None = None) -> int:
    try:
        run = measure(parse(argv))
    except ValueError as error:
        sys.exit(f"error: {error}")
    return int(any(result.error for result in run.results.values()))


def measure(options: argparse.Namespace, deadline: float = math.inf) -> Run:
    """Print the report too. No system runs past `deadline`, a reading of `time.monotonic`."""
    options.deadline = deadline
    run = Run(
        preset=options.preset,
        job=Job(**_fields(Job, options)),
        ram_cap=options.ram_cap,
        budget=Budget(**_fields(Budget, options)),
        other_losses=options.compare or [],
    )
    saved = Saved(options.ceilings)
    systems = list(filter(options.systems.__contains__, SYSTEMS))
    if options.peer:
        _adopt_peers(run, options.peer)
        systems = [s for s in systems if s in (*OURS, "compute") and s not in run.results]
    if not options.no_ceilings and not run.ceiling_rows:
        run.ceiling_rows, errors = ceilings.measure(
            options.ceiling_seconds,
            options.dtype,
            options.swap_dir,
            options.ceiling_swap_size,
            saved,
        )
        run.notes += [f"No ceiling for {error}" for error in errors]
    _save(run, options)
    for system in systems:
        if system in OURS:
            run.results[system] = _run_fastoffload(system, run, options)
        elif system == "compute":
            run.results[system] = _run_compute(run, options, saved)
        else:
            run.results[system] = _run_peer(system, run, options)
        _save(run, options)
    print(f"\n{report.render(run.summary())}", flush=True)
    return run


def _adopt_peers(run: Run, path: Path) -> None:
    earlier = read_summary(path)
    for name in _SAME_JOB:
        if (theirs := earlier["job"].get(name)) != (ours := getattr(run.job, name)):
            raise ValueError(f"--peer {path} has {name}={theirs}, not {ours}; give the same flags")
    run.ceiling_rows = earlier["ceilings"]["rows"]
    names = {field.name for field in dataclasses.fields(Result)}
    for system, entry in earlier["systems"].items():
        if system not in OURS and entry["error"] is None:
            run.results[system] = Result(**{k: v for k, v in entry.items() if k in names})
    _note(run, f"The ceilings and {', '.join(run.results) or 'no system'} are those in {path}.")


def _measure(system: str, run: Run, job: Job, given: Budget, options: argparse.Namespace) -> Result:
    def keep(unfinished: Result) -> None:
        run.results[system] = unfinished
        _save(run, options)

    if time.monotonic() >= options.deadline:
        return Result(error="not started, since the deadline had passed")
    preloader = None
    if options.preload and system not in options.cold:
        try:
            preloader = Preloader.shared(environment())
        except OSError as error:
            _note(run, f"{system} starts afresh: {error}.")
    return run_system(
        system,
        job,
        given,
        ram_cap=run.ram_cap,
        timeout=min(options.timeout, options.deadline - time.monotonic()),
        idle_timeout=options.idle_timeout,
        preloader=preloader,
        on_news=keep,
    )


def _run_compute(run: Run, options: argparse.Namespace, saved: Saved) -> Result:
    # What does not matter to it is made the same, so that jobs can share the run.
    job = dataclasses.replace(
        run.job_of("compute"), moments="fp32", save=False, learning_rate=0, **_COMPUTE_STEPS
    )
    key = f"compute {json.dumps(dataclasses.asdict(job))}"
    if earlier := saved.get(key):
        _note(run, f"The compute run is the one in {options.ceilings}.")
        return Result(**earlier)
    result = _measure("compute", run, job, Budget(), options)
    if result.error is None:
        saved.put(key, dataclasses.asdict(result))
    return result


def _run_peer(system: str, run: Run, options: argparse.Namespace) -> Result:
    # DeepSpeed's swap files have names, and would outlive it.
    with tempfile.TemporaryDirectory(dir=options.swap_dir) as folder:
        return _measure(system, run, run.job_of(system), Budget(swap_dir=folder), options)


def _budget_for(system: str, run: Run, options: argparse.Namespace) -> Budget:
    given, job = run.budget, run.job_of(system)
    compute, peer = run.succeeded("compute"), run.offloading_peer
    if options.timeline_dir:
        path = options.timeline_dir / f"{options.preset}-{system}.json"
        given = dataclasses.replace(given, timeline=str(path))
    if job.state_on_disk:
        return budget.with_state_on_disk(given, job, compute)
    if options.tiers_of:
        given = budget.with_tiers_of(given, job, compute, read_summary(options.tiers_of))
    if given.gpu_memory is None and peer is None:
        given = dataclasses.replace(given, gpu_memory=options.fallback_gpu_memory)
        if given.gpu_memory or run.results.keys() & OFFLOADING_PEERS:
            _note(run, f"DeepSpeed gave no peak, so {system} is not held to its memory.")
    return budget.derive(given, run.ram_cap, compute, peer, options.process_memory)


def _run_fastoffload(system: str, run: Run, options: argparse.Namespace) -> Result:
    def attempt(chosen: Budget) -> Result:
        run.budgets[system] = chosen
        _note(run, f"{system} was given {budget.describe(chosen)}.")
        return _measure(system, run, run.job_of(system), chosen, options)

    with contextlib.ExitStack() as stack:
        try:
            chosen = _budget_for(system, run, options)
            folder = stack.enter_context(_checkpoint(run.job, options)) if options.load else None
        except ValueError as error:
            return Result(error=str(error))
        run.job = dataclasses.replace(run.job, checkpoint=folder)
        result = attempt(chosen)
        was_derived = chosen.activation_memory != run.budget.activation_memory
        if was_derived and result.facts.get("gpu_out_of_memory"):
            _note(run, "That ran out of GPU memory, and was retried with more for activations.")
            keep_homes = bool(run.job.state_on_disk or options.tiers_of)
            result = attempt(budget.with_more_for_activations(chosen, keep_homes=keep_homes))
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
