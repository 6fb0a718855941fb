"""Real conditions of shared machines and containers, each in a child process, without root.

Training goes on with the same bits and at most one warning, or stops with an error of ours.
"""

import dataclasses
import errno
import os
import resource
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import fastoffload
from fastoffload import BudgetError, ConfigError, EngineError, _native
from fastoffload._sizes import GIB, KIB, MIB
from support import CPU, Net, adamw, assert_same_bits, batches, budget, tiny_gpt2, train, weights_of
from support.checkpoints import make_trainer, state_of, whole_state
from support.conditions import (
    Mounts,
    Refused,
    deny,
    drop_privileges,
    fill,
    in_child,
    open_directory,
)

IO_URING = ["io_uring_setup", "io_uring_enter", "io_uring_register"]
NUMA = ["mbind", "set_mempolicy", "get_mempolicy"]
IN_RAM = "is a tmpfs"


@pytest.fixture
def folder():
    with open_directory() as path:
        yield path


@contextmanager
def fallbacks():
    fastoffload.errors._reported.clear()
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(w.message) for w in caught if w.category is fastoffload.FallbackWarning]


def prepared(swap, seed=0, placement="all-swap", **settings):
    model = Net(depth=1, seed=seed)
    config = budget(placement, model, CPU, swap, torch.bfloat16)
    config = dataclasses.replace(config, **settings)
    return fastoffload.prepare(model, adamw(model), config, dtype=torch.bfloat16, device=CPU)


def run(pair, saved, midway=lambda: None):
    """Steps, a save, a step that a load undoes, and more steps. Returns all the state."""
    data = batches(4, CPU)
    train(*pair, data[:2])
    midway()
    fastoffload.save_checkpoint(saved, *pair)
    train(*pair, data[:1])
    fastoffload.load_checkpoint(saved, *pair)
    train(*pair, data[2:])
    return whole_state(*pair)


class Calm:
    """The job before any condition. It also makes every import while this user still can."""

    def __init__(self, folder, seed=0):
        with fallbacks() as self.fallbacks:
            self.state = run(prepared(folder, seed), folder / f"calm-{seed}")

    @contextmanager
    def warns(self, *about):
        """Once for each of `about`, and of nothing else that this machine does not lack."""
        with fallbacks() as found:
            yield
        for words in about:
            assert sum(words in line for line in found) == 1, (words, found)
        usual = {line.partition(" '")[0] for line in self.fallbacks}
        others = [line for line in found if not any(words in line for words in about)]
        # Unlike root, a user may lock only so much memory.
        assert not [w for w in others if w.partition(" '")[0] not in usual and "ulimit" not in w]


def without_io_uring(folder, calm):
    deny(IO_URING)
    with pytest.raises(EngineError, match=r"io_uring is not available.*'threads'"):
        prepared(folder, io_backend="io_uring")
    return folder, ["swap uses threads"]


def without_numa_calls(folder, calm):
    deny(NUMA)
    return folder, ["NUMA"]


def with_64_kib_to_lock(folder, calm):
    if any("swap uses threads" in line for line in calm.fallbacks):
        raise Refused("only io_uring locks memory without a GPU, and it is not available here")
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 * KIB, 64 * KIB))
    return folder, ["io_uring"]


def without_direct_io(folder, calm):
    about = ["ramfs' refuses O_DIRECT", "checkpoint's file system refuses", "cannot preallocate"]
    return Mounts().disk(folder / "ramfs", "ramfs"), about


def on_one_cpu(folder, calm):
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    return folder, []


def under_an_awkward_name(folder, calm):
    path = folder / os.fsdecode("a b:ç 日本 %s".encode() + b"\xff\xfe")
    path.mkdir()
    path.chmod(0o777)
    return path, []


def under_most_at_once(folder, calm):
    place, about = without_direct_io(under_an_awkward_name(folder, calm)[0], calm)
    for condition in (without_io_uring, without_numa_calls, on_one_cpu):
        about += condition(folder, calm)[1]
    return place, about


def trains_as_ever(folder, condition):
    calm = Calm(folder)
    place, about = condition(folder, calm)
    drop_privileges()
    with calm.warns(*about):
        assert_same_bits(run(prepared(place), place / "saved"), calm.state)
    assert set(os.listdir(place)) - {"calm-0"} == {"saved"}


