"""What a user installs: an sdist, and a wheel built from it with nothing but a C compiler."""

import ast
import json
import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import setuptools

import fastoffload
from support.paths import ROOT

QUICK_CC = """sh -c 'exec cc "$@" -Og' cc"""  # The last -O counts.


def run(*command, cwd=ROOT, **env):
    return subprocess.run(
        command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, check=False
    )


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def make_variable(name):
    return succeed("make", "-s", "--no-print-directory", f"print-{name}").stdout.split()


def backend_command(hook, directory):
    call = f"from setuptools import build_meta; build_meta.{hook}({str(directory)!r})"
    return sys.executable, "-c", call


@pytest.fixture(scope="module")
def cuda_home():
    (header,) = make_variable("CUDA_H")
    return str((ROOT / header).parents[1])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An unpacked sdist."""
    folder = tmp_path_factory.mktemp("sdist")
    succeed(*backend_command("build_sdist", folder))
    (archive,) = folder.glob("*.tar.gz")
    succeed("tar", "-xf", archive, cwd=folder)
    return folder / f"fastoffload-{fastoffload.__version__}"


@pytest.fixture(scope="module")
def bare_wheel(source, cuda_home, tmp_path_factory):
    """A wheel built as if the liburing and libnuma headers were not installed."""
    folder = tmp_path_factory.mktemp("wheel")
    for header in ("liburing.h", "numa.h", "numaif.h"):
        (folder / header).write_text("#error not installed\n")
    command = backend_command("build_wheel", folder)
    succeed(*command, cwd=source, CPPFLAGS=f"-I{folder}", CUDA_HOME=cuda_home, CC=QUICK_CC)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def installed(bare_wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    with zipfile.ZipFile(bare_wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.mark.slow
def test_the_wheel_serves_every_python_and_holds_the_whole_package(bare_wheel, installed):
    assert bare_wheel.name.startswith(f"fastoffload-{fastoffload.__version__}-cp310-abi3-")
    shipped = {str(path.relative_to(installed)) for path in installed.glob("fastoffload/**/*.*")}
    modules = {str(path.relative_to(ROOT / "python")) for path in ROOT.glob("python/**/*.py")}
    others = {f"fastoffload/{name}" for name in ("py.typed", "_native.pyi", "_native.abi3.so")}
    assert shipped == modules | others


def test_the_extension_links_only_libc_and_exports_only_its_entry_point(installed):
    extension = installed / "fastoffload" / "_native.abi3.so"
    dynamic = succeed("readelf", "--dynamic", extension).stdout.splitlines()
    needed = {line.partition("[")[2].partition(".")[0] for line in dynamic if "(NEEDED)" in line}
    assert "libc" in needed
    assert all(name in ("libc", "libm", "libdl", "libpthread") or "ld-" in name for name in needed)
    symbols = succeed("nm", "--dynamic", "--defined-only", extension).stdout.splitlines()
    functions = {line.split()[2] for line in symbols if " T " in line}
    assert functions - {"_init", "_fini"} == {"PyInit__native"}


def test_without_the_libraries_it_runs_with_no_compiler_and_names_its_fallbacks(
    installed, tmp_path
):
    # -S leaves out site-packages, and with it the editable install and torch.
    command = [sys.executable, "-B", "-S", "-m", "fastoffload", "bench", "swap", tmp_path]
    command += ["--size", "8MiB", "--seconds", "0.01"]
    result = succeed(*command, "--json", cwd=installed, PATH="")
    assert json.loads(result.stdout)["results"]
    assert "built without liburing" in result.stdout + result.stderr
    has_nodes = Path("/sys/devices/system/node/node1").exists()
    assert ("built without libnuma" in result.stdout + result.stderr) == has_nodes

    insisted = run(*command, "--backend", "io_uring", cwd=installed, PATH="")
    assert insisted.returncode != 0
    assert "built without liburing" in insisted.stderr


@pytest.mark.slow
@pytest.mark.skipif(
    len(run("scripts/probe_features.sh").stdout.splitlines()) < 2,
    reason="it needs the headers of liburing and libnuma",
)
def test_an_install_from_source_carries_both_libraries(source, cuda_home, tmp_path):
    command = [sys.executable, "setup.py", "build", f"--build-lib={tmp_path}"]
    succeed(*command, f"--build-temp={tmp_path}/temp", cwd=source, CUDA_HOME=cuda_home, CC=QUICK_CC)
    script = "import fastoffload._native; print(open('/proc/self/maps').read())"
    mapped = succeed(sys.executable, "-B", "-S", "-c", script, cwd=tmp_path).stdout.split()
    files = {Path(word) for word in mapped if "liburing" in word or "libnuma" in word}
    assert len(files) == 2
    assert {file.parent for file in files} == {tmp_path / "fastoffload" / "_libraries"}


def test_a_build_without_a_compiler_says_so(source, cuda_home, tmp_path):
    command = backend_command("build_wheel", tmp_path)
    result = run(*command, cwd=source, CC="no-such-cc", CUDA_HOME=cuda_home)
    assert result.returncode != 0
    assert "the C compiler 'no-such-cc' is not on PATH" in result.stderr


def test_cuda_h_is_found_in_the_package_then_in_cuda_home_or_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(setuptools, "setup", lambda **options: None)
    find_cuda_include = runpy.run_path(ROOT / "setup.py")["find_cuda_include"]
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        with pytest.raises(setuptools.errors.PlatformError, match="pip install nvidia-cuda"):
            find_cuda_include()
        for folder in (tmp_path / "include", tmp_path / "nvidia/cuda_runtime/include"):
            folder.mkdir(parents=True)
            (folder / "cuda.h").touch()
            assert find_cuda_include() == folder


def test_the_c_tests_are_compiled_as_the_extension_is():
    (flags,) = (
        ast.literal_eval(node.value)
        for node in ast.parse((ROOT / "setup.py").read_text()).body
        if isinstance(node, ast.Assign) and node.targets[0].id == "COMPILE_FLAGS"
    )
    assert make_variable("COMPILE_FLAGS") == flags


def test_the_makefile_reads_every_list_of_requirements():
    tomllib = pytest.importorskip("tomllib", reason="Python 3.10 has no TOML parser")
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    lists = pyproject["project"]["optional-dependencies"] | {
        "dependencies": pyproject["project"]["dependencies"],
        "requires": pyproject["build-system"]["requires"],
    }
    for name, expected in lists.items():
        rule = f"show: ; @printf '%s\\n' $(call requirements,{name})"
        shown = succeed("make", "-s", "--no-print-directory", f"--eval={rule}", "show").stdout
        assert shown.splitlines() == expected


@pytest.fixture
def install_torch(monkeypatch):
    """The script, on a machine whose commands print what `outputs` has for their last words."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import install_torch as script

    def on_machine(outputs):
        monkeypatch.setattr(script, "output_of", lambda *command: outputs.get(command[-1], ""))
        return script

    return on_machine


