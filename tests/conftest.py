import gc
import multiprocessing.process
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch

import fastoffload

# So that cuBLAS gives the same bits on every run. It must be set before the first CUDA call.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the CPUs.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    yield torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
    if request.param == "cuda":
        gc.collect()  # An engine that lingers holds its cap on GPU memory.


@pytest.fixture
def heeding_ctrl_c():
    """A shell starts a background job with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _default_settings():
    """transformers and Lightning leave variables set, and Lightning a process group."""
    with mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("FASTOFFLOAD_")]:
            del os.environ[name]
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if "fastoffload._frontends.patches" in sys.modules:
        fastoffload.disable()


@pytest.fixture(autouse=True)
def _skip_at_a_subprocess(request, monkeypatch):
    if not request.config.getoption("--no-subprocesses"):
        return
    popen = subprocess.Popen.__init__

    def skip(*_):
        pytest.skip("it starts a process")

    def popen_unless_python(self, args, *rest, **options):  # Libraries ask uname and the like.
        if sys.executable in args:
            skip()
        popen(self, args, *rest, **options)

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", skip)
    monkeypatch.setattr(subprocess.Popen, "__init__", popen_unless_python)


def pytest_addoption(parser):
    parser.addoption(
        "--no-subprocesses", action="store_true", help="skip tests that start a Python process"
    )


@pytest.fixture(scope="module", autouse=True)
def _imports_out_of_the_collectors_way():
    """Trainer and prepare() collect garbage, which would walk all that has been imported."""
    gc.collect()
    gc.freeze()
