"""The doctor's checks of the CPU, RAM and the swap directories, made through the core."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fastoffload import __version__, _native
from fastoffload._cli.demo.command import _file_system
from fastoffload._cli.doctor.findings import Finding, attempt
from fastoffload._sizes import GIB, MIB, format_size
from fastoffload.config import _IO_BACKENDS, _ISAS, Config, _swap_dirs
from fastoffload.errors import EngineError, _warn_fallbacks

PROBE_NBYTES = 16 * MIB  # The engine's smallest staging pool.
_HOST_DEVICE = _ANY_NODE = -1
_FP32 = 0
_LITTLE_RAM = 2 * GIB  # torch and transformers take about half of it.
_LITTLE_DISK = 14 * 10**9  # The whole state of a billion parameters.
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "afs"),
    *("9p", "virtiofs", "fuse."),
)
_SHOWN_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    *("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"),
)
_LOCAL_SSD = "Choose a directory on a local SSD."


def check_machine() -> Iterator[Finding]:
    yield Finding("system", "ok", _describe_system())
    yield from attempt("numa", _try_nodes)  # First, since the others take its fallback too.
    yield from attempt("cpu", _try_adam)
    if platform.machine() == "x86_64" and "avx2" not in _native.supported_isas():
        remedy = "In a virtual machine, pass the host's CPU type through."
        yield Finding("cpu", "warning", "there is no AVX2, so Adam is slower", remedy)
    yield from attempt("memory", _read_memory)
    yield from attempt("allocation", _try_allocating)


def _describe_system() -> str:
    """What a bug report needs, and no host or user name."""
    system = os.uname()
    parts = [
        f"fastoffload {__version__}",
        f"Python {platform.python_version()}",
        f"Linux {system.release} on {system.machine}",
        " ".join(platform.libc_ver()).strip(),
    ]
    with contextlib.suppress(OSError):
        parts.append(platform.freedesktop_os_release()["PRETTY_NAME"])
    with contextlib.suppress(OSError):
        parts += re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    parts += (f"{name}={os.environ[name]}" for name in _SHOWN_VARIABLES if name in os.environ)
    return ", ".join(filter(None, parts))


def make_pool(device: _native.Device | None = None) -> _native.Pool:
    workers = _native.create_workers(_native.detect_topology(), 1)
    device = device or _native.open_device(_HOST_DEVICE)
    return _native.create_pool(PROBE_NBYTES, _ANY_NODE, workers, device)


def _try_nodes() -> str:
    topology = _native.detect_topology()
    node = _native.place(topology, _ANY_NODE, PROBE_NBYTES)
    workers = _native.create_workers(topology, 1)
    _native.create_pool(PROBE_NBYTES, node, workers, _native.open_device(_HOST_DEVICE))
    count = len(list(Path("/sys/devices/system/node").glob("node[0-9]*")))
    return "one node" if count <= 1 else f"{count} nodes, and memory can be placed on them"


def _try_adam() -> str:
    topology, count = _native.detect_topology(), 1024
    pool = make_pool()
    values = (ctypes.c_float * (4 * count)).from_address(_native.pool_base(pool))
    values[:] = [value for value in (1, 0, 0, 2) for _ in range(count)]
    weight, exp_avg, exp_avg_sq, grad = ((pool, 4 * count * index) for index in range(4))
    # Adam's first step moves a weight by the learning rate.
    adam = (0.25, 0.9, 0.999, 1e-8, 0.0, 1.0, 1, True)
    workers = _native.create_workers(topology, 1)
    arrays = weight, None, exp_avg, exp_avg_sq, grad
    _native.adam_update(adam, _FP32, count, *arrays, _ISAS.index("auto"), workers)
    isa = max(_native.supported_isas(), key=_ISAS.index)
    if not all(abs(value - 0.75) < 1e-5 for value in values[:count]):
        raise EngineError(f"Adam computes wrongly with {isa}; set isa='portable' and report it")
    return f"Adam runs with {isa}, on {_native.cpu_count(topology)} usable CPUs"


def _read_memory() -> str:
    total, free, _ = _native.read_limits()
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = f", a cgroup's limit on the {format_size(installed)} installed"
    text = f"{format_size(free)} free of {format_size(total)}{limit if total < installed else ''}"
    if free < _LITTLE_RAM:
        _warn_fallbacks(f"only {text}; end other jobs, or raise the job's memory limit")
    return text


def _try_allocating() -> str:
    make_pool()
    return "a pool can be mapped, with transparent huge pages allowed"


def check_swap(swap_dir: str | None, usable: list[Path]) -> Iterator[Finding]:
    """Adds the directories that work to `usable`."""
    directories: list[Path] = []
    backend = "auto"

    def read_settings() -> str:
        nonlocal backend
        config = Config() if swap_dir is None else Config(swap_dir=swap_dir)
        directories.extend(_swap_dirs(config))
        if config.isa not in ("auto", *_native.supported_isas()):
            raise EngineError(f"isa={config.isa!r} cannot run on this CPU; use 'auto'")
        if config.io_backend == "io_uring" and directories:
            backend = "io_uring"  # Training would fail rather than fall back.
        names = sorted(name for name in os.environ if name.startswith("FASTOFFLOAD_"))
        return ", ".join(names) or "no FASTOFFLOAD_ variable is set"

    (settings,) = attempt("settings", read_settings)
    yield settings
    if settings.status == "ok" and not directories:
        remedy = "Pass --swap-dir with a directory on a local SSD to try it."
        yield Finding("swap", "warning", "no directory is set, so a job must fit in memory", remedy)

    for directory in directories:
        findings = attempt("swap", functools.partial(_try_directory, directory))
        yield from findings
        if findings[-1].status != "blocker":
            usable.append(directory)
            yield from check_storage(directory)
    if not directories:  # A ring needs a file. What is wrong with this one's place does not matter.
        scratch = Path(tempfile.gettempdir())
        if attempt("swap", functools.partial(_try_directory, scratch))[-1].status != "blocker":
            usable.append(scratch)
    if usable:
        yield from attempt("io_uring", lambda: _try_ring(usable[0], backend))


def _round_trip(directory: Path, backend: str) -> None:
    pool, half = make_pool(), PROBE_NBYTES // 2
    dirs = (os.fsencode(directory),)
    swap = _native.open_swap(dirs, half, MIB, 8, _IO_BACKENDS.index(backend), pool, ())
    base, data = _native.pool_base(pool) + half, os.urandom(half)
    ctypes.memmove(base, data, half)
    _native.swap_write(swap, (pool, half), 0)
    ctypes.memset(base, 0, half)
    _native.swap_read(swap, (pool, half), 0)
    if ctypes.string_at(base, half) != data:
        raise EngineError(f"{str(directory)!r} returned other bytes than it got; check that disk")


def _try_directory(directory: Path) -> str:
    _round_trip(directory, "threads")
    kind = _file_system(directory) or "unknown file system"
    free = format_size(shutil.disk_usage(directory).free)
    return f"{directory} ({kind}) has {free} free, and direct I/O works"


def _try_ring(directory: Path, backend: str) -> str:
    _round_trip(directory, backend)
    return "it reads and writes, with registered buffers"


def check_storage(directory: Path, sys_root: Path = Path("/sys")) -> Iterator[Finding]:
    """What makes a directory that works a poor choice. The core itself reports a tmpfs."""
    kind = _file_system(directory) or ""
    if kind.startswith(_NETWORK_FILE_SYSTEMS):
        detail = f"{directory} is on {kind}, so all of a step's swap may cross the network"
        yield Finding("swap", "warning", detail, _LOCAL_SSD)
    if _rotates(directory.stat().st_dev, sys_root):
        detail = f"{directory} is on a drive that says it rotates, as some virtual SSDs do too"
        remedy = f"Measure it with `fastoffload bench swap {directory}`, or choose a local SSD."
        yield Finding("swap", "warning", detail, remedy)
    if (free := shutil.disk_usage(directory).free) < _LITTLE_DISK:
        detail = f"{directory} has only {format_size(free)} free"
        remedy = "Free some space or add a directory. `fastoffload plan` says what a model needs."
        yield Finding("swap", "warning", detail, remedy)


def _rotates(device: int, sys_root: Path) -> bool:
    block = (sys_root / "dev/block" / f"{os.major(device)}:{os.minor(device)}").resolve()
    for drive in (block, block.parent):  # A partition's drive is its parent.
        with contextlib.suppress(OSError):
            return (drive / "queue/rotational").read_text().strip() == "1"
    return False
