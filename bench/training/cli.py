"""The command line, and the order in which things are measured."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from . import budget, ceilings, report
from .job import Budget, Job
from .run import Run
from .shapes import SHAPES
from .sizes import GIB, size
from .supervisor import Result, run_system
from .systems import SYSTEMS

PRESETS: dict[str, dict[str, Any]] = {
    "reference": {
        "systems": list(SYSTEMS),
        "model": "opt-2.7b",
        "dtype": "bf16",
        "batch": 4,
        "loop": "manual",
        "warmup": 2,
        "steps": 5,
        "learning_rate": 1e-5,
    },
    "13b": {
        "systems": ["compute", "fastoffload"],
        "model": "opt-13b",
        "dtype": "fp16",
        "batch": 1,
        "loop": "trainer",
        "warmup": 0,
        "steps": 3,
        # Adam's first steps move every weight by the whole rate, which overshoots at this width
        # if the rate is a usual one and there is no warm-up.
        "learning_rate": 1.5e-6,
        "gpu_memory": 32 * GIB,
        "ram_cap": 116 * GIB,
    },
}


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    given = Budget(**_fields(Budget, options))
    run = Run(job=Job(**_fields(Job, options)), ram_cap=options.ram_cap, budget=given)
    if not options.no_ceilings:
        run.ceiling_rows, errors = ceilings.measure(
            options.ceiling_seconds, options.dtype, options.swap_dir, options.ceiling_swap_size
        )
        run.notes += [f"No ceiling for {error}" for error in errors]
    _save(run, options.json)
    for system in filter(options.systems.__contains__, SYSTEMS):
        if system == "fastoffload":
            run.results[system] = _run_fastoffload(run, options.timeout)
        else:
            run.results[system] = run_system(
                system, run.job, Budget(), ram_cap=run.ram_cap, timeout=options.timeout
            )
        _save(run, options.json)
    print(f"\n{report.render(run.summary())}", flush=True)
    return int(any(result.error for result in run.results.values()))


def _run_fastoffload(run: Run, timeout: float) -> Result:
    def note(text: str) -> None:
        print(text, flush=True)
        run.notes.append(text)

    def attempt() -> Result:
        note(f"fastoffload was given {budget.describe(run.budget)}.")
        return run_system("fastoffload", run.job, run.budget, ram_cap=run.ram_cap, timeout=timeout)

    given = run.budget
    try:
        run.budget = budget.derive(
            given, run.ram_cap, run.succeeded("compute"), run.succeeded("zero2")
        )
    except ValueError as error:
        return Result(error=str(error))
    if run.budget.gpu_memory is None and "zero2" in run.results:
        note("ZeRO-2 gave no GPU peak, so fastoffload is not held to its GPU memory.")
    result = attempt()
    was_derived = run.budget.activation_memory != given.activation_memory
    if result.facts.get("gpu_out_of_memory") and was_derived:
        note("That ran out of GPU memory, and was retried once with more for activations.")
        run.budget = budget.with_more_for_activations(run.budget)
        result = attempt()
    return result


def _save(run: Run, path: Path | None) -> None:
    if path is not None:
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(run.summary(), indent=1) + "\n")
        partial.replace(path)


def _fields(cls: type[Job] | type[Budget], options: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(cls)}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    parser.set_defaults(**PRESETS[parser.parse_args(argv).preset])
    options = parser.parse_args(argv)
    positive = ("batch", "steps", "learning_rate", "clip", "loss_scale", "ceiling_seconds")
    for name in positive:
        if getattr(options, name) <= 0:
            parser.error(f"--{name.replace('_', '-')} must be above zero")
    if options.warmup < 0:
        parser.error("--warmup cannot be negative")
    if not 2 <= options.sequence <= (positions := SHAPES[options.model].positions):
        parser.error(f"--sequence must be from 2 to {positions} for {options.model}")
    if "fsdp2" in options.systems and options.dtype == "fp16":
        parser.error("fsdp2 is run without loss scaling: use --dtype bf16, or leave it out")
    if options.preset == "13b" and options.swap_dir is None:
        parser.error("the 13b job needs --swap-dir")
    if options.swap_dir is not None and not Path(options.swap_dir).is_dir():
        parser.error(f"--swap-dir {options.swap_dir} is not a directory")
    if options.json is not None and not options.json.parent.is_dir():
        parser.error(f"--json: {options.json.parent} is not a directory")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.training",
        description="Train one model with seeded random weights on each system, and compare them "
        "with each other and with the least time that the machine permits.",
    )
    add = parser.add_argument
    add(
        "preset",
        choices=PRESETS,
        help="reference: OPT-2.7B, bf16, 4 x 1024 tokens, every system. 13b: OPT-13B, fp16, "
        "1 x 1024 tokens, under Trainer, in 32 GiB of GPU memory, 116 GiB of RAM and swap. "
        "Flags override either",
    )
    add("--systems", nargs="+", choices=SYSTEMS, help="always run in this order")
    add("--json", type=Path, metavar="FILE", help="rewritten after every system")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for each system")
    add("--ram-cap", type=size, metavar="SIZE", help="end a system whose RAM passes this")

    add = parser.add_argument_group("the job").add_argument
    add("--model", choices=SHAPES)
    add("--dtype", choices=("bf16", "fp16"))
    add("--batch", type=int)
    add("--sequence", type=int, default=1024)
    add("--warmup", type=int, help="applied steps left out of the median")
    add("--steps", type=int, help="applied steps measured")
    add("--learning-rate", type=float)
    add("--clip", type=float, default=1.0)
    add("--loss-scale", type=float, default=4096.0, help="the first fp16 loss scale")
    add("--seed", type=int, default=0)

    add = parser.add_argument_group(
        "fastoffload", "Its other settings are read from the FASTOFFLOAD_* variables."
    ).add_argument
    add("--loop", choices=("manual", "trainer"), help="prepare() or transformers' Trainer")
    add("--swap-dir", metavar="DIR")
    add("--gpu-memory", type=size, metavar="SIZE", help="default: ZeRO-2's peak, if that ran")
    add("--host-memory", type=size, metavar="SIZE", help="default: what --ram-cap leaves")
    add("--activation-memory", type=size, metavar="SIZE", help="default: from the compute run")

    add = parser.add_argument_group("ceilings").add_argument
    add("--no-ceilings", action="store_true", help="skip them, and the floor's terms that need one")
    add("--ceiling-seconds", type=float, default=0.5, metavar="SECONDS", help="per row; swap: 4x")
    add("--ceiling-swap-size", type=size, default=4 * GIB, metavar="SIZE", help="of the test file")
    return parser
