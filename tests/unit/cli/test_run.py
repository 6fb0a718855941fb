"""`fastoffload run`. A real launch costs seconds, so most stop at what torchrun would be given."""

import argparse
import ast
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from fastoffload import _cli as cli
from fastoffload._cli.run import deaths, script, torchrun
from fastoffload._cli.run import rank as _rank
from support.commands import FASTOFFLOAD, run, succeed
from support.launch import free_port

TRAIN = """
import os
os.environ["HF_HOME"] = "set-by-the-script"
import argparse, json, sys
import huggingface_hub, torch, transformers
from neighbour import STEPS

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--nproc")
given = parser.parse_args()
config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, n_positions=4, vocab_size=8)
rows = [{"input_ids": [i, 1, 2], "labels": [i, 1, 2]} for i in range(8)]
args = transformers.TrainingArguments(
    "out", max_steps=STEPS, per_device_train_batch_size=1, save_strategy="no", report_to=[]
)
trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=rows)
trainer.train()
seen = {
    "optimizer": type(trainer.optimizer).__name__,
    "world": args.world_size,
    "steps": trainer.state.global_step,
    "argv": sys.argv,
    "name": __name__,
    "file": __file__,
    "hf_home": huggingface_hub.constants.HF_HOME,
    "moments": trainer._offload.moments,
    "weights": trainer.model.lm_head.weight.tolist(),
}
with open(f"rank-{given.local_rank}.json", "w") as file:
    json.dump(seen, file)
"""

# Stands in for _rank.py where only the ending matters, without the seconds that enable() takes.
WAIT = """
import os, signal, sys, time
from fastoffload._cli.run import workers
workers.end_with_parent(signal.SIGKILL)
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
os.write(1, f"{os.environ['RANK']} {os.getpid()} {os.environ['MASTER_PORT']}\\n".encode())
time.sleep(200)
"""


def test_an_unchanged_script_trains_on_two_ranks(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(TRAIN)
    (tmp_path / "code/neighbour.py").write_text("STEPS = 2")
    command = "run --num_gpus=2 --moments 8bit code/train.py --nproc mine"
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    succeed(*FASTOFFLOAD, *command.split(), cwd=tmp_path, env=no_gpu)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first.pop("weights") == second.pop("weights")
    assert first == second
    assert first == {
        "optimizer": "OffloadOptimizer",
        "world": 2,
        "steps": 2,
        "argv": ["code/train.py", "--nproc", "mine"],
        "name": "__main__",
        "file": str(tmp_path / "code/train.py"),
        "hf_home": "set-by-the-script",
        "moments": "8bit",
    }


@pytest.fixture
def waiting(tmp_path):
    """A launcher whose two ranks are asleep, their process ids, and its port."""
    (tmp_path / "wait.py").write_text(WAIT)
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from fastoffload._cli.run.torchrun import run_here; sys.exit(run_here(2, 0, ['wait.py']))"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as launcher:
        try:
            ranks = sorted(tuple(map(int, launcher.stdout.readline().split())) for _ in range(2))
            yield launcher, [pid for _, pid, _ in ranks], ranks[0][2]
        finally:
            launcher.kill()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_sigterm_reaches_the_script_whose_exit_code_is_the_jobs(waiting):
    launcher, _, _ = waiting
    launcher.terminate()
    errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 7
    assert "exited with code 7" in errors
    assert "Traceback" not in errors


def test_ctrl_c_ends_it_as_it_ends_python(waiting):
    launcher, pids, _ = waiting
    launcher.send_signal(signal.SIGINT)
    errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in errors
    assert not any(map(is_running, pids))


def test_a_killed_rank_is_named_and_the_others_are_stopped(waiting):
    launcher, pids, _ = waiting
    os.kill(pids[1], signal.SIGKILL)
    errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 137
    assert "fastoffload run: rank 1 was killed by SIGKILL. Memory is" in errors
    assert not is_running(pids[0])


def test_it_listens_on_loopback_alone_and_leaves_no_rank_behind(waiting):
    launcher, pids, port = waiting
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()]
    listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")]
    assert listening == [f"0100007F:{port:04X}"]
    launcher.kill()
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_two_machines_meet_and_run_a_module(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "total = torch.tensor(dist.get_rank() + 1)\n"
        "dist.all_reduce(total)\n"
        "print(__name__, sys.argv[1:], int(total))\n"
        "dist.destroy_process_group()\n"
    )
    flags = f"--nnodes 2 --nproc 1 --master_addr 127.0.0.1 --master_port {free_port()}"
    command = [sys.executable, "-m", "fastoffload", "run", *flags.split()]
    options = {"cwd": tmp_path, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "text": True}
    machines = [
        subprocess.Popen(
            [*command, f"--node_rank={rank}", "-m", "job", "-m"], stdout=subprocess.PIPE, **options
        )
        for rank in range(2)
    ]
    for machine in machines:
        assert machine.communicate()[0].endswith("__main__ ['-m'] 3\n")
        assert machine.returncode == 0


@pytest.fixture
def dry_run(monkeypatch, tmp_path):
    """Returns the exit code and what would have been launched, on a machine with `gpus`."""
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()

    def start(line, gpus=4, **variables):
        calls = []
        monkeypatch.setattr(os, "environ", variables)
        listed = lambda: variables.get("CUDA_VISIBLE_DEVICES", "," * (gpus - 1))  # noqa: E731
        monkeypatch.setattr(cli.run, "_count_gpus", lambda: listed().count(",") + 1)
        for name in ("run", "run_here"):
            monkeypatch.setattr(torchrun, name, lambda *args: calls.append(args) or 0)
        code = cli.main(["run", *line.split()])
        nproc, where, command = calls[0] if calls else (None, None, [])
        return SimpleNamespace(
            code=code, nproc=nproc, where=where, words=command[1:], variables=variables
        )

    return start


@pytest.mark.parametrize(
    ("flags", "before", "nproc", "after"),
    [
        ("", None, 4, None),
        ("--num_gpus=2", None, 2, None),
        ("--nproc_per_node 3", None, 3, None),
        ("--include localhost", None, 4, "0,1,2,3"),
        ("--include localhost:3,1", None, 2, "3,1"),
        ("--exclude=localhost:0", None, 3, "1,2,3"),
        ("--include localhost:5", "4,5,6,7", 1, "5"),
        ("--exclude localhost:5", "4,5,6,7", 3, "4,6,7"),
        ("--num_gpus 2", "4,5,6,7", 2, "4,5,6,7"),
    ],
)
def test_the_gpus_are_chosen_as_deepspeed_users_expect(dry_run, flags, before, nproc, after):
    job = dry_run(f"{flags} train.py", **({"CUDA_VISIBLE_DEVICES": before} if before else {}))
    assert (job.nproc, job.variables.get("CUDA_VISIBLE_DEVICES")) == (nproc, after)


def test_the_scripts_own_choice_of_gpus_sets_the_ranks(dry_run):
    Path("train.py").write_text('import os, trl\nos.environ["CUDA_VISIBLE_DEVICES"] = "1,3"')
    assert dry_run("train.py").nproc == 2
    assert dry_run("--nproc 3 train.py").code == dry_run("--include localhost:3 train.py").code == 2


def test_cards_without_peer_access_are_told_so(dry_run, monkeypatch):
    monkeypatch.setattr("accelerate.utils.environment.get_gpu_info", lambda: (["RTX 4090"] * 2, 2))
    monkeypatch.setattr("accelerate.utils.environment.get_driver_version", lambda: "535.1")
    assert dry_run("--nproc 1 train.py").variables == {
        "NCCL_P2P_DISABLE": "1",
        "NCCL_IB_DISABLE": "1",
    }


def test_the_flags_and_the_file_of_other_launchers_are_taken(dry_run):
    Path("zero.yaml").write_text(
        "distributed_type: DEEPSPEED\nmixed_precision: bf16\nnum_processes: 2\n"
        "deepspeed_config: {zero_stage: 3, gradient_accumulation_steps: auto}"
    )
    job = dry_run(
        "--hostfile= --standalone --config_file zero.yaml --mixed_precision fp16 train.py"
    )
    assert job.nproc == 2
    assert {name: value for name, value in job.variables.items() if "ACCELERATE" in name} == {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3",
        "ACCELERATE_MIXED_PRECISION": "fp16",
    }
    assert dry_run("--nproc_per_node gpu --multi_gpu train.py").nproc == 4


@pytest.mark.slow
def test_a_command_that_starts_its_own_torchrun_trains_on_the_engine(tmp_path):
    (tmp_path / "work.py").write_text(
        "import deepspeed, os; print(deepspeed.__version__, os.environ['WORLD_SIZE'])"
    )
    command = "run --nproc=1 torchrun --nproc-per-node=3 work.py"
    done = run(*FASTOFFLOAD, *command.split(), cwd=tmp_path)
    assert done.stdout.endswith("+fastoffload 1\n") and "not the 3" in done.stderr, done.stderr


def test_all_that_follows_the_script_is_its_own(dry_run):
    job = dry_run("--master_port 29501 --no_local_rank -m pkg.train --nproc 9 -h -- --moments x")
    assert (job.nproc, job.where) == (4, 29501)
    assert " ".join(job.words) == "module no-local-rank pkg.train --nproc 9 -h -- --moments x"


def test_only_the_settings_given_reach_the_ranks(dry_run, tmp_path):
    job = dry_run("--swap-dir a:b --host-memory 80% train.py", gpus=1, FASTOFFLOAD_HOST_MEMORY="1G")
    assert job.variables == {
        "FASTOFFLOAD_SWAP_DIR": f"{tmp_path}/a:{tmp_path}/b",
        "FASTOFFLOAD_HOST_MEMORY": "80%",
    }


def test_flags_for_several_machines_go_to_torchrun(dry_run):
    job = dry_run("--num_nodes 2 --node_rank 1 --master_addr 127.0.0.1 --rdzv_id x train.py")
    assert job.where == ["--nnodes=2", "--node-rank=1", "--master-addr=127.0.0.1", "--rdzv-id=x"]
    assert job.variables["GLOO_SOCKET_IFNAME"] == "lo"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "nothing to run"),
        ("python train.py", "'python' is not a file"),
        ("--host-memory plenty train.py", "host_memory='plenty' is not a size"),
        ("--nproc 5 train.py", "only 4 can be used"),
        ("--include localhost:4 train.py", "GPU 4, which is not among the visible ones (0, 1, 2"),
        ("--include worker-1:0 train.py", "does not name GPUs of this machine"),
        ("--include 0,1 train.py", "as 'localhost:0,1' does"),
        ("--exclude localhost train.py", "leaves no GPU"),
        ("--hostfile hosts train.py", "on each machine"),
        ("--nnodes 2 train.py", "no address to meet at"),
        ("--node_rank 1 train.py", "not below --nnodes 1"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(dry_run, capsys, line, message):
    job = dry_run(line)
    assert (job.code, job.nproc) == (2, None)
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_refused():
    refused = pytest.raises(cli.FastOffloadError, match=r"already in use.*Leave it out")
    with socket.create_server(("127.0.0.1", 0)) as taken, refused:
        torchrun.run_here(1, taken.getsockname()[1], ["train.py"])


def test_only_a_parser_that_has_local_rank_is_given_it(monkeypatch):
    stock = argparse.ArgumentParser.parse_known_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", stock)  # To be restored.
    _rank._offer_local_rank("3")
    parser = argparse.ArgumentParser()
    assert vars(parser.parse_args([])) == {}
    parser.add_argument("--local-rank", type=int, default=-1)
    assert parser.parse_args([]).local_rank == 3
    assert parser.parse_args(["--local-rank", "1"]).local_rank == 1


def test_only_variables_set_before_a_library_is_imported_are_set_early():
    text = """
import os, torch.nn
os.environ["A"] = "1"
other["B"] = "2"
if False:
    os.environ["C"] = "3"
from transformers import Trainer
os.environ["D"] = "4"
"""
    assert script.leading_variables(ast.parse(text)) == {"A": "1"}


@pytest.mark.parametrize(
    ("seen", "blamed"),
    [
        ([(1, 3, 100), (0, -15, 100)], (1, 3)),
        ([(0, 1, 100), (1, -9, 100)], (1, -9)),
        ([(1, 3, 100), (0, -9, 130)], (1, 3)),
    ],
)
def test_the_rank_that_brought_the_others_down_is_blamed(seen, blamed):
    failures = {rank: SimpleNamespace(exitcode=code, timestamp=at) for rank, code, at in seen}
    assert torchrun.first_failure(failures) == blamed


@pytest.mark.parametrize(
    ("kills", "free_gib", "expected"),
    [
        (6, 40, "Memory is the likely cause: the kernel's out-of-memory killer ran"),
        (5, 1, "Memory is the likely cause: only 1.0 GiB of 64.0 GiB"),
        (5, 40, "Memory is not the likely cause: 40.0 GiB of 64.0 GiB"),
    ],
)
def test_memory_is_blamed_only_on_evidence(tmp_path, kills, free_gib, expected):
    def set_machine(kills, free_gib):
        (tmp_path / "proc").mkdir(exist_ok=True)
        (tmp_path / "proc/vmstat").write_text(f"pgfault 1\noom_kill {kills}\n")
        meminfo = f"MemTotal: {64 << 20} kB\nMemAvailable: {free_gib << 20} kB\n"
        (tmp_path / "proc/meminfo").write_text(meminfo)

    set_machine(5, 60)
    watch = deaths.MemoryWatch(str(tmp_path))
    set_machine(kills, free_gib)
    watch.sample()
    assert expected in deaths.describe_death(1, -signal.SIGKILL, watch)
    assert "--shm-size" in deaths.describe_death(1, -signal.SIGBUS, watch)
