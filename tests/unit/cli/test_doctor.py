"""`fastoffload doctor`, with stand-ins for torch, nvidia-smi and the drive."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import fastoffload
from fastoffload import _cli as cli
from fastoffload import _native, errors
from fastoffload._cli.doctor import findings as _findings
from fastoffload._cli.doctor import gpu, host, trial, trials
from fastoffload._system import pcie
from support.paths import ROOT

NO_KERNELS = """
__version__ = "2.11.0+cu130"
class cuda:
    device_count = staticmethod(lambda: 1)
def ones(*args, **kwargs):
    raise RuntimeError("CUDA error: no kernel image is available\\nand some advice")
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Returns the exit code and the findings, with that source as torch and those GPUs listed."""

    def examine(*args, torch=NO_KERNELS, gpus=""):
        (tmp_path / "torch.py").write_text(torch)
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(errors, "_reported", set())
        open_device = _native.open_device

        def open_stand_in(ordinal):
            if ordinal >= 0 and not gpus:
                raise errors.EngineError("cannot load the NVIDIA driver; install it")
            return open_device(-1)

        monkeypatch.setattr(_native, "open_device", open_stand_in)
        code = cli.main(["doctor", "--json", "--quick", *map(str, args)])
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (code == 0)
        assert all(bool(row["remedy"]) == (row["status"] != "ok") for row in report["findings"])
        return code, report["findings"]

    return examine


def blockers(findings):
    return [row for row in findings if row["status"] == "blocker"]


def test_this_machine_can_train_and_nothing_is_left_behind(tmp_path, capsys):
    assert cli.main(["doctor", "--swap-dir", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    checks = set(re.findall(r"^(?:ok|warning) +(\w+)", text, re.MULTILINE))
    assert {"cpu", "memory", "driver", "torch", "transformers", "swap", "training"} <= checks
    assert f"fastoffload {fastoffload.__version__}" in text
    assert text.endswith("Nothing blocks training.\n")
    assert list(tmp_path.iterdir()) == []


def test_every_tier_gives_the_cpus_bits(device, tmp_path):
    if device.type == "cpu":
        pytest.skip("the test above has run it")
    finding = trials.check_tiers([str(device)], tmp_path)
    assert finding.status == "ok", finding.detail


def test_one_wrong_bit_fails_the_trial(monkeypatch, capsys, tmp_path):
    def flipped(*args, real=trial._train, **settings):
        outcome = real(*args, **settings)
        assert outcome.norms.isfinite().all()
        if settings.get("swap_dir"):
            outcome.weights.view(torch.int32)[3, -1] ^= 1
        return outcome

    monkeypatch.setattr(trial, "_train", flipped)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    assert trial.main("training", "", str(tmp_path), "cpu") == 1
    stage, result = capsys.readouterr().out.splitlines()[-2:]
    assert stage.endswith("in swap")
    assert "1 of 2,097,200 weights differ" in result


@pytest.mark.slow
def test_two_ranks_exchange_and_train(device, tmp_path, monkeypatch):
    def on_one_gpu(rank, real=trials._environment):
        return real(rank) | {"NCCL_HOSTID": f"rank-{rank}"}

    monkeypatch.setattr(trials, "_environment", on_one_gpu)
    finding = trials.check_ranks([str(device)] * 2, tmp_path)
    assert finding.status == "ok", finding.detail
    assert "training gave the right values on 2 ranks" in finding.detail


@pytest.mark.parametrize(
    ("fate", "seconds", "cause"),
    [("time.sleep(600)", 1, "no answer in 1 s"), ("os.abort()", 600, "crashed with signal 6")],
)
def test_a_rank_that_hangs_or_crashes_is_a_blocker(tmp_path, monkeypatch, fate, seconds, cause):
    (tmp_path / "stuck.py").write_text(
        "import os, resource, time\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"{fate} if os.environ['RANK'] == '1' else time.sleep(600)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(trials, "_PROGRAM", "stuck")
    monkeypatch.setattr(trials, "TIMEOUT_SECONDS", seconds)
    finding = trials.check_ranks(["cpu", "cpu"], tmp_path)
    assert finding.status == "blocker"
    assert cause in finding.detail
    assert "NCCL_P2P_DISABLE" in finding.remedy


def test_a_shared_switch_a_narrow_slot_and_nvlink_are_found(tmp_path, monkeypatch):
    switch = "0000:00:01.0/0000:01:00.0"
    gpus = [f"{switch}/0000:02:08.0/0000:03:00.0", f"{switch}/0000:02:10.0/0000:04:00.0"]
    gpus += ["0000:80:01.0/0000:8a:00.0", "0000:c0:00.0"]
    odd = {"0000:80:01.0": ("8.0 GT/s PCIe", 8), "0000:c0:00.0": ("Unknown", 255)}
    (tmp_path / "bus/pci/devices").mkdir(parents=True)
    for path in gpus:
        hop = tmp_path / "devices"
        for name in path.split("/"):
            hop /= name
            hop.mkdir(parents=True, exist_ok=True)
            speed, lanes = odd.get(name, ("16.0 GT/s PCIe", 16))
            (hop / "max_link_speed").write_text(f"{speed}\n")
            (hop / "current_link_width").write_text(f"{lanes}\n")
            (hop / "max_link_width").write_text("16\n")
        (tmp_path / "bus/pci/devices" / hop.name).symlink_to(hop)
    listing = "".join(f"{i}, GPU-u{i}, 0000{path[-12:].upper()}\n" for i, path in enumerate(gpus))
    matrix = "\tGPU0\tGPU1\tGPU2\nGPU0\t X \tNV2\tSYS\nGPU1\tNV2\t X \tSYS\nGPU2\tSYS\tSYS\t X \n"
    monkeypatch.setattr(pcie, "_ask", lambda first, _: matrix if first == "topo" else listing)

    def summary(*uuids):
        found = pcie.detect(uuids, tmp_path)
        return found.slowest_link, found.gpus_per_switch, found.has_nvlink

    assert summary("u0", "u1") == ("4x16", 2, True)
    assert summary("u1", "u2") == ("3x8", 1, False)
    assert summary("u3") == (None, 1, False)
    overview, narrow, shared = gpu.check_pcie(pcie.detect(None, tmp_path))
    assert "0000:8a:00.0 has PCIe 3 x8, about 6 GB/s" in overview.detail
    assert narrow.detail == "0000:8a:00.0 has 8 of its 16 lanes"
    assert "2 GPUs share one PCIe switch" in shared.detail


def test_no_gpu_and_no_swap_are_only_warnings(doctor):
    code, findings = doctor()
    status = {row["check"]: row["status"] for row in findings}
    assert (code, status["driver"], status["swap"]) == (0, "warning", "warning")
    assert {"numa", "io_uring"} <= status.keys()


@pytest.mark.parametrize(
    ("gpus", "variant"),
    [
        ("Tesla V100-SXM2-32GB, 580.65.06, 7.0", "cu126"),
        ("NVIDIA A100, 535.104.05, 8.0", "cu126"),
        ("NVIDIA B200, 570.86, 10.0", "cu128"),
        ("NVIDIA H100, 580.65.06, 9.0", "cu130"),
        ("Tesla V100-SXM2-32GB, 470.57.02", "cu118"),
    ],
)
def test_a_torch_without_kernels_for_the_gpu_gets_its_install_command(doctor, gpus, variant):
    code, findings = doctor(gpus=gpus)
    (blocker,) = blockers(findings)
    assert code == 1
    assert "2.11.0+cu130 cannot run on GPU 0: CUDA error: no kernel image" in blocker["detail"]
    assert re.search(rf"pip install .*torch --index-url \S+/{variant}$", blocker["remedy"])
    assert "pinning" in {row["check"] for row in findings}


@pytest.mark.parametrize(
    ("torch", "cause"),
    [
        ("raise OSError('libcudnn.so.9: cannot open')", "libcudnn.so.9"),
        ("import os; os.kill(os.getpid(), 9)", "crashed with signal 9"),
        (NO_KERNELS.replace("2.11.0", "2.1.0"), "older than 2.7"),
    ],
)
def test_a_broken_torch_is_a_blocker_and_the_rest_is_still_tried(doctor, torch, cause):
    code, findings = doctor(torch=torch)
    (blocker,) = blockers(findings)
    assert (code, blocker["check"]) == (1, "torch")
    assert cause in blocker["detail"]
    assert findings[-1]["check"] == "io_uring"


def test_it_works_with_no_other_package_installed():
    # -S leaves out site-packages here, and the stand-in does so for the probe's interpreter.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "torch.py").write_text("raise ModuleNotFoundError('No module named torch')")
        Path(folder, "fastoffload").symlink_to(Path(fastoffload.__file__).parent)
        command = [sys.executable, "-S", "-m", "fastoffload", "doctor", "--json"]
        env = os.environ | {"PYTHONPATH": folder}
        done = subprocess.run(command, env=env, capture_output=True, check=False)
    assert done.returncode == 1
    found = {row["check"] for row in blockers(json.loads(done.stdout)["findings"])}
    assert found == {"torch", "transformers", "accelerate"}


def test_a_bad_directory_or_variable_is_a_blocker(doctor, tmp_path, monkeypatch):
    (blocker,) = blockers(doctor("--swap-dir", tmp_path / "no/such")[1])
    assert "cannot be made" in blocker["detail"]
    monkeypatch.setenv("FASTOFFLOAD_HOST_MEMORY", "plenty")
    (blocker,) = blockers(doctor()[1])
    assert "FASTOFFLOAD_HOST_MEMORY='plenty'" in blocker["detail"]


@pytest.mark.skipif(host._file_system(Path("/dev/shm")) != "tmpfs", reason="no tmpfs")
def test_swap_in_ram_is_a_warning(doctor):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        code, findings = doctor("--swap-dir", folder)
    assert code == 0
    assert any("is a tmpfs" in row["detail"] and row["check"] == "swap" for row in findings)


@pytest.mark.parametrize(
    ("kind", "rotational", "expected"),
    [("ext4", 0, []), ("nfs4", 0, ["network"]), ("xfs", 1, ["rotates"])],
)
def test_slow_storage_is_a_warning(tmp_path, monkeypatch, kind, rotational, expected):
    device = tmp_path.stat().st_dev
    for folder in ("dev/block", "sda/queue", "sda/sda1"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "sda/queue/rotational").write_text(f"{rotational}\n")
    (tmp_path / f"dev/block/{os.major(device)}:{os.minor(device)}").symlink_to("../../sda/sda1")
    monkeypatch.setattr(host, "_file_system", lambda path: kind)
    monkeypatch.setattr(host, "_LITTLE_DISK", 0)
    details = " ".join(row.detail for row in host.check_storage(tmp_path, tmp_path))
    assert re.findall("network|rotates", details) == expected


def test_a_fallback_of_the_core_gets_a_remedy(monkeypatch):
    monkeypatch.setattr(errors, "_reported", set())
    message = "swap uses threads, because io_uring is not available (Operation not permitted)"
    (finding,) = _findings.attempt("io_uring", lambda: errors._warn_fallbacks(message) or "works")
    assert (finding.status, finding.detail) == ("warning", message)
    assert "seccomp" in finding.remedy


def test_the_oldest_versions_are_those_that_the_package_requires():
    pyproject = (ROOT / "pyproject.toml").read_text()
    assert all(f'"{name}>={oldest}"' in pyproject for name, oldest in gpu._OLDEST.items())
