"""The C core's own tests: each program in tests/c, plain, under the sanitizers and emulated."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.paths import ROOT

PROGRAMS = sorted(source.stem for source in (ROOT / "tests" / "c").glob("test_*.c"))
HANG_SECONDS = 300
SKIP_PREFIX = "skipped: "


def run(*command, **options):
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False, **options
    )


def text_of(output):
    return (output or b"").decode(errors="replace")


@functools.cache
def why_unusable(sanitizer):
    """What stops an empty program from linking or starting under `sanitizer`, if anything."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    with tempfile.TemporaryDirectory() as directory:
        source, program = Path(directory, "empty.c"), Path(directory, "empty")
        source.write_text("int main(void) { return 0; }\n")
        done = run(*compiler, f"-fsanitize={sanitizer}", source, "-o", program)
        if done.returncode == 0:
            done = run(program)
    return done.returncode and f"exit status {done.returncode}: {text_of(done.stdout)[:200]}"


def build(program, sanitizer):
    target = Path("build", sanitizer.replace(",", "-"), "tests", program)
    jobs = len(os.sched_getaffinity(0))
    # Instrumenting the unrolled Adam kernels at -O3 takes longer than all the tests together.
    env = os.environ | {"CFLAGS": f"-O1 {os.environ.get('CFLAGS', '')}"} if sanitizer else None
    done = run("make", "-s", f"-j{jobs}", f"SANITIZE={sanitizer}", target, cwd=ROOT, env=env)
    assert done.returncode == 0, text_of(done.stdout)
    return ROOT / target


def check(program, command, tmp_path):
    try:
        done = run(*command, env=os.environ | {"TMPDIR": str(tmp_path)}, timeout=HANG_SECONDS)
    except subprocess.TimeoutExpired as hang:
        pytest.fail(f"the last of these tests hung:\n{text_of(hang.output)}", pytrace=False)
    output = text_of(done.stdout)
    assert done.returncode == 0, output

    lines = output.splitlines()
    skips = {line.removeprefix(SKIP_PREFIX) for line in lines if line.startswith(SKIP_PREFIX)}
    if skips:
        pytest.skip(f"{program} passed in part: {'; '.join(sorted(skips))}")


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("sanitizer", [pytest.param("", id="plain"), "address,undefined", "thread"])
def test_program_passes(sanitizer, program, tmp_path):
    if sanitizer and (reason := why_unusable(sanitizer)):
        pytest.skip(f"-fsanitize={sanitizer} does not work here: {reason}")
    check(program, [build(program, sanitizer)], tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="it needs qemu-user on x86-64",
)
@pytest.mark.parametrize("program", PROGRAMS)
def test_program_passes_on_a_cpu_without_avx(program, tmp_path):
    check(program, ["qemu-x86_64", "-cpu", "Nehalem", build(program, "")], tmp_path)
