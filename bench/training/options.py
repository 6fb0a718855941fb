"""The named jobs, and the flags that change them."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from .floor import STATE
from .shapes import SHAPES
from .sizes import GIB, size
from .systems import SYSTEMS

PRESETS: dict[str, dict[str, Any]] = {
    "reference": {
        "systems": ["compute", "zero2", "fastoffload", "zero3", "fsdp2"],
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
_TWO_RANKS = PRESETS["13b"] | {
    "ranks": 2,
    "gpu_memory": 30 * GIB,  # A 32 GiB card also holds the CUDA context and NCCL's buffers.
    "warmup": 1,  # The first update reads moments that have never been written, at no cost.
    "steps": 1,
    "idle_timeout": 30,
}
PRESETS |= {
    "a": _TWO_RANKS | {"ram_cap": 80 * GIB, "checkpointing": False, "evaluate": True},
    "b": _TWO_RANKS | {"ram_cap": 56 * GIB, "moments": "8bit", "load": True, "save": True},
    "c": _TWO_RANKS | {"ram_cap": 16 * GIB, "moments": "8bit", "load": True},
}
_NEED_SWAP = ("13b", "a", "c")
_ONE_RANK_ONLY = ("zero2", "zero3", "fsdp2")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    parser.set_defaults(**PRESETS[parser.parse_args(argv).preset])
    options = parser.parse_args(argv)
    positive = ("ranks", "batch", "steps", "learning_rate", "clip", "loss_scale", "ceiling_seconds")
    for name in positive:
        if getattr(options, name) <= 0:
            parser.error(f"--{name.replace('_', '-')} must be above zero")
    if options.warmup < 0:
        parser.error("--warmup cannot be negative")
    if not 2 <= options.sequence <= (positions := SHAPES[options.model].positions):
        parser.error(f"--sequence must be from 2 to {positions} for {options.model}")
    if "fsdp2" in options.systems and options.dtype == "fp16":
        parser.error("fsdp2 is run without loss scaling: use --dtype bf16, or leave it out")
    if options.ranks > 1 and (peers := [s for s in options.systems if s in _ONE_RANK_ONLY]):
        parser.error(f"{peers[0]} is run on one rank only: leave it out of --systems")
    if options.loop != "trainer" and (options.evaluate or options.save):
        parser.error("--evaluate and --save need --loop trainer")
    if options.moments not in STATE:
        parser.error(f"FASTOFFLOAD_MOMENTS={options.moments} is not one of {', '.join(STATE)}")
    if options.preset in _NEED_SWAP and options.swap_dir is None:
        parser.error(f"job {options.preset} needs --swap-dir")
    if options.swap_dir is not None and not Path(options.swap_dir).is_dir():
        parser.error(f"--swap-dir {options.swap_dir} is not a directory")
    for flag, path in (("--json", options.json), ("--ceilings", options.ceilings)):
        if path is not None and not path.parent.is_dir():
            parser.error(f"{flag}: {path.parent} is not a directory")
    if options.checkpoint_dir is not None and not options.checkpoint_dir.is_dir():
        parser.error(f"--checkpoint-dir {options.checkpoint_dir} is not a directory")
    return options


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
    add(
        "preset",
        choices=PRESETS,
        help="reference: OPT-2.7B, bf16, 4 x 1024 tokens, every system. 13b: OPT-13B, fp16, "
        "1 x 1024 tokens, under Trainer, in 32 GiB of GPU memory, 116 GiB of RAM and swap. "
        "a, b, c: the same on two ranks of 30 GiB. a: 80 GiB of RAM and swap, evaluation after "
        "every step, no gradient checkpointing. b: 8-bit moments, 56 GiB, no swap, from_pretrained "
        "to save_model. c: 8-bit moments, 16 GiB and swap. Flags override any",
    )
    add("--systems", nargs="+", choices=SYSTEMS, help="always run in this order")
    add("--json", type=Path, metavar="FILE", help="rewritten after every step")
    add("--compare", type=_losses, metavar="FILE", help="report the gaps to this run's losses")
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

    add = parser.add_argument_group(
        "fastoffload", "Its other settings are read from the FASTOFFLOAD_* variables."
    ).add_argument
    add("--loop", choices=("manual", "trainer"), help="prepare() or transformers' Trainer")
    add("--moments", choices=STATE, default=os.environ.get("FASTOFFLOAD_MOMENTS") or "fp32")
    add("--load", action=switch, default=False, help="write the weights first, then load them")
    add("--checkpoint-dir", type=Path, metavar="DIR", help="keep what --load writes, for reuse")
    add("--swap-dir", metavar="DIR")
    add("--gpu-memory", type=size, metavar="SIZE", help="default: ZeRO-2's peak, if that ran")
    add("--host-memory", type=size, metavar="SIZE", help="default: what --ram-cap leaves")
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
