"""The processes that a rank starts: `trl sft` and its like train in one of those."""

import ctypes
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import fastoffload
from fastoffload._cli.run import script

_PR_SET_PDEATHSIG = 1
_PREFIX = "_FASTOFFLOAD_PREFIX"  # Read by site/sitecustomize.py.
_IS_COMMAND = "_FASTOFFLOAD_COMMAND"


def end_with_parent(number: int) -> None:
    """A rank has its own session, and would keep its GPU after a kill -9 of the launcher."""
    parent = os.getppid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        sys.exit(1)


def pass_on(*, is_command: bool) -> None:
    paths = str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")
    os.environ.update({"PYTHONPATH": os.pathsep.join(filter(None, paths)), _PREFIX: sys.prefix})
    if is_command:
        os.environ[_IS_COMMAND] = "1"


def _become_worker(config: Any, entrypoint: Any, args: list[Any], **_: object) -> NoReturn:
    """In place of a torchrun inside a rank. The ranks exist, so each runs the worker once."""
    if not isinstance(entrypoint, str):
        raise fastoffload.UnsupportedError(
            "The script starts ranks of its own for a function. Run it with python, and call "
            "fastoffload.enable() in that function."
        )
    count = int(os.environ["LOCAL_WORLD_SIZE"])
    if config.nproc_per_node != count and os.environ["LOCAL_RANK"] == "0":
        asked = f"not the {config.nproc_per_node} that the command asks for"
        print(f"fastoffload run: --nproc gives {count} ranks, {asked}.", file=sys.stderr)
    sys.stdout.flush()
    os.execvp(entrypoint, [entrypoint, *map(str, args)])


def enable() -> None:
    fastoffload.enable()
    from fastoffload._frontends import hooks

    hooks.patch("torch.distributed.launcher.api:launch_agent", lambda _: _become_worker).__enter__()


def start_worker() -> None:
    """Any script or module, and multiprocessing's workers. Other uses of -c are quick questions."""
    is_spawned = any("multiprocessing" in word and "tracker" not in word for word in sys.orig_argv)
    if sys.argv[0] == "-c" and not is_spawned:
        return
    try:
        if _IS_COMMAND in os.environ and sys.argv[0] != "-c":
            end_with_parent(signal.SIGTERM)
        os.environ.update(script.leading_variables(script.parse(sys.argv[0])))
        enable()
    except Exception:  # Python would print it, and train without the engine.
        traceback.print_exc()
        os._exit(1)
