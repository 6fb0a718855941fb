"""The flags that choose a job and change it."""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from .floor import STATE
from .presets import HELP, NEED_SWAP, PRESETS
from .shapes import SHAPES
from .sizes import GIB, size
from .systems import SYSTEMS

_ONE_RANK_ONLY = ("zero2", "zero3", "zero3-disk", "fsdp2")
# The floor depends on these, so --set hands them to their own flags.
_SETTINGS_WITH_FLAGS = ("swap_dir", "host_memory", "gpu_memory", "activation_memory", "moments")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    argv = sys.argv[1:] if argv is None else argv
    first = parser.parse_args(argv)
    parser.set_defaults(**PRESETS[first.preset])
    others = dict(first.set)
    flags = [
        f"--{k.replace('_', '-')}={others.pop(k)}" for k in _SETTINGS_WITH_FLAGS if k in others
    ]
    options = parser.parse_args([*argv, *flags])
    options.others = others
    _check_job(parser, options)
    _check_paths(parser, options)
    return options


def _check_job(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    positive = ("ranks", "batch", "steps", "learning_rate", "clip", "loss_scale", "ceiling_seconds")
    for name in (*positive, "accumulate", "then_steps"):
        if getattr(options, name) <= 0:
            parser.error(f"--{name.replace('_', '-')} must be above zero")
    for name in ("warmup", "then_accumulate"):
        if getattr(options, name) < 0:
            parser.error(f"--{name.replace('_', '-')} cannot be negative")
    if not 2 <= options.sequence <= (positions := SHAPES[options.model].positions):
        parser.error(f"--sequence must be from 2 to {positions} for {options.model}")
    if "fsdp2" in options.systems and options.dtype == "fp16":
        parser.error("fsdp2 is run without loss scaling: use --dtype bf16, or leave it out")
    if options.ranks > 1 and (peers := [s for s in options.systems if s in _ONE_RANK_ONLY]):
        parser.error(f"{peers[0]} is run on one rank only: leave it out of --systems")
    if options.loop != "trainer" and (options.evaluate or options.save):
        parser.error("--evaluate and --save need --loop trainer")
    accumulates = options.accumulate > 1 or options.then_accumulate
    if accumulates and (options.loop != "trainer" or "fsdp2" in options.systems):
        parser.error("micro-batches need --loop trainer, and fsdp2 left out of --systems")
    if options.ranks > 1 and (options.state_on_disk or options.tiers_of or options.preload):
        parser.error("--state-on-disk, --tiers-of and --preload need --ranks 1")
    if options.moments not in STATE:
        parser.error(f"FASTOFFLOAD_MOMENTS={options.moments} is not one of {', '.join(STATE)}")


def _check_paths(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    swaps = options.preset in NEED_SWAP or options.state_on_disk or "zero3-disk" in options.systems
    if swaps and options.swap_dir is None:
        parser.error(f"job {options.preset} needs --swap-dir")
    if options.swap_dir is not None and not Path(options.swap_dir).is_dir():
        parser.error(f"--swap-dir {options.swap_dir} is not a directory")
    for flag, path in (("--json", options.json), ("--ceilings", options.ceilings)):
        if path is not None and not path.parent.is_dir():
            parser.error(f"{flag}: {path.parent} is not a directory")
    folders = {"--checkpoint-dir": options.checkpoint_dir, "--timeline": options.timeline_dir}
    for flag, path in folders.items():
        if path is not None and not path.is_dir():
            parser.error(f"{flag} {path} is not a directory")


def _setting(text: str) -> tuple[str, str]:
    """Checked now, so that a typo does not come out only after the peer has run."""
    from fastoffload import Config, ConfigError

    key, equals, value = text.partition("=")
    names = [field.name for field in dataclasses.fields(Config)]
    if not equals or key not in names:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not KEY=VALUE with one of the keys {', '.join(names)}"
        )
    keywords: dict[str, Any] = {key: value}
    try:
        Config(**keywords)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return key, value


def _size_or_auto(text: str) -> int | str:
    return text if text == "auto" else size(text)


def _losses(path: str) -> list[float]:
    try:
        return list(json.loads(Path(path).read_text())["systems"]["fastoffload"]["losses"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(
            f"{path} is not the --json file of a run with fastoffload ({error!r})"
        ) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.training",
        description="Train one model with seeded random weights on each system, and compare them "
        "with each other and with the least time that the machine permits.",
    )
    add = parser.add_argument
    add("preset", choices=PRESETS, help=HELP)
    add("--systems", nargs="+", choices=SYSTEMS, help="always run in this order")
    add("--json", type=Path, metavar="FILE", help="rewritten after every step")
    add("--compare", type=_losses, metavar="FILE", help="report the gaps to this run's losses")
    add(
        "--peer",
        type=Path,
        metavar="FILE",
        help="take the ceilings and the other systems from this --json file of the same job on "
        "this machine, and run only fastoffload",
    )
    add("--preload", action="store_true", help="import torch once, and fork each system")
    add(
        "--cold",
        nargs="*",
        choices=SYSTEMS,
        default=[],
        metavar="SYSTEM",
        help="those that start afresh even so, since their start is compared",
    )
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for each system")
    add(
        "--idle-timeout",
        type=float,
        metavar="SECONDS",
        help="end a system, printing its stacks, when neither disk, loopback nor RAM shows work",
    )
    add("--ram-cap", type=size, metavar="SIZE", help="end a system whose RAM passes this")

    add = parser.add_argument_group("the job").add_argument
    add("--model", choices=SHAPES)
    add("--dtype", choices=("bf16", "fp16"))
    add("--ranks", type=int, default=1, help="they share cards if there are too few")
    add("--batch", type=int, help="on each rank")
    add("--accumulate", type=int, default=1, help="micro-batches in a step")
    add(
        "--then-accumulate",
        type=int,
        default=0,
        metavar="COUNT",
        help="after its steps, fastoffload goes on with this many micro-batches in each",
    )
    add("--then-steps", type=int, default=1, metavar="COUNT", help="how many of those")
    add("--sequence", type=int, default=1024)
    add("--warmup", type=int, help="applied steps left out of the median")
    add("--steps", type=int, help="applied steps measured")
    add("--learning-rate", type=float)
    add("--clip", type=float, default=1.0)
    add("--loss-scale", type=float, default=4096.0, help="the first fp16 loss scale")
    add("--seed", type=int, default=0)
    switch = argparse.BooleanOptionalAction
    add("--checkpointing", action=switch, default=True, help="gradient checkpointing")
    add("--evaluate", action=switch, default=False, help="after every step")
    add("--save", action=switch, default=False, help="end with save_model, into TMPDIR")

    add = parser.add_argument_group("fastoffload").add_argument
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any field of fastoffload.Config. The FASTOFFLOAD_* variables work too",
    )
    add("--timeline", type=Path, dest="timeline_dir", metavar="DIR", help="for each row's trace")
    add("--loop", choices=("manual", "trainer"), help="prepare() or transformers' Trainer")
    add("--moments", choices=STATE, default=os.environ.get("FASTOFFLOAD_MOMENTS") or "fp32")
    add("--load", action=switch, default=False, help="write the weights first, then load them")
    add("--checkpoint-dir", type=Path, metavar="DIR", help="keep what --load writes, for reuse")
    add("--swap-dir", metavar="DIR")
    add("--gpu-memory", type=size, metavar="SIZE", help="default: DeepSpeed's peak, if that ran")
    add("--fallback-gpu-memory", type=size, metavar="SIZE", help="if DeepSpeed gives no peak")
    add(
        "--host-memory",
        type=size,
        metavar="SIZE",
        help="default: what --ram-cap leaves, or else DeepSpeed's peak",
    )
    add("--state-on-disk", action=switch, default=False, help="choose the two so that it must be")
    add(
        "--tiers-of",
        type=Path,
        metavar="FILE",
        help="keep the same share of the model on the GPU as the run in this --json file",
    )
    add(
        "--process-memory",
        type=size,
        metavar="SIZE",
        help="the part of --ram-cap left to Python, torch and CUDA on all ranks together. "
        "Default: the compute run's RAM and a margin",
    )
    add(
        "--activation-memory",
        type=_size_or_auto,
        metavar="SIZE",
        help="or auto, for the engine's own choice. Default: from the compute run",
    )

    add = parser.add_argument_group("ceilings").add_argument
    add("--ceilings", type=Path, metavar="FILE", help="keep them and compute runs here, for reuse")
    add("--no-ceilings", action="store_true", help="skip them, and the floor's terms that need one")
    add("--ceiling-seconds", type=float, default=0.5, metavar="SECONDS", help="per row; swap: 4x")
    add("--ceiling-swap-size", type=size, default=4 * GIB, metavar="SIZE", help="of the test file")
    return parser
