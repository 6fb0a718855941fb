"""Give the running virtual environment a torch that suits this machine, downloading the least.

PyPI's torch is a CUDA 13 build of several gigabytes: wasted without a GPU, and unable to run on a
V100 or an older driver.
"""

import argparse
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

OLDEST_TORCH = (2, 7)
PYTORCH_INDEXES = "https://download.pytorch.org/whl"
CUDA_12_DRIVER = (525,)
CUDA_13_DRIVER = (580,)
CUDA_13_CAPABILITY = (7, 5)
BLACKWELL_CAPABILITY = (10, 0)  # Needs CUDA 12.8.

LOCATE_TORCH = (
    "from importlib.metadata import distribution; torch = distribution('torch'); "
    "print(torch.version); print(torch.locate_file(''))"
)


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text.partition("+")[0]))


def output_of(*command: str) -> str:
    """What the command printed, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=60, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def find_torch(python: str) -> str | None:
    """The directory that holds `python`'s torch, if it has one that is recent enough."""
    version, _, directory = output_of(python, "-c", LOCATE_TORCH).strip().partition("\n")
    return directory if parse_version(version) >= OLDEST_TORCH else None


def choose_variant() -> str | None:
    """The suffix of the torch build that this machine needs, or None for PyPI's."""
    query = ["--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    gpus = re.findall(r"^([\d.]+), ([\d.]+)$", output_of("nvidia-smi", *query), re.MULTILINE)
    if not gpus:
        if "GPU 0" in output_of("nvidia-smi", "--list-gpus"):
            return "cu118"  # The driver is too old to know that query.
        # Some containers have the device but not the tool.
        return None if Path("/dev/nvidiactl").exists() else "cpu"
    capability = min(parse_version(capability) for capability, _ in gpus)
    driver = parse_version(gpus[0][1])
    if capability >= CUDA_13_CAPABILITY and driver >= CUDA_13_DRIVER:
        return None
    if driver < CUDA_12_DRIVER:
        return "cu118"
    return "cu128" if capability >= BLACKWELL_CAPABILITY else "cu126"


def find_build(variant: str, pip_options: list[str]) -> str | None:
    """The newest version of that variant which pip can see."""
    command = [sys.executable, "-m", "pip", "index", "versions", "torch"]
    listing = output_of(*command, "--timeout=10", "--retries=0", *pip_options)
    versions: list[str] = re.findall(rf"\b[\d.]+\+{variant}\b", listing)
    newest = max(versions, key=parse_version, default="")
    return newest if parse_version(newest) >= OLDEST_TORCH else None


def choose_pip_arguments(variant: str | None) -> list[str]:
    if variant is not None:
        for options in ([], [f"--extra-index-url={PYTORCH_INDEXES}/{variant}"]):
            if version := find_build(variant, options):
                return [f"torch=={version}", *options]
        print(
            f"Found no +{variant} build of torch in pip's sources or in PyTorch's index. Taking "
            "the default build, which can be several gigabytes. To avoid that, install torch first."
        )
    return ["torch>=" + ".".join(map(str, OLDEST_TORCH))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--reuse-from", metavar="PYTHON", required=True, help="borrow this interpreter's torch"
    )
    args = parser.parse_args()

    if find_torch(sys.executable):
        return 0
    if directory := find_torch(args.reuse_from):
        # --system-site-packages would miss a torch that is itself in a virtual environment.
        Path(sysconfig.get_path("purelib"), "borrowed-torch.pth").write_text(directory + "\n")
        print(f"Reusing the torch in {directory}")
        return 0
    arguments = choose_pip_arguments(choose_variant())
    print("Installing", *arguments, flush=True)
    return subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *arguments])


if __name__ == "__main__":
    sys.exit(main())
