"""Dependencies point down, and each outside interface stays in the one place meant for it."""

import ast
import re

import pytest

from support.paths import ROOT

PACKAGE = ROOT / "python" / "fastoffload"

# A folder may use itself and those of a lower level, but not its peers.
LEVELS = {"base": 0, "memory": 1, "kernels": 2, "swap": 2, "device": 2, "pipeline": 3, "binding": 4}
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


def imports_of(path):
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


@pytest.mark.parametrize("folder", ["_planning"])
@pytest.mark.parametrize("module", ["torch", "fastoffload._engine"])
def test_plain_data_needs_neither_torch_nor_the_engine(module, folder):
    assert importers_of(module)
    assert importers_of(module, PACKAGE / folder) == set()