@pytest.mark.parametrize(
    "condition",
    [
        under_most_at_once,
        with_64_kib_to_lock,
        pytest.param(without_io_uring, marks=pytest.mark.slow),
        pytest.param(without_numa_calls, marks=pytest.mark.slow),
        pytest.param(without_direct_io, marks=pytest.mark.slow),
        pytest.param(on_one_cpu, marks=pytest.mark.slow),
        pytest.param(under_an_awkward_name, marks=pytest.mark.slow),
    ],
)
def test_training_goes_on_with_the_same_bits(condition, folder):
    in_child(trains_as_ever, folder, condition)


def schedules_its_workers(folder, denied):
    """Returns their policies and nice values."""
    calm = Calm(folder)
    os.nice(3)
    deny(denied)
    drop_privileges()
    others = set(os.listdir("/proc/self/task"))
    with calm.warns():
        pair = prepared(folder, threads=1)
        assert_same_bits(run(pair, folder / "saved"), calm.state)
    return [
        (os.sched_getscheduler(int(task)), os.getpriority(os.PRIO_PROCESS, int(task)) - os.nice(0))
        for task in set(os.listdir("/proc/self/task")) - others
        if Path("/proc/self/task", task, "comm").read_text() == "fo-worker\n"
    ]


@pytest.mark.parametrize(
    ("denied", "policy"),
    [
        pytest.param([], os.SCHED_BATCH, marks=pytest.mark.slow),
        (["sched_setattr"], os.SCHED_BATCH),
        (["sched_setattr", "sched_setscheduler"], os.SCHED_OTHER),
    ],
)
def test_workers_give_way_where_they_may_and_keep_the_jobs_nice_value(denied, policy, folder):
    assert in_child(schedules_its_workers, folder, denied) == [(policy, 0)]


def meets_bad_directories(folder):
    calm, mounts = Calm(folder), Mounts()
    turned = mounts.disk(folder / "turned")
    config = budget("all-swap", Net(depth=1), CPU, turned)
    mounts.make_read_only(turned)
    drop_privileges()
    closed = folder / os.fsdecode(b"closed \xff")
    closed.mkdir(0o500)
    missing = folder / "no" / "parent", "/no' does not exist. Check"
    for path, named in [missing, (turned, "not writable. Choose")]:
        with pytest.raises(ConfigError, match=f"{path}.*{named}"):
            prepared(path)
    model = Net(depth=1)
    with pytest.raises(EngineError, match=f"{turned}.*Read-only.*choose a writable"):
        fastoffload.prepare(model, adamw(model), config, device=CPU)
    assert_same_bits(weights_of(model), weights_of(Net(depth=1)))

    pair = prepared(folder / "swap")
    assert_same_bits(run(pair, folder / "saved", (folder / "swap").rmdir), calm.state)
    with pytest.raises(EngineError, match=f"{turned}.*Read-only.*save elsewhere"):
        fastoffload.save_checkpoint(turned / "saved", *pair)
    if not os.access(closed, os.W_OK):  # The owner of a user namespace is let through.
        with pytest.raises(ConfigError, match="not writable"):
            prepared(closed)
        with pytest.raises(EngineError, match=r"closed.*permissions"):
            fastoffload.save_checkpoint(closed / "saved", *pair)


def test_a_directory_that_is_missing_or_read_only_is_named_and_one_deleted_is_not_missed(folder):
    in_child(meets_bad_directories, folder)


def shares_the_directory(folder, seed):
    calm = Calm(folder, seed)
    drop_privileges()

    def meet():
        (folder / f"midway-{seed}").touch()
        deadline = time.monotonic() + 120
        while not (folder / f"midway-{1 - seed}").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with calm.warns():
        pair = prepared(folder / "swap", seed)
        assert_same_bits(run(pair, folder / f"saved-{seed}", meet), calm.state)


def test_two_jobs_share_a_swap_directory(folder):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda seed: in_child(shares_the_directory, folder, seed), (0, 1)))
    assert os.listdir(folder / "swap") == []


