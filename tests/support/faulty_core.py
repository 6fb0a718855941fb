"""The extension as the C tests link it: system calls that fail on request, and a mock driver."""

import ctypes
import functools
import importlib.util
import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

from support.paths import ROOT

OUT = Path("build", "faulty")


def _make(*arguments):
    flags = f"-O1 -fPIC -fvisibility=default -isystem {sysconfig.get_path('include')}"
    command = ["make", "-s", "-j2", f"OUT={OUT}", f"CFLAGS={flags}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@functools.cache
def load():
    """The module, and the same library through ctypes, for fake_os.h and mock_cuda.h."""
    patterns = "csrc/binding/*.c", "tests/c/support/fake_*.c", "tests/c/support/mock_cuda.c"
    sources = [path for pattern in (*patterns, "bench/*.c") for path in ROOT.glob(pattern)]
    objects = [OUT / "obj" / path.relative_to(ROOT).with_suffix(".o") for path in sources]
    archive, library = OUT / "libfastoffload.a", ROOT / OUT / f"_native-{os.getpid()}.so"
    _make(archive, *objects)
    libraries = [w for w in (ROOT / "build" / "features").read_text().split() if w.startswith("-l")]
    link = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-pthread", "-Wl,-Bsymbolic"]
    subprocess.run(
        [*link, "-o", library, *objects, archive, *libraries, "-lm"], cwd=ROOT, check=True
    )
    spec = importlib.util.spec_from_file_location("faulty._native", library)
    module, controls = importlib.util.module_from_spec(spec), ctypes.CDLL(str(library))
    library.unlink()
    controls.fake_os_fault_fired.restype = controls.mock_cuda_fault_fired.restype = ctypes.c_bool
    controls.fake_os_live_resources.restype = ctypes.c_long
    controls.mock_cuda_live_resources.restype = ctypes.c_long
    controls.mock_cuda_adopt_all()
    return module, controls
