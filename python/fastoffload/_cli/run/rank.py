"""What torchrun starts for each rank: the user's script, under enable().

Arguments: "script", "command" or "module"; "local-rank" or "no-local-rank"; the name and the rest.
"""

import argparse
import ast
import os
import runpy
import signal
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import Any

from fastoffload._cli.run import workers
from fastoffload._cli.run.script import leading_variables


def _offer_local_rank(local_rank: str) -> None:
    """The deepspeed launcher passes --local_rank, which other scripts refuse. So each parser gets
    it if, and only if, it has that option."""
    original = argparse.ArgumentParser.parse_known_args

    def parse_known_args(self: Any, args: Any = None, namespace: Any = None) -> Any:
        for flag in ("--local_rank", "--local-rank"):
            if flag in self._option_string_actions:
                args = [f"{flag}={local_rank}", *(sys.argv[1:] if args is None else args)]
                break
        return original(self, args, namespace)

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[method-assign]


def _look_first_in(directory: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = directory


def _run_script(path: str) -> None:
    _look_first_in(os.path.dirname(os.path.realpath(path)))
    with open(path, "rb") as file:
        tree = ast.parse(file.read(), path)
    os.environ.update(leading_variables(tree))
    workers.enable()
    # runpy would take the module away again before threads and exit handlers have finished.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = path
    module.__loader__ = SourceFileLoader("__main__", path)
    exec(compile(tree, path, "exec"), vars(module))


def _run_module(name: str) -> None:
    _look_first_in(os.getcwd())
    workers.enable()
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def main() -> None:
    workers.end_with_parent(signal.SIGKILL)
    kind, local_rank, *sys.argv = sys.argv[1:]
    if local_rank == "local-rank":
        _offer_local_rank(os.environ["LOCAL_RANK"])
    workers.pass_on(is_command=kind == "command")
    if kind == "module":
        _run_module(sys.argv[0])
    else:
        _run_script(os.path.abspath(sys.argv[0]))


if __name__ == "__main__":
    main()