def meets_a_full_disk(folder, can_preallocate):
    calm, about = Calm(folder), [IN_RAM]
    disk = Mounts().disk(folder / "small", nbytes=4 * MIB)
    spilling = fastoffload.Config(swap_dir=disk, host_memory=0)
    with fastoffload.loading(spilling):
        Net(vocabulary=1000)
    if not can_preallocate:  # As NFS 3 and many FUSE file systems.
        deny(["fallocate"], errno.EOPNOTSUPP)
        about.append("cannot preallocate")
    drop_privileges()

    filler = fill(disk, leaving=64 * KIB)
    with pytest.raises(BudgetError, match=f"{disk}.*Free some"), fastoffload.loading(spilling):
        Net(vocabulary=1000)
    with pytest.raises(BudgetError, match=f"{disk}.*free some space"):
        prepared(disk)
    filler.unlink()

    def and_fill(*args):
        swap = open_swap(*args)
        fill(disk)
        return swap

    # At the worst moment: the weights have yet to move in, and the moments to be written.
    open_swap, _native.open_swap = _native.open_swap, and_fill
    with calm.warns(*about):
        assert_same_bits(run(prepared(disk), folder / "saved"), calm.state)


@pytest.mark.parametrize("can_preallocate", [True, False])
def test_a_full_disk_stops_a_job_that_is_starting_and_not_one_that_has(can_preallocate, folder):
    in_child(meets_a_full_disk, folder, can_preallocate)


def starts_under_a_limit(folder, limit, value):
    Calm(folder)
    drop_privileges()
    resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))
    with pytest.raises(fastoffload.FastOffloadError) as refusal:
        prepared(folder / "limited")
    return str(refusal.value)


@pytest.mark.parametrize(
    ("limit", "value", "flag"),
    [
        (resource.RLIMIT_FSIZE, 4 * KIB, "f"),
        (resource.RLIMIT_NOFILE, 3, "n"),
        (resource.RLIMIT_NPROC, 1, "u"),
    ],
)
def test_a_limit_that_stops_the_start_is_named(limit, value, flag, folder):
    assert f"ulimit -{flag}" in in_child(starts_under_a_limit, folder, limit, value)


def test_a_thread_of_python_that_cannot_start_is_explained(folder, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("threading.Thread.start", refuse)
    with pytest.raises(EngineError, match=r"Cannot start a thread for .*ulimit -u"):
        prepared(folder)


def is_refused_its_own_blocks(folder):
    """As on a full copy-on-write file system, where space that was reserved does not help."""
    calm, data = Calm(folder), batches(4, CPU)
    drop_privileges()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for backend in ("auto", "threads"):
        pair = prepared(folder / "swap", io_backend=backend)
        train(*pair, data[:2])
        fastoffload.save_checkpoint(folder / "saved", *pair)
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 * KIB, limits[1]))
        with pytest.raises(EngineError, match=f"{folder / 'swap'}.*free space.*last checkpoint"):
            train(*pair, data[2:])
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        with pytest.raises(EngineError):
            fastoffload.save_checkpoint(folder / "saved", *pair)
        pair = prepared(folder / "swap", seed=1)
        fastoffload.load_checkpoint(folder / "saved", *pair)
        train(*pair, data[2:])
        assert_same_bits(whole_state(*pair), calm.state)


def test_a_write_that_fails_mid_step_names_the_directory_and_the_checkpoint_resumes(folder):
    in_child(is_refused_its_own_blocks, folder)


def saves_on_ever_more_room(folder):
    disk = Mounts().disk(folder / "out", nbytes=MIB)
    model = tiny_gpt2(n_layer=1, n_embd=4, n_head=1)
    trainer = make_trainer(model, folder, "ram", bf16=True, max_steps=2, save_total_limit=1)
    trainer.train()
    expected, refusals = state_of(trainer), 0
    trainer.state.global_step = 3
    while True:  # So that each of the checkpoint's files is in its turn the one that does not fit.
        fill(disk, leaving=refusals * resource.getpagesize())
        try:
            trainer._save_checkpoint(trainer.model, None)
            break
        except fastoffload.FastOffloadError as error:
            assert str(disk) in str(error) and "Free some space" in str(error)
        refusals += 1
        assert sorted(os.listdir(disk)) == ["checkpoint-2", "filler"]
        if refusals % 8 == 0:
            fastoffload.load_checkpoint(disk / "checkpoint-2", trainer.model, trainer.optimizer)
    assert refusals > 16
    assert sorted(os.listdir(disk)) == ["checkpoint-3", "filler"]
    fastoffload.load_checkpoint(disk / "checkpoint-3", trainer.model, trainer.optimizer)
    assert_same_bits(state_of(trainer), expected)


