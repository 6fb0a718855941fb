"""kill -9, of a two-rank Trainer job or of one rank, at any moment from its start to its end."""

import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

import fastoffload
from fastoffload._ranks import connection
from fastoffload._ranks.world import Ranks
from fastoffload._system import orphans
from support import CPU, Net, arguments, assert_same_bits, tiny_gpt2, token_dataset
from support.checkpoints import state_of
from support.launch import HANG_SECONDS, Job, sessions, until
from support.paths import TESTS
from support.ranks import shared_budget

# In /dev/shm: LLVM's OpenMP leaves one, as may a DataLoader that is killed while making one.
OF_LIBRARIES = ("__KMP_", "torch_", "sem.mp-")
STOP_SECONDS = 30
STEPS = 6


class Diary(transformers.TrainerCallback):
    """Rank 0 notes each phase as it begins, so that a kill can aim at one on any machine."""

    def __init__(self, path):
        self._path = path

    def note(self, phase):
        if dist.get_rank() == 0:
            with self._path.open("a") as file:
                print(phase, time.monotonic(), file=file)

    def on_step_begin(self, *_, **__):
        self.note("step")

    def on_step_end(self, args, state, control, **_):
        if control.should_save:
            self.note("save")

    def on_save(self, *_, **__):
        self.note("saved")


def phases(folder):
    with suppress(FileNotFoundError):
        lines = (folder / "diary").read_text().split("\n")[:-1]
        return [(name, float(start)) for name, start in map(str.split, lines)]
    return []


def job(folder):
    """As a script that a scheduler starts again and again. GPT-2 has dropout."""
    os.environ["TMPDIR"] = str(folder)
    out, diary = folder / "out", Diary(folder / "diary")
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    args = arguments(out, CPU, max_steps=STEPS, dataloader_num_workers=1, **saving)
    diary.note("start")
    model = tiny_gpt2(n_layer=2)
    config = shared_budget("all-swap", model, CPU, folder / "swap")
    # Two epochs, and whole ones: resumed from the last step within one, Trainer takes one more.
    data = token_dataset(rows=2 * STEPS)
    trainer = fastoffload.Trainer(model, args, train_dataset=data, offload=config)
    trainer.add_callback(diary)
    trainer.train(resume_from_checkpoint=any(out.glob("checkpoint-*")))
    diary.note("end")
    assert trainer.optimizer.stats()["swap_bytes"]
    (folder / f"state-{dist.get_rank()}").write_bytes(pickle.dumps(state_of(trainer)))
    return trainer


def final_state(folder):
    return [pickle.loads((folder / f"state-{rank}").read_bytes()) for rank in (0, 1)]


def run_to_the_end(folder):
    with Job(job, 2, folder) as ranks:
        for rank in (0, 1):
            code, errors = ranks.end_of(rank)
            assert code == 0, errors
    return final_state(folder)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return run_to_the_end(folder), phases(folder)


