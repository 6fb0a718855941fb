"""The wheel in dist/, on a bare system and on older CPUs. `make wheel-check` runs these."""

import json
import os
import platform
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import assert_same_bits, tiny_gpt2
from support.commands import succeed
from support.paths import ROOT

GLIBC = "2.28"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the checks are for x86-64"),
]

TRAIN = """
import ctypes, json, os, shutil, sys
import transformers

model = transformers.AutoModelForCausalLM.from_pretrained("model")
rows = [dict.fromkeys(["input_ids", "labels"], list(range(i, i + 16))) for i in range(8)]
args = transformers.TrainingArguments(
    sys.argv[1], max_steps=4, per_device_train_batch_size=2, learning_rate=1e-3, adam_epsilon=1e-5,
    logging_steps=1, save_strategy="no", report_to=[], use_cpu=True,
)
trainer = transformers.Trainer(model, args, train_dataset=rows)
trainer.train()
trainer.save_model()

def loads(library):
    try:
        return bool(ctypes.CDLL(library))
    except OSError:
        return False

seen = {
    "python": "%d.%d" % sys.version_info[:2],
    "glibc": os.confstr("CS_GNU_LIBC_VERSION").split()[1],
    "mapped": sorted({line.split()[-1] for line in open("/proc/self/maps")}),
    "reachable": [
        *filter(shutil.which, ["cc", "gcc", "c++", "g++", "clang", "nvcc"]),
        *filter(loads, ["liburing.so.1", "liburing.so.2", "libnuma.so.1"]),
    ],
    "log": trainer.state.log_history[:4],
}
with open(f"{sys.argv[1]}/seen.json", "w") as file:
    json.dump(seen, file)
"""

STEP = """
import sys
import torch
import fastoffload
from fastoffload import _native

weight, grad = torch.load("inputs")
params = [weight.to(dtype, copy=True) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
for param in params:
    param.grad = grad.to(param.dtype)
adam = fastoffload.CPUAdam(params, lr=1e-2, weight_decay=0.1)
for _ in range(3):
    adam.step()
torch.save([{"weight": param, **adam.state[param]} for param in params], sys.argv[1])
print(_native.__file__, *_native.supported_isas(), sep="\\n")
"""


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def conda_environment(prefix, *packages):
    options = ["--quiet", "--yes", "--override-channels", "-c", "conda-forge"]
    succeed(tool("micromamba"), "create", *options, "--prefix", prefix, *packages)
    return prefix


@pytest.fixture(scope="module")
def wheel():
    wheels = sorted(ROOT.glob("dist/*.whl"))
    return wheels[-1] if wheels else pytest.skip("there is no wheel: run make wheel")


@pytest.fixture(scope="module")
def unpacked(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def old_glibc(tmp_path_factory):
    prefix = conda_environment(
        tmp_path_factory.mktemp("glibc") / "env", f"sysroot_linux-64={GLIBC}"
    )
    return prefix / "x86_64-conda-linux-gnu" / "sysroot" / "lib64"


@pytest.fixture(params=["3.10", "3.13"])
def environment(request, wheel, tmp_path):
    """A Python with torch, in which the wheel is installed as a user would."""
    packages = [f"python={request.param}", "pip", "pytorch=*=cpu_generic*"]
    prefix = conda_environment(tmp_path / f"python{request.param}", *packages)
    succeed(prefix / "bin/python", "-I", "-m", "pip", "install", "--only-binary", ":all:", wheel)
    yield prefix
    shutil.rmtree(prefix)


def test_it_has_the_tag_the_libraries_and_their_notices(wheel, unpacked):
    assert wheel.name.endswith(f"-cp310-abi3-manylinux_{GLIBC.replace('.', '_')}_x86_64.whl")
    inside = sorted(path.name.partition("-")[0] for path in unpacked.glob("fastoffload.libs/*"))
    assert inside == ["libnuma", "liburing"]
    notices = {
        "liburing": "Permission is hereby granted",
        "libnuma": "GNU LESSER GENERAL PUBLIC LICENSE",
    }
    for library, phrase in notices.items():
        files = unpacked.glob(f"*.dist-info/licenses/{library}/*")
        assert any(phrase in file.read_text() for file in files), library


def test_it_trains_where_there_is_nothing_but_python_and_an_old_glibc(
    environment, old_glibc, tmp_path
):
    work = tmp_path / "work"
    tiny_gpt2(n_layer=12, n_embd=128).save_pretrained(work / "model")
    (work / "train.py").write_text(TRAIN)
    # The root holds only these. In particular there is no /usr, /bin or /etc.
    bare = [tool("bwrap"), "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
    bare += ["--ro-bind", "/sys", "/sys", "--ro-bind", old_glibc, "/lib64"]
    bare += ["--ro-bind", environment, environment, "--bind", work, "/work", "--chdir", "/work"]
    variables = {"PATH": str(environment / "bin"), "CUDA_HOME": "/no/cuda", "OMP_NUM_THREADS": "1"}
    variables |= {"HOME": "/work", "TMPDIR": "/work", "USER": "someone"}

    settings = "--swap-dir . --io-backend io_uring --host-memory 8MiB --gpu-memory 4MiB --threads 1"
    succeed(*bare, "python", "train.py", "stock", env=variables)
    done = succeed(
        *bare, "fastoffload", "run", *settings.split(), "train.py", "ours", env=variables
    )
    stock, ours = (
        json.loads((work / name / "seen.json").read_text()) for name in ("stock", "ours")
    )

    assert (f"python{ours['python']}", ours["glibc"]) == (environment.name, GLIBC)
    assert ours["reachable"] == []
    libraries = [Path(path) for path in ours["mapped"] if "libnuma" in path or "liburing" in path]
    assert [path.parent.name for path in libraries] == ["fastoffload.libs"] * 2
    assert "built without" not in done.stderr
    assert ours["log"][-1]["offload/swap_write_gib"] > 0
    losses = [[row["loss"] for row in seen["log"]] for seen in (ours, stock)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    weights = [load_file(work / name / "model.safetensors") for name in ("ours", "stock")]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("cpu", "isas"),
    [
        ("Nehalem", {"portable"}),
        ("IvyBridge", {"portable"}),  # AVX and F16C, but not AVX2.
        ("Haswell", {"portable", "avx2"}),
    ],
)
def test_an_older_cpu_gets_its_own_kernels_and_the_same_bits(cpu, isas, unpacked, tmp_path):
    weight, grad = torch.randn(2, 100_003, generator=torch.Generator().manual_seed(0))
    torch.save((weight, grad), tmp_path / "inputs")
    python = [sys.executable, "-c", STEP]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(unpacked)}}
    options["env"].pop("OPENBLAS_CORETYPE", None)  # numpy would use the real CPU's instructions.
    succeed(*python, "native", **options)
    done = succeed(tool("qemu-x86_64"), "-cpu", cpu, *python, "emulated", **options)
    extension, *offered = done.stdout.splitlines()
    assert Path(extension).is_relative_to(unpacked)
    assert set(offered) == isas

    emulated = torch.load(tmp_path / "emulated")
    assert_same_bits(emulated, torch.load(tmp_path / "native"))
    weight.grad = grad
    adam = torch.optim.AdamW([weight], lr=1e-2, weight_decay=0.1)
    for _ in range(3):
        adam.step()
    torch.testing.assert_close(emulated[0], {"weight": weight, **adam.state[weight]})
