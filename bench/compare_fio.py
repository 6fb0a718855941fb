"""Compare the swap benchmark with fio on the same directory.

Each round, both programs write a new file in full and then time sequential reads, writes and an
even mix, with direct I/O and the same size, block size and queue depth. They take turns going
first, so that a drive that slows down as it works penalises neither.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FIO_MODES = {"read": "read", "write": "write", "mixed": "rw"}

Rates = dict[str, float]  # GB/s by pattern.


class ComparisonError(Exception):
    """One of the two programs could not be measured."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Workload:
    directory: Path
    nbytes: int
    block_nbytes: int
    queue_depth: int
    seconds: float


def parse_size(text: str) -> int:
    """Both programs are given plain bytes, because fio reads "GiB" as 10^9 and "GB" as 2^30."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(iB|B)?|B)?", text, re.IGNORECASE)
    if not match:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size; give a number and a unit, such as 4GiB or 512MB"
        )
    number, prefix, suffix = match.groups("")
    base = 1000 if suffix.upper() == "B" else 1024
    return int(float(number) * base ** ("KMGT".index(prefix.upper()) + 1 if prefix else 0))


def run_for_json(command: Sequence[str], **options: Any) -> Any:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False, **options
        )
    except OSError as error:
        raise ComparisonError(f"cannot run {command[0]!r}: {error.strerror}") from None
    if done.returncode != 0:
        raise ComparisonError(
            f"{shlex.join(command)} exited with status {done.returncode}:\n"
            f"{(done.stderr or done.stdout).strip()}"
        )
    try:
        # fio may print notices before its JSON.
        return json.loads(done.stdout[done.stdout.index("{") :])
    except ValueError:
        raise ComparisonError(f"{shlex.join(command)} printed no JSON:\n{done.stdout}") from None


def measure_fio(fio: str, workload: Workload) -> tuple[Rates, str]:
    """Return the rates and fio's version."""
    command = [
        fio,
        "--output-format=json",
        "--ioengine=io_uring",
        "--direct=1",
        "--filename=data",  # Relative, because fio gives ":" and "$" in a path a meaning.
        f"--size={workload.nbytes}",
        f"--bs={workload.block_nbytes}",
        f"--iodepth={workload.queue_depth}",
        "--name=fill",
        "--rw=write",
    ]
    runtime = f"--runtime={max(1, round(workload.seconds * 1000))}ms"
    for pattern, mode in FIO_MODES.items():
        command += [f"--name={pattern}", f"--rw={mode}", "--stonewall", "--time_based", runtime]
    # Swap buffers are huge pages, which reach the drive as fewer, larger requests. glibc 2.35 and
    # later can give fio the same.
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}
    with tempfile.TemporaryDirectory(prefix="fio-", dir=workload.directory) as scratch:
        report = run_for_json(command, cwd=scratch, env=environment)
    rates = {
        job["jobname"]: (job["read"]["bw_bytes"] + job["write"]["bw_bytes"]) / 1e9
        for job in report["jobs"]
    }
    if not all(rates[pattern] > 0 for pattern in FIO_MODES):
        raise ComparisonError(f"fio moved nothing in {workload.seconds} s; raise --seconds")
    return rates, report["fio version"]


def measure_swap(program: Sequence[str], workload: Workload) -> tuple[Rates, Any]:
    """Return the rates and the benchmark's whole report."""
    report = run_for_json(
        [
            *program,
            "swap",
            str(workload.directory),
            "--json",
            f"--size={workload.nbytes}",
            f"--block-size={workload.block_nbytes}",
            f"--queue-depth={workload.queue_depth}",
            f"--seconds={workload.seconds}",
        ]
    )
    return {row["pattern"]: row["gb_per_s"] for row in report["results"]}, report


def compare(fio: str, program: Sequence[str], workload: Workload, rounds: int) -> dict[str, Any]:
    ours, theirs = [], []
    for index in range(rounds):
        print(f"round {index + 1} of {rounds}", file=sys.stderr)
        if index % 2 == 0:
            ours.append(measure_swap(program, workload))
        theirs.append(measure_fio(fio, workload))
        if index % 2 == 1:
            ours.append(measure_swap(program, workload))

    results = []
    for pattern in FIO_MODES:
        swap_rates = [rates[pattern] for rates, _ in ours]
        fio_rates = [rates[pattern] for rates, _ in theirs]
        results.append(
            {
                "pattern": pattern,
                "swap_gb_per_s": statistics.median(swap_rates),
                "fio_gb_per_s": statistics.median(fio_rates),
                "ratio": statistics.median(swap_rates) / statistics.median(fio_rates),
                "swap_rounds": swap_rates,
                "fio_rounds": fio_rates,
            }
        )
    report = ours[-1][1]
    settings = ("disks", "backend", "nbytes", "block_nbytes", "queue_depth")
    return {
        "machine": report["machine"],
        "fio": theirs[-1][1],
        **{key: report["results"][0][key] for key in settings},
        "results": results,
        "fallbacks": report["fallbacks"],
    }


def print_table(comparison: dict[str, Any]) -> None:
    def cell(median: float, rates: list[float]) -> str:
        return f"{median:.2f} ({min(rates):.2f} to {max(rates):.2f})"

    print(f"{comparison['machine']['cpu']}, {comparison['disks']}")
    print(
        f"{comparison['nbytes'] / 2**20:g} MiB in blocks of {comparison['block_nbytes'] >> 10} KiB,"
        f" queue depth {comparison['queue_depth']}; GB/s, median (range) of the rounds\n"
    )
    swap_heading = f"swap, {comparison['backend']}"
    print(f"{'pattern':<9}{swap_heading:<26}{comparison['fio'] + ', io_uring':<26}ratio")
    for row in comparison["results"]:
        swap = cell(row["swap_gb_per_s"], row["swap_rounds"])
        fio = cell(row["fio_gb_per_s"], row["fio_rounds"])
        print(f"{row['pattern']:<9}{swap:<26}{fio:<26}{row['ratio']:.2f}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("directory", type=Path, help="a directory on the drive to measure")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each program")
    parser.add_argument("--seconds", type=float, default=1.0, help="time for each pattern")
    parser.add_argument("--size", type=parse_size, default="1GiB", help="size of the file")
    parser.add_argument("--block-size", type=parse_size, default="1MiB", help="bytes per request")
    parser.add_argument("--queue-depth", type=int, default=32, help="requests in flight")
    parser.add_argument("--fio", default="fio", help="fio's name or path")
    parser.add_argument(
        "--program",
        type=shlex.split,
        default=shlex.join([sys.executable, "-m", "fastoffload", "bench"]),
        help="the benchmark's command, such as build/fastoffload-bench",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds {args.rounds} would measure nothing; give 1 or more")
    fio = shutil.which(args.fio)
    if fio is None:
        parser.error(f"{args.fio!r} is not a program here; install fio, or give its path in --fio")

    # The swap benchmark runs first, and refuses a workload that makes no sense.
    workload = Workload(
        directory=args.directory.absolute(),
        nbytes=args.size,
        block_nbytes=args.block_size,
        queue_depth=args.queue_depth,
        seconds=args.seconds,
    )
    try:
        comparison = compare(str(Path(fio).absolute()), args.program, workload, args.rounds)
    except ComparisonError as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    for line in comparison["fallbacks"]:
        print(f"note: {line}", file=sys.stderr)
    if args.json:
        print(json.dumps(comparison, indent=2))
    else:
        print_table(comparison)
    return 0


if __name__ == "__main__":
    sys.exit(main())