def held_files():
    """The path and the inode of all that this user's processes have open or mapped."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            rows = (row.split(maxsplit=5) for row in (process / "maps").read_text().splitlines())
            found |= {(row[5], int(row[4])) for row in rows if len(row) == 6}
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    found.add((os.readlink(descriptor), 0))
    return found


def assert_nothing_is_left(pids, folder, shared_before):
    """A memfd has no name, so it goes with the last of the processes."""
    until(lambda: not sessions(pids), "the job's processes to end", STOP_SECONDS)
    assert list((folder / "swap").glob("*")) == []
    assert [path for path, _ in held_files() if path.startswith(str(folder))] == []

    def unowned():  # Other tests have theirs open.
        with suppress(FileNotFoundError):
            new = [each for each in os.scandir("/dev/shm") if each.name not in shared_before]
            new = [each for each in new if not each.name.startswith(OF_LIBRARIES)]
            held = {inode for _, inode in held_files()} if new else ()
            return [each.name for each in new if each.inode() not in held]

    until(lambda: unowned() == [], "/dev/shm to be as it was", STOP_SECONDS)


def reach(folder, index, delay, is_running):
    until(lambda: len(phases(folder)) > index or not is_running(), "the moment")
    time.sleep(delay)


def choose_moment(chance, timeline, kind):
    index = chance.choice([i for i, (name, _) in enumerate(timeline[:-1]) if name == kind])
    return index, chance.uniform(0, timeline[index + 1][1] - timeline[index][1])


def kill(pid, *, with_workers=False):
    with suppress(ProcessLookupError):
        (os.killpg if with_workers else os.kill)(pid, signal.SIGKILL)


VICTIMS = ([1], [0], [0, 1])
KINDS = ("save", "start", "step", "save", "step")
QUICK_SEEDS = (1, 8)  # Rank 0 during start-up, and the whole job during a save.


@pytest.mark.parametrize(
    "seed",
    [pytest.param(s, marks=[] if s in QUICK_SEEDS else pytest.mark.slow) for s in range(50)],
)
def test_a_kill_leaves_nothing_and_the_job_resumes_to_the_same_bits(
    seed, unbroken, tmp_path, record_property
):
    expected, timeline = unbroken
    victims, shared_before = VICTIMS[seed % len(VICTIMS)], set(os.listdir("/dev/shm"))
    moment = choose_moment(random.Random(seed), timeline, KINDS[seed % len(KINDS)])
    with Job(job, 2, tmp_path) as ranks:
        reach(tmp_path, *moment, lambda: ranks.is_running(0))
        for rank in victims:
            kill(ranks.pids[rank], with_workers=len(victims) == 2)
        killed_at, phase = time.monotonic(), phases(tmp_path)[-1][0]
        for rank in {0, 1} - set(victims):
            code, errors = ranks.end_of(rank, STOP_SECONDS)
            record_property("stop_seconds", time.monotonic() - killed_at)
            if code or not (tmp_path / f"state-{rank}").exists():  # Or it needed no more of it.
                last = errors.strip().splitlines()[-1]
                assert code == 1, errors
                assert last.startswith("fastoffload.errors.EngineError: "), errors
                assert "resume from the last checkpoint" in last, errors
        assert_nothing_is_left(ranks.pids, tmp_path, shared_before)
    record_property("phase", phase)
    assert_same_bits(run_to_the_end(tmp_path), expected)
    assert not list((tmp_path / "out").glob("_*"))


def dies_before_it_connects():
    if dist.get_rank():
        time.sleep(0.2)
        kill(os.getpid())
    connection._GRACE_SECONDS = 0
    fastoffload.prepare(Net(depth=1), None, device=CPU)


def dies_and_leaves_a_child_with_its_sockets():
    ranks = Ranks.current()
    if ranks.rank:
        if os.fork():
            kill(os.getpid())
        time.sleep(10 * STOP_SECONDS)
    connection._GRACE_SECONDS = 0
    ranks.receive(torch.empty(1), 1)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (dies_before_it_connects, "rank 1 has closed its connection"),
        (dies_and_leaves_a_child_with_its_sockets, "the process of rank 1 has ended"),
    ],
)
def test_a_death_that_gloo_would_not_notice_stops_the_other_rank(script, cause):
    with Job(script, 2) as ranks:
        code, errors = ranks.end_of(0, STOP_SECONDS)
    assert code == 1
    assert cause in errors.splitlines()[-1]


def dies_as_it_forks_a_worker(folder):
    """torch's worker looks up its parent when it starts, and then watches the wrong one."""
    rank = os.getpid()

    def in_the_worker():
        kill(rank)
        until(lambda: os.getppid() != rank, "the rank to end")

    if dist.get_rank() == 0:
        os.register_at_fork(after_in_child=in_the_worker)
    job(folder)


