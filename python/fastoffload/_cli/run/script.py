"""What a script says about its environment, read without running it."""

import ast
import os
import shutil
import sys
from collections.abc import Iterator

# Importing any other module may import Hugging Face's, which read their variables only then.
_HARMLESS_IMPORTS = sys.stdlib_module_names | {"torch", "numpy"}


def _imports(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]


def _assigned(statement: ast.stmt) -> dict[str, str]:
    match statement:
        case ast.Assign(
            targets=[ast.Subscript(value=mapping, slice=ast.Constant(value=str(name)))],
            value=ast.Constant(value=str(value)),
        ) if ast.unparse(mapping) == "os.environ":
            return {name: value}
    return {}


def leading_variables(script: ast.Module) -> dict[str, str]:
    """Each `os.environ["HF_HOME"] = "text"` that is meant to precede the import of transformers."""
    found: dict[str, str] = {}
    for statement in script.body:
        if not _HARMLESS_IMPORTS.issuperset(_imports(statement)):
            break
        found |= _assigned(statement)
    return found


def parse(path: str) -> ast.Module:
    """Empty if it is no script. Whoever runs it reports that, as Python would."""
    try:
        with open(path, "rb") as file:
            return ast.parse(file.read(), path)
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


def find_command(name: str) -> str | None:
    """A console script, beside this Python or on PATH."""
    found = shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)
    return found if found and parse(found).body else None


def chosen_gpus(path: str) -> str | None:
    """Its CUDA_VISIBLE_DEVICES. CUDA starts late, so that line may follow the imports."""
    values = (_assigned(statement).get("CUDA_VISIBLE_DEVICES") for statement in parse(path).body)
    return next((value for value in values if value is not None), None)
