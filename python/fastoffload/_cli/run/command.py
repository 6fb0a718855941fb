"""``fastoffload run``: from the flags of this and other launchers to a job for torchrun."""

import argparse
import os
import re
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fastoffload._cli.run import network, other_flags, script, torchrun
from fastoffload.config import Config, _add_flags, _from_flags, _swap_dirs
from fastoffload.errors import ConfigError, UnsupportedError

SUMMARY = "run an unchanged training script on the engine, one rank per GPU"

_RENDEZVOUS_FLAGS = ("rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf", "local-addr")
_ON_EACH_MACHINE = (
    "Start `fastoffload run --nnodes N --node-rank R --master-addr HOST` on each machine."
)


def main(argv: Sequence[str]) -> int:
    args = _make_parser().parse_args(argv)
    command = _rank_command(args)
    other_flags.apply(args)
    flags = _machine_flags(args)
    os.environ.update(_settings_as_variables(args))
    nproc = _choose_gpus(args, None if args.module else script.chosen_gpus(command[3]))
    if nproc > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # As torchrun would, without its banner.
    if flags is None:
        return torchrun.run_here(nproc, args.master_port or 0, command)
    meeting = urlsplit(f"//{args.rdzv_endpoint}").hostname if args.rdzv_endpoint else None
    network.choose_gloo_interface(args.local_addr or meeting or args.master_addr)
    return torchrun.run(nproc, flags, command)


def _rank_command(args: argparse.Namespace) -> list[str]:
    words = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not words:
        raise ConfigError("there is nothing to run. Name a script, or a module after -m.")
    kind = "module" if args.module else "script" if os.path.isfile(words[0]) else "command"
    if kind == "command":
        if not (found := script.find_command(words[0])):
            raise ConfigError(
                f"{words[0]!r} is not a file, or a command written in Python. Name a script, with "
                "no `python` before it, or a module after -m."
            )
        words[0] = found
    return [
        str(Path(__file__).with_name("rank.py")),
        kind,
        "no-local-rank" if args.no_local_rank else "local-rank",
        *words,
    ]


def _settings_as_variables(args: argparse.Namespace) -> dict[str, str]:
    """Variables, unlike arguments of enable(), outlast a script's own call of it."""
    settings = _from_flags(args)
    config = Config(**settings)
    if "swap_dir" in settings:
        settings["swap_dir"] = os.pathsep.join(map(str, _swap_dirs(config)))
    return {f"FASTOFFLOAD_{name.upper()}": value for name, value in settings.items()}


def _machine_flags(args: argparse.Namespace) -> list[str] | None:
    """What tells torchrun how to find the other machines. None if there are none."""
    if args.hostfile not in (None, "", "None", os.devnull):
        raise UnsupportedError(f"--hostfile needs ssh, which is not used. {_ON_EACH_MACHINE}")
    if not args.rdzv_endpoint and args.node_rank >= args.nnodes:
        raise ConfigError(
            f"--node-rank {args.node_rank} is not below --nnodes {args.nnodes}. Count from 0."
        )
    if args.nnodes == 1:
        return None
    if not args.master_addr and not args.rdzv_endpoint:
        raise ConfigError(f"--nnodes {args.nnodes} has no address to meet at. {_ON_EACH_MACHINE}")
    names = ("nnodes", "node-rank", "master-addr", "master-port", *_RENDEZVOUS_FLAGS)
    values = {name: getattr(args, name.replace("-", "_")) for name in names}
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def _count_gpus() -> int:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise UnsupportedError(
            f"torch cannot be imported ({error}). Run `fastoffload doctor`."
        ) from None
    return torch.cuda.device_count()


def _choose_gpus(args: argparse.Namespace, by_script: str | None) -> int:
    """Narrows CUDA_VISIBLE_DEVICES as asked, and returns the number of ranks on this machine."""
    if by_script is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = by_script
    count = _count_gpus()
    if args.include is not None or args.exclude is not None:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = listed.split(",") if listed else map(str, range(count))
        chosen = _filter_gpus([name.strip() for name in names][:count], args.include, args.exclude)
        if by_script is not None and by_script.replace(" ", "").split(",") != chosen:
            raise ConfigError(
                f"the script sets CUDA_VISIBLE_DEVICES={by_script!r}, which would undo --include "
                "and --exclude. Choose the GPUs in one place."
            )
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
        count = len(chosen)
    nproc: int = args.nproc or max(count, 1)
    if count == 0:
        print("fastoffload run: no GPU is visible, so the CPU stands in.", file=sys.stderr)
        if nproc * args.nnodes > 1:
            # Or accelerate would form no group, and each rank would train a model of its own.
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    elif nproc > count:
        raise ConfigError(
            f"{nproc} ranks need a GPU each, and only {count} can be used. Lower --nproc, or "
            "check CUDA_VISIBLE_DEVICES, in the shell and in the script."
        )
    else:
        network.avoid_broken_peer_access()
    return nproc