def test_a_disk_that_fills_at_any_page_of_trainers_save_keeps_the_last_checkpoint(folder):
    in_child(saves_on_ever_more_room, folder)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def slurm_files(version, mount, used):
    """1 GiB and one CPU for the job, and no limit on the step and the task that are in it."""
    task = "slurm/uid_7/job_9/step_0/task_0"
    job = Path(task).parents[1]
    if version == 2:
        return {
            "cgroup": f"0::/{task}",
            "mountinfo": f"30 22 0:26 / {mount} rw - cgroup2 cgroup2 rw",
            f"{task}/memory.max": "max",
            f"{task}/cpu.max": "max 100000",
            f"{job}/memory.max": GIB,
            f"{job}/memory.current": used + 100 * MIB,
            f"{job}/memory.stat": f"active_file {40 * MIB}\ninactive_file {60 * MIB}",
            f"{job}/cpu.max": "100000 100000",
        }
    mounts = [f"31 22 0:27 / {mount}/{c} rw - cgroup cgroup rw,{c}" for c in ("memory", "cpu")]
    return {
        "cgroup": f"4:memory:/{task}\n3:cpu:/{task}",
        "mountinfo": "\n".join(mounts),
        f"memory/{task}/memory.limit_in_bytes": 9223372036854771712,
        f"cpu/{task}/cpu.cfs_quota_us": -1,
        f"memory/{job}/memory.limit_in_bytes": GIB,
        f"memory/{job}/memory.usage_in_bytes": used + 100 * MIB,
        f"memory/{job}/memory.stat": f"total_inactive_file {100 * MIB}",
        f"cpu/{job}/cpu.cfs_quota_us": 100000,
        f"cpu/{job}/cpu.cfs_period_us": 100000,
    }


def runs_under_slurm(folder, version):
    calm, mounts, tree = Calm(folder), Mounts(), folder / "cgroups"
    room, to_spare = 400 * KIB, GIB // 8
    write_files(tree, slurm_files(version, tree, used=GIB - to_spare - room))
    for name in ("cgroup", "mountinfo"):
        mounts.cover(Path(f"/proc/{os.getpid()}/{name}"), tree / name)
    drop_privileges()
    most = room + sum(param.nbytes for param in Net(depth=1).parameters())  # It gives those up.

    assert _native.cpu_count(_native.detect_topology()) == 1
    with pytest.raises(BudgetError, match=rf"needs .* \({most:,} bytes\) is available.*swap_dir"):
        prepared(None, placement="ram")
    with torch.device("meta"):
        large = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(16)))
    config = fastoffload.Config(host_memory="2GiB", gpu_memory="16MiB")
    with pytest.raises(BudgetError, match=r"host_memory=2\.0 GiB, but only \d+\.\d MiB is free"):
        fastoffload.prepare(large.to_empty(device=CPU), adamw(large), config, device=CPU)
    with calm.warns():
        pair = prepared(folder, host_memory="auto")
        assert_same_bits(run(pair, folder / "saved"), calm.state)
    assert pair[1].stats()["host_bytes"] <= most
    assert pair[1].stats()["swap_bytes"] > 0


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_under_slurms_cgroups_a_job_spills_or_is_refused_with_both_sizes(version, folder):
    in_child(runs_under_slurm, folder, version)


@pytest.mark.parametrize(
    ("group", "mount", "files"),
    [
        pytest.param(
            "4:memory:/slurm/job_9/step_0",
            "/slurm/job_9/step_0 /cg ro - cgroup cgroup rw,memory",
            {"cg/memory.stat": f"cache 0\nhierarchical_memory_limit {GIB}"},
            id="a container's mount hides the job",
        ),
        pytest.param(
            "0::/a b/job",
            r"/a\040b /c\040g rw - cgroup2 cgroup2 rw",
            {"c g/job/memory.max": GIB},
            id="spaces",
        ),
        pytest.param(
            "0::/job_90",
            "/job_9 /cg rw - cgroup2 cgroup2 rw",
            {"cg/memory.max": GIB, "cg0/memory.max": MIB},
            id="a name that begins with another",
        ),
    ],
)
def test_a_limit_is_found_however_it_is_mounted(group, mount, files, tmp_path):
    machine = {
        "proc/meminfo": f"MemTotal: {256 << 20} kB\nMemAvailable: {200 << 20} kB",
        "proc/self/cgroup": group,
        "proc/self/mountinfo": f"30 22 0:26 {mount}",
    }
    write_files(tmp_path, machine | files)
    assert _native.read_limits(str(tmp_path))[:2] == (GIB, GIB)
