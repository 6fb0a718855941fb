"""The speed jobs in one go, sharing their imports, ceilings and compute runs."""

import argparse
import contextlib
import math
import shlex
import sys
import time
import traceback
from pathlib import Path

from . import cli, options, targets
from .presets import NEED_SWAP, SPEED_PRESETS
from .saved import read_summary


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.training.suite",
        description=f"{__doc__} Flags after -- go to every job: see python -m bench.training -h.",
    )
    add = parser.add_argument
    add("output", type=Path, help="a directory for JOB.json and ceilings.json")
    add(
        "jobs",
        nargs="*",
        default=list(SPEED_PRESETS),
        metavar="JOB",
        help=f"each may have flags, as in 'disk --steps 1'. Default: {' '.join(SPEED_PRESETS)}",
    )
    add("--swap-dir", metavar="DIR", help="for the disk job alone")
    add("--peers", type=Path, metavar="DIR", help="an earlier output, to run only fastoffload")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="end all by then")
    return parser


def _job_options(text: str, common: list[str], suite: argparse.Namespace) -> argparse.Namespace:
    preset, *flags = shlex.split(text) or [""]
    file = f"{preset}.json"
    given = [f"--json={suite.output / file}", f"--ceilings={suite.output / 'ceilings.json'}"]
    if suite.swap_dir and preset in NEED_SWAP:
        given.append(f"--swap-dir={suite.swap_dir}")
    if suite.peers and (suite.peers / file).exists():
        given.append(f"--peer={suite.peers / file}")
    if preset == "scaling":
        given.append(f"--tiers-of={suite.output / 'large.json'}")
    return options.parse([preset, "--preload", *given, *common, *flags])


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    suite = _parser().parse_intermixed_args(argv[:split])
    deadline = time.monotonic() + suite.deadline
    suite.output.mkdir(parents=True, exist_ok=True)
    jobs = [_job_options(text, argv[split + 1 :], suite) for text in suite.jobs]
    has_failed = False
    for job in jobs:
        if time.monotonic() >= deadline:
            print(f"\n== {job.preset}: not started, since the deadline had passed", flush=True)
            has_failed = True
            continue
        print(f"\n== {job.preset}", flush=True)
        try:
            has_failed |= any(each.error for each in cli.measure(job, deadline).results.values())
        except Exception:  # The other jobs are still worth their time.
            traceback.print_exc()
            has_failed = True
    summaries = []
    for path in sorted(suite.output.glob("*.json")):  # Those of earlier calls too.
        with contextlib.suppress(ValueError):
            summaries.append(read_summary(path))
    print(f"\n{targets.render(summaries)}")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