def _filter_gpus(visible: list[str], include: str | None, exclude: str | None) -> list[str]:
    flag, text = ("--include", include) if include is not None else ("--exclude", exclude or "")
    match = re.fullmatch(r"([^:@]+)(?::(\d+(?:,\d+)*))?", text)
    if not match or match[1] not in ("localhost", "127.0.0.1", socket.gethostname()):
        raise ConfigError(
            f"{flag} {text!r} does not name GPUs of this machine, as 'localhost:0,1' does. Each "
            "machine needs its own `fastoffload run`."
        )
    named = list(dict.fromkeys(match[2].split(","))) if match[2] else visible
    if missing := [gpu for gpu in named if gpu not in visible]:
        raise ConfigError(
            f"{flag} {text!r} names GPU {missing[0]}, which is not among the visible ones "
            f"({', '.join(visible) or 'none'}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    chosen = named if include is not None else [gpu for gpu in visible if gpu not in named]
    if not chosen:
        raise ConfigError(f"{flag} {text!r} leaves no GPU. Keep one or more.")
    return chosen


def _whole(least: int, most: int) -> Any:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} to {most}.")
        return int(text)

    return parse


def _rank_count(text: str) -> int | None:
    return None if text in ("auto", "gpu", "-1") else int(_whole(1, 65535)(text))


def _add(group: argparse._ActionsContainer, *names: str, **options: Any) -> None:
    """Takes each flag with underscores too, as deepspeed and torchrun do, and shows it once."""
    action = group.add_argument(*names, **options)
    others = [f"--{name[2:].replace('-', '_')}" for name in names if "-" in name[2:]]
    if others:
        options.update(dest=action.dest, help=argparse.SUPPRESS)
        group.add_argument(*others, **options)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastoffload run",
        usage="%(prog)s [OPTIONS] (SCRIPT | COMMAND | -m MODULE) [ARGS ...]",
        description="Run a script under fastoffload.enable(), through torchrun. It takes the place "
        "of python, torchrun, deepspeed or accelerate launch, and their flags may keep their "
        "underscores.",
        allow_abbrev=False,
    )
    count = {"type": _whole(1, 65535), "metavar": "N"}
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    _add(parser, "-m", "--module", action="store_true", help="run a module, as python -m does")
    _add(parser, "--no-local-rank", action="store_true", help="never fill in --local_rank")

    here = parser.add_argument_group("this machine")
    names = ("--nproc", "--nproc-per-node", "--num-gpus")
    _add(here, *names, type=_rank_count, metavar="N", help="ranks (default: one per visible GPU)")
    either = here.add_mutually_exclusive_group()
    _add(either, "--include", metavar="localhost:0,1", help="use only these GPUs")
    _add(either, "--exclude", metavar="localhost:0,1", help="use all GPUs but these")
    _add(
        here,
        "--master-port",
        "--main-process-port",
        **count,
        help="(default: a free one; 29500 on several machines)",
    )

    several = parser.add_argument_group("several machines, as for torchrun")
    _add(
        several, "--nnodes", "--num-nodes", "--num-machines", **count, help="machines (default: 1)"
    )
    _add(
        several, "--node-rank", "--machine-rank", type=_whole(0, 65535), metavar="R", help="from 0"
    )
    _add(
        several,
        "--master-addr",
        "--main-process-ip",
        metavar="HOST",
        help="the address of machine 0",
    )
    for name in _RENDEZVOUS_FLAGS:
        _add(several, f"--{name}", metavar="VALUE")
    _add(several, "--hostfile", "-H", help=argparse.SUPPRESS)
    _add(parser, "--config-file", metavar="YAML", help="a file from `accelerate config`")
    _add(parser, "--num-processes", **count, help=argparse.SUPPRESS)
    for name in (*other_flags.SWITCHES, *other_flags.WITH_VALUES):
        action = "store_true" if name in other_flags.SWITCHES else "store"
        _add(
            parser,
            f"--{name.replace('_', '-')}",
            action=action,
            default=None,
            help=argparse.SUPPRESS,
        )
    _add_flags(parser)
    return parser