@pytest.mark.parametrize(
    ("gpus", "variant"),
    [
        ("9.0, 580.65.06\n", None),
        ("7.0, 580.65.06\n", "cu126"),
        ("8.0, 580.65.06\n7.0, 580.65.06\n", "cu126"),
        ("8.0, 535.104.05\n", "cu126"),
        ("12.0, 570.86\n", "cu128"),
        ("7.0, 515.43.04\n", "cu118"),
    ],
)
def test_a_gpu_gets_a_torch_that_runs_on_it(install_torch, gpus, variant):
    assert install_torch({"--format=csv,noheader": gpus}).choose_variant() == variant


def test_a_cpu_build_is_preferred_to_a_newer_cuda_build(install_torch, capsys):
    listing = "Available versions: 2.16.0, 2.13.0+cpu, 2.13.0, 2.9.1+cpu\n"
    script = install_torch({"--retries=0": listing})
    assert script.choose_pip_arguments("cpu") == ["torch==2.13.0+cpu"]

    index = f"--extra-index-url={script.PYTORCH_INDEXES}/cpu"
    script = install_torch({"--retries=0": "Available versions: 2.5.1+cpu", index: listing})
    assert script.choose_pip_arguments("cpu") == ["torch==2.13.0+cpu", index]
    assert capsys.readouterr().out == ""

    assert install_torch({}).choose_pip_arguments("cpu") == ["torch>=2.7"]
    assert "Found no +cpu build" in capsys.readouterr().out
