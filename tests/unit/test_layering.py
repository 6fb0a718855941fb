"""Dependencies point down, and each outside interface stays in the one place meant for it."""

import ast
import re
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from support.paths import ROOT

PACKAGE = ROOT / "python" / "fastoffload"

# A folder may use itself and those of a lower level, but not its peers.
LEVELS = {"base": 0, "memory": 1, "kernels": 2, "swap": 2, "device": 3, "pipeline": 4}
LEVELS |= {"blocks": 5, "binding": 6}
# The same for the Python package, from the bottom up.
PYTHON_LEVELS = [
    {"errors", "_native"},
    {"_sizes", "_dtypes"},
    {"config"},
    {"_planning", "_system"},
    {"_ranks", "_load", "_tiles"},
    {"_store"},
    {"_grads", "_files"},
    {"_compute"},
    {"_params"},
    {"_optim", "_budget"},
    {"_engine"},
    {"_checkpoint", "_forecast"},
    {"_frontends"},
    {"__init__"},
    {"_cli"},
    {"__main__"},
]
MOST_FILES = 16  # In one folder.
PER_ISA_FILES = {"csrc/kernels/avx2.c", "csrc/kernels/avx512.c", "csrc/swap/crc.c"}
INTRINSIC = re.compile(r"\b_mm\d*_\w+|\b__m\d+[di]?\b|\b__builtin_ia32_|intrin\.h|arm_neon\.h")


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def files(folder, pattern):
    found = sorted((ROOT / folder).rglob(pattern))
    assert found, f"no {pattern} in {folder}"
    return found


def includes_of(path):
    return re.findall(r'^\s*#\s*include\s*[<"](.+?)[>"]', path.read_text(), re.MULTILINE)


def core_folders_used_by(path):
    """The folders of csrc that `path` includes from, however it spells the way there."""
    core = (ROOT / "csrc").resolve()
    candidates = [
        (base / name).resolve() for name in includes_of(path) for base in (path.parent, core)
    ]
    return {file.parent.name for file in candidates if file.is_file() and core in file.parents}


@cache
def imports_of(path):
    return list(find_imports(path))


def find_imports(path):
    """Every dotted name that `path` imports, within functions too, made absolute."""
    package = path.relative_to(PACKAGE.parent).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            for alias in node.names:
                yield ".".join(filter(None, [*parents, node.module, alias.name]))


def importers_of(module, folder=PACKAGE):
    return {
        path.relative_to(PACKAGE).as_posix()
        for path in files(folder, "*.py")
        if any(f"{name}.".startswith(f"{module}.") for name in imports_of(path))
    }


def test_every_core_folder_has_a_level():
    assert {path.parent.name for path in files("csrc", "*.[ch]")} == set(LEVELS)


def test_core_includes_point_down():
    upward = [
        (name_of(path), folder)
        for path in files("csrc", "*.[ch]")
        for folder in core_folders_used_by(path) - {path.parent.name}
        if LEVELS[folder] >= LEVELS[path.parent.name]
    ]
    assert upward == []


def test_only_the_binding_includes_python():
    sources = [path for folder in ("csrc", "include", "bench") for path in files(folder, "*.[ch]")]
    users = {name_of(path.parent) for path in sources if "Python.h" in includes_of(path)}
    assert users == {"csrc/binding"}


def test_intrinsics_stay_in_the_per_isa_files():
    users = {
        name_of(path) for path in files("csrc", "*.[ch]") if INTRINSIC.search(path.read_text())
    }
    assert users == PER_ISA_FILES


@pytest.mark.parametrize("folder", ["bench", "include"])
def test_benchmarks_and_the_public_header_use_no_private_header(folder):
    assert [name_of(path) for path in files(folder, "*.[ch]") if core_folders_used_by(path)] == []


@pytest.mark.parametrize("module", ["transformers", "accelerate"])
def test_only_the_glue_and_the_demo_import_hugging_face(module):
    demo = {"_cli/demo/command.py", "_cli/demo/finetune.py"}
    importers = importers_of(module)
    assert importers
    assert {name for name in importers if not name.startswith("_frontends/")} <= demo


def test_the_planner_needs_no_torch():
    assert importers_of("torch")
    assert importers_of("torch", PACKAGE / "_planning") == set()


@cache
def import_graph():
    """From each file of the package to those that it imports, under TYPE_CHECKING too."""

    def file_of(name):
        parts = name.split(".")[1:]
        while parts:
            path = PACKAGE.joinpath(*parts)
            for found in (path.with_suffix(".py"), path.with_suffix(".pyi"), path / "__init__.py"):
                if found.exists():
                    return found
            parts.pop()
        return PACKAGE / "__init__.py"

    return {
        path: {file_of(name) for name in imports_of(path) if name.split(".")[0] == "fastoffload"}
        for path in files(PACKAGE, "*.py")
    }


def test_python_imports_point_down():
    def package_of(path):
        return Path(path.relative_to(PACKAGE).parts[0]).stem

    levels = {name: level for level, names in enumerate(PYTHON_LEVELS) for name in names}
    upward = [
        (name_of(path), name_of(used))
        for path, imported in import_graph().items()
        for used in imported
        if package_of(used) != package_of(path)
        and levels[package_of(used)] >= levels[package_of(path)]
    ]
    assert upward == []


def test_no_import_is_circular():
    TopologicalSorter(import_graph()).prepare()  # It raises with the cycle.
    assert len(import_graph()) > 100


def test_no_package_is_a_heap_of_files():
    folders = Counter(name_of(path.parent) for path in files(PACKAGE, "*.py"))
    assert {name: count for name, count in folders.items() if count > MOST_FILES} == {}
