"""The ``fastoffload`` command.

Each command is a module with a ``SUMMARY`` and a ``main(argv)`` that parses its own arguments. None
imports torch before it needs to, so that help and mistakes in the arguments show at once.
"""

import argparse
import signal
import sys
from collections.abc import Sequence

from fastoffload import __version__
from fastoffload._cli import bench
from fastoffload._cli.demo import command as demo
from fastoffload._cli.doctor import command as doctor
from fastoffload._cli.plan import command as plan
from fastoffload._cli.run import command as run
from fastoffload.errors import FastOffloadError

COMMANDS = {"bench": bench, "demo": demo, "doctor": doctor, "plan": plan, "run": run}
EXIT_REFUSED = 2  # As argparse exits on a bad argument.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv`` (default: the process's arguments) and return its exit code."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _make_parser()
    # argparse would claim the command's flags, --help among them, so it sees only the first word.
    command = parser.parse_args(argv[:1]).command
    if command is None:
        parser.print_help(sys.stderr)
        return EXIT_REFUSED
    try:
        code: int = COMMANDS[command].main(argv[1:])
    except FastOffloadError as error:
        print(f"fastoffload {command}: error:", *str(error).split(), file=sys.stderr)
        return EXIT_REFUSED
    except KeyboardInterrupt:
        print(f"\nfastoffload {command}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return code


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastoffload",
        description="Fine-tune models larger than the GPU by offloading to RAM and disk.",
        epilog="`fastoffload COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="version", version=f"fastoffload {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, module in COMMANDS.items():
        commands.add_parser(name, help=module.SUMMARY)
    return parser
