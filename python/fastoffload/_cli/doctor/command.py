"""``fastoffload doctor``: try what training needs, and say how to mend what fails."""

import argparse
import json
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from fastoffload import __version__
from fastoffload._cli.doctor.findings import Finding

SUMMARY = "check that this machine can train, and say how to mend what it cannot do"

EXIT_BLOCKED = 1
_INDENT = " " * 23


def main(argv: Sequence[str]) -> int:
    args = _make_parser().parse_args(argv)
    findings = []
    for finding in _examine(args):
        findings.append(finding)
        if not args.json:
            _show(finding)
    blockers = sum(finding.status == "blocker" for finding in findings)
    if args.json:
        rows = [asdict(finding) for finding in findings]
        print(json.dumps({"version": __version__, "ok": not blockers, "findings": rows}, indent=2))
    else:
        print("\nMend the blockers before training." if blockers else "\nNothing blocks training.")
    return EXIT_BLOCKED if blockers else 0


def _examine(args: argparse.Namespace) -> Iterator[Finding]:
    from fastoffload._cli.doctor import gpu, host, trials

    devices: list[str] = []  # Those that torch can train on.
    directories: list[Path] = []  # Those that swap works in.
    yield from host.check_machine()
    yield from gpu.check(devices)
    yield from host.check_swap(args.swap_dir, directories)
    if devices and directories and not args.quick:
        yield trials.check_tiers(devices, directories[0])
        if len(devices) > 1:
            yield trials.check_ranks(devices, directories[0])


def _show(finding: Finding) -> None:
    width = max(shutil.get_terminal_size().columns, 60)
    head = f"{finding.status:9}{finding.check}".ljust(len(_INDENT))
    wrapper = textwrap.TextWrapper(
        width, head, _INDENT, break_long_words=False, break_on_hyphens=False
    )
    print(wrapper.fill(finding.detail), flush=True)
    if finding.remedy:  # On one line, so that a command can be copied.
        print(f"{_INDENT}-> {finding.remedy}")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastoffload doctor",
        description="Try the CPU, RAM, GPUs, torch and the swap directory, and train a tiny model "
        "through each of them. Paste the output into a bug report. A warning costs speed. "
        "A blocker stops training, and makes the exit code 1.",
    )
    parser.add_argument(
        "--swap-dir", metavar="DIR", help="the directory to try (default: FASTOFFLOAD_SWAP_DIR)"
    )
    parser.add_argument("--quick", action="store_true", help="leave out training and collectives")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser
