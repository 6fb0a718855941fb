"""The doctor's checks of the driver and of torch, which may be missing, crash or hang."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from fastoffload import _native
from fastoffload._cli.doctor.findings import Finding, attempt
from fastoffload._cli.doctor.host import PROBE_NBYTES, make_pool
from fastoffload._planning.hardware import pcie_rate
from fastoffload._sizes import format_size
from fastoffload._system import pcie

_TIMEOUT_SECONDS = 120  # A first import from a network file system can take a minute.
_TORCH_INDEXES = "https://download.pytorch.org/whl"
_PIP_INSTALL = f"{shlex.quote(sys.executable)} -m pip install"
_OLDEST = {"torch": "2.7", "transformers": "4.57", "accelerate": "1.4"}
_MARK = "fastoffload-doctor:"

# torch.cuda.is_available() is true even for a GPU that the build has no kernels for.
_TORCH_PROBE = f"""
import json, torch
errors = []
for index in range(max(torch.cuda.device_count(), 1)):
    try:
        assert (torch.ones(8, device=f"cuda:{{index}}") * 2).sum().item() == 16, "a wrong sum"
        errors.append(None)
    except Exception as error:
        errors.append((str(error).strip() or repr(error)).splitlines()[0])
print("\\n{_MARK}" + json.dumps({{"version": torch.__version__, "errors": errors}}))
"""


@dataclass(frozen=True, slots=True)
class _Gpu:
    name: str
    driver: str
    capability: tuple[int, ...]  # Empty if the driver is too old to say.


def check(devices: list[str]) -> Iterator[Finding]:
    """Adds the devices that torch can compute on to `devices`."""
    gpus = _list_gpus()
    driver = attempt("driver", lambda: _try_driver(gpus))
    works = driver[-1].status != "blocker"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if works or (gpus and not hidden):
        yield from driver
    else:
        detail = f"no GPU can be used, so the CPU stands in: {driver[-1].detail}"
        remedy = (
            "If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES; in Docker, --gpus all."
        )
        yield Finding("driver", "warning", detail, remedy)
    if works:
        yield from attempt("pinning", _try_pinning)
        yield from check_pcie(pcie.detect())
    yield _check_torch(gpus, devices, needs_gpu=works or (bool(gpus) and not hidden))
    yield from map(_check_library, ("transformers", "accelerate"))


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _run(*command: str) -> tuple[str, str]:
    """Its output, and why it failed if it did."""
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return "", f"no answer in {_TIMEOUT_SECONDS} s"
    except OSError as error:
        return "", str(error)
    if done.returncode < 0:
        return "", f"it crashed with signal {-done.returncode}"
    if done.returncode:
        return "", (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
    return done.stdout, ""


def _list_gpus() -> list[_Gpu]:
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        output, _ = _run("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")
        if rows := re.findall(r"^([^,\n]+), ([\d.]+)(?:, (.*))?$", output, re.MULTILINE):
            return [_Gpu(name, driver, _numbers(capability)) for name, driver, capability in rows]
    return []


def _try_driver(gpus: list[_Gpu]) -> str:
    _native.open_device(0)
    names = ", ".join(f"{n} x {name}" for name, n in Counter(gpu.name for gpu in gpus).items())
    return f"{gpus[0].driver}, with {names}" if gpus else "it opens a GPU"


def _try_pinning() -> str:
    _native.pin_pool(make_pool(_native.open_device(0)))
    return f"{format_size(PROBE_NBYTES)} of RAM was pinned"


def check_pcie(topology: pcie.Topology) -> Iterator[Finding]:
    def describe(slot: pcie.Slot) -> str:
        if not slot.link:
            return f"{slot.address} does not show its link"
        rate = f"about {pcie_rate(slot.link):.3g} GB/s"
        return f"{slot.address} has PCIe {slot.generation} x{slot.lanes}, {rate}"

    slots = topology.slots
    parts = [describe(slot) for slot in slots]
    if len(slots) > 1:
        parts.append("NVLink joins them" if topology.has_nvlink else "not all have NVLink")
    if slots:
        yield Finding("pcie", "ok", "; ".join(parts))
    for slot in slots:
        if slot.lanes and slot.most_lanes and slot.lanes < slot.most_lanes:
            detail = f"{slot.address} has {slot.lanes} of its {slot.most_lanes} lanes"
            remedy = "Move it to a wider slot, if the board has one. Otherwise accumulate more."
            yield Finding("pcie", "warning", detail, remedy)
    if topology.gpus_per_switch > 1:
        detail = f"{topology.gpus_per_switch} GPUs share one PCIe switch, and its rate to RAM"
        remedy = "With GPUs to spare, choose ones on different switches. `lspci -t` shows them."
        yield Finding("pcie", "warning", detail, remedy)


def _install_torch(gpus: list[_Gpu]) -> str:
    """The command for a build that has kernels for the oldest GPU, and that the driver can run."""
    command = f"{_PIP_INSTALL} --force-reinstall torch"
    if not gpus:
        return command
    driver, capability = _numbers(gpus[0].driver), min(gpu.capability for gpu in gpus)
    if driver < (525,):
        variant = "cu118"
    elif capability >= (7, 5) and driver >= (580,):
        variant = "cu130"
    else:
        variant = "cu128" if capability >= (10, 0) else "cu126"
    return f"{command} --index-url {_TORCH_INDEXES}/{variant}"


def _check_torch(gpus: list[_Gpu], devices: list[str], *, needs_gpu: bool) -> Finding:
    def blocker(detail: str, remedy: str = _install_torch(gpus)) -> Finding:
        return Finding("torch", "blocker", detail, remedy)

    output, failure = _run(sys.executable, "-c", _TORCH_PROBE)
    if _MARK not in output:
        return blocker(f"torch does not load: {failure or 'it exits at once'}")
    probe: dict[str, Any] = json.loads(output.rpartition(_MARK)[2].splitlines()[0])
    version = probe["version"]
    if _numbers(version) < _numbers(_OLDEST["torch"]):
        return blocker(f"torch {version} is older than {_OLDEST['torch']}")
    if not needs_gpu:
        devices.append("cpu")
        return Finding("torch", "ok", f"{version} loads")
    for index, error in enumerate(probe["errors"]):
        if error is not None:
            detail = f"torch {version} cannot run on GPU {index}: {error}"
            if re.search("out of memory|busy or unavailable", error):
                return blocker(detail, "End the job that holds it, which nvidia-smi shows.")
            return blocker(detail)
    devices += (f"cuda:{index}" for index in range(len(probe["errors"])))
    return Finding("torch", "ok", f"{version} runs a kernel on each visible GPU")


def _check_library(name: str) -> Finding:
    remedy = f"{_PIP_INSTALL} '{name}>={_OLDEST[name]}'"
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return Finding(name, "blocker", f"{name} is not installed", remedy)
    if _numbers(version) < _numbers(_OLDEST[name]):
        return Finding(name, "blocker", f"{name} {version} is older than {_OLDEST[name]}", remedy)
    return Finding(name, "ok", version)