def test_a_worker_that_starts_as_an_orphan_does_not_keep_the_other_rank_waiting(tmp_path):
    shared_before = set(os.listdir("/dev/shm"))
    with Job(dies_as_it_forks_a_worker, 2, tmp_path) as ranks:
        code, errors = ranks.end_of(1, STOP_SECONDS)
        assert code == 1
        assert "lost the other ranks while in a collective of torch" in errors.splitlines()[-1]
        assert_nothing_is_left(ranks.pids, tmp_path, shared_before)


def dies_with_batches_unread(folder):
    """torch's worker then waits for ever to write them into a full pipe."""
    model = tiny_gpt2(n_layer=2)
    config = shared_budget("all-swap", model, CPU, folder / "swap")
    prepared = fastoffload.prepare(model, torch.optim.AdamW(model.parameters()), config, device=CPU)
    batches = iter(DataLoader([bytes(1 << 20)] * 8, num_workers=2))
    next(batches)
    kill(os.getpid())
    return prepared


def test_workers_with_batches_unread_do_not_keep_the_swap_of_a_killed_job(tmp_path):
    shared_before = set(os.listdir("/dev/shm"))
    with Job(dies_with_batches_unread, 1, tmp_path) as ranks:
        code, errors = ranks.end_of(0, STOP_SECONDS)
        assert code == -signal.SIGKILL, errors
        assert_nothing_is_left(ranks.pids, tmp_path, shared_before)


def dies_with_a_child_that_is_no_daemon(folder):
    parent = os.getpid()

    def outlive():
        until(lambda: os.getppid() != parent, "the parent to end")
        time.sleep(4 * orphans._LOOK_SECONDS)
        (folder / "outlived").touch()

    fastoffload.prepare(Net(depth=1), None, device=CPU)
    multiprocessing.Process(target=outlive).start()
    kill(parent)


def test_a_child_that_is_no_daemon_outlives_a_killed_job(tmp_path):
    with Job(dies_with_a_child_that_is_no_daemon, 1, tmp_path):
        until((tmp_path / "outlived").exists, "the child to finish", STOP_SECONDS)


LOADS_AT_IMPORT = """
import sys
from torch.utils.data import DataLoader
import fastoffload
with fastoffload.loading():
    pass
if __name__ == "__main__":
    print(*map(int, DataLoader(range(3), num_workers=1, multiprocessing_context=sys.argv[1])))
"""


@pytest.mark.parametrize(
    "method", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_the_worker_of_a_living_job_is_not_taken_for_an_orphan(method, tmp_path):
    (tmp_path / "load.py").write_text(LOADS_AT_IMPORT)
    command = [sys.executable, str(tmp_path / "load.py"), method]
    assert subprocess.check_output(command, text=True, timeout=HANG_SECONDS) == "0 1 2\n"


SCRIPT = f"""
import pathlib, sys
sys.path[:0] = {[str(TESTS), str(Path(__file__).parent)]!r}
import test_kills
test_kills.job(pathlib.Path(sys.argv[1]))
"""


def children_of(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, path.read_text().split())
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "kind"), [("launcher", "start"), ("launcher", "save"), ("rank", "step")]
)
def test_a_kill_under_the_launcher_leaves_nothing(victim, kind, unbroken, tmp_path):
    expected, timeline = unbroken
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "fastoffload", "run", "--nproc=2", "train.py", str(tmp_path)]
    options = {"cwd": tmp_path, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    shared_before = set(os.listdir("/dev/shm"))
    moment = choose_moment(random.Random(kind), timeline, kind)
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, **options) as launcher,
    ):
        try:
            reach(tmp_path, *moment, lambda: launcher.poll() is None)
            pids = children_of(launcher.pid)
            assert len(pids) == 2, (tmp_path / "log").read_text()
            kill(launcher.pid if victim == "launcher" else max(pids))
            assert launcher.wait(STOP_SECONDS) == (-9 if victim == "launcher" else 137)
        finally:
            launcher.kill()
    assert victim == "launcher" or "was killed by SIGKILL" in (tmp_path / "log").read_text()
    assert_nothing_is_left(pids, tmp_path, shared_before)
    assert_same_bits(run_to_the_end(tmp_path), expected)
