"""Build the C core and its binding as one abi3 extension. The rest is in pyproject.toml."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

# The Makefile builds the same sources without Python, and a test keeps the two lists equal.
# Nothing here names an instruction set: those files use target attributes, chosen at run time.
COMPILE_FLAGS = [
    "-std=c11",
    "-O3",
    "-g1",  # With full debug information, the unrolled kernels compile far more slowly.
    "-D_GNU_SOURCE",
    "-ffp-contract=off",  # A fused multiply-add would round differently on each instruction set.
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-pthread",
    "-Wall",
    "-Wextra",
]

# Library, the macro that turns it on, and what the core does without it.
OPTIONAL_LIBRARIES = [
    ("uring", "FO_HAVE_LIBURING", "swap will use threads instead of io_uring"),
    ("numa", "FO_HAVE_LIBNUMA", "memory and workers will not be placed by NUMA node"),
]


def find_cuda_include() -> Path:
    """Prefer NVIDIA's CUDA 11 header package: with it, a newer entry point fails to compile."""
    candidates = [Path(entry, "nvidia", "cuda_runtime", "include") for entry in sys.path]
    candidates.append(Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "include"))
    for directory in candidates:
        if (directory / "cuda.h").is_file():
            return directory
    raise PlatformError(
        f"cuda.h is neither in the nvidia-cuda-runtime-cu11 package nor in {candidates[-1]}. "
        "Build without --no-build-isolation, run `pip install nvidia-cuda-runtime-cu11`, or set "
        "CUDA_HOME to a CUDA Toolkit. Only the header is used: no GPU or driver is needed."
    )


def unpacked(flag: str, pattern: str) -> list[str]:
    """For the packages that scripts/install_system_packages.sh unpacks when it is not root."""
    return [f"{flag}{path.resolve()}" for path in Path("build/libraries/usr").glob(pattern)]


class BuildExt(build_ext):  # type: ignore[misc]
    """Add what depends on the machine only when compiling, so that an sdist needs none of it."""

    def run(self) -> None:
        self.in_checkout = self.inplace  # setuptools clears that flag while it builds.
        super().run()

    def build_extension(self, ext: Extension) -> None:
        ext.extra_compile_args += ["-isystem", str(find_cuda_include())]
        libraries = []
        for library, macro, fallback in OPTIONAL_LIBRARIES:
            files = self.files_linked_for(library)
            if files is None:
                self.warn(f"lib{library} or its header is missing: {fallback}")
            else:
                ext.define_macros.append((macro, "1"))
                ext.libraries.append(library)
                libraries += files
        ext.extra_compile_args += unpacked("-idirafter", "include")
        ext.extra_link_args += unpacked("-L", "lib/*-linux-*")
        ext.extra_link_args += [f"-Wl,-rpath,{path}" for path in self.provide(ext, libraries)]
        # File times do not show that a library was installed or removed since the last build.
        self.force = True
        super().build_extension(ext)

    def provide(self, ext: Extension, libraries: list[Path]) -> list[str]:
        """Returns where the extension is to look for `libraries`.

        An installed package has its own copies, so that what a cluster's login node builds runs on
        nodes that lack them. The wheel for others leaves that to auditwheel.
        """
        if self.in_checkout or os.environ.get("BUNDLED_BY_AUDITWHEEL"):
            return unpacked("", "lib/*-linux-*")
        folder = Path(self.get_ext_fullpath(ext.name)).with_name("_libraries")
        shutil.rmtree(folder, ignore_errors=True)
        for library in libraries:
            folder.mkdir(parents=True, exist_ok=True)
            soname = ".".join(library.name.split(".")[:3])  # liburing.so.2 of liburing.so.2.3
            shutil.copy(library, folder / soname)
        return [f"$ORIGIN/{folder.name}"]

    def files_linked_for(self, library: str) -> list[Path] | None:
        """Its shared object, unless it is static. None if a program cannot use it."""
        with tempfile.TemporaryDirectory() as directory:
            command = [
                *self.compiler.compiler,
                *(word for word in self.compiler.linker_so if word.startswith("-L")),
                *shlex.split(os.environ.get("LDFLAGS", "")),
                *COMPILE_FLAGS,
                *unpacked("-idirafter", "include"),
                *unpacked("-L", "lib/*-linux-*"),
                f"scripts/probes/{library}.c",
                f"-l{library}",
                "-Wl,--trace",
                f"-o{directory}/probe",
            ]
            try:
                done = subprocess.run(command, capture_output=True, text=True, check=False)
            except FileNotFoundError:
                raise PlatformError(
                    f"the C compiler {command[0]!r} is not on PATH. Install gcc or clang, name "
                    "one in CC, or install a wheel of fastoffload, which needs no compiler."
                ) from None
        if done.returncode:
            return None
        paths = re.findall(rf"(/[^\n(]*/lib{library}\.so)\)?$", done.stdout, re.MULTILINE)
        return [Path(path).resolve() for path in paths[:1]]


def find_files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path().glob(pattern))


setup(
    ext_modules=[
        Extension(
            "fastoffload._native",
            sources=[
                name for name in find_files("csrc/*/*.c", "bench/*.c") if name != "bench/main.c"
            ],
            depends=find_files("include/*.h", "csrc/*/*.h", "bench/*.h"),
            include_dirs=["include", "csrc"],
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            libraries=["m", "dl"],
            extra_compile_args=list(COMPILE_FLAGS),
            extra_link_args=["-pthread"],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildExt},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
