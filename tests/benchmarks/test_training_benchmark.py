"""The training benchmark: its lower bound, its clock, its RAM cap, and tiny runs of the whole."""

import importlib.util
import json
import sys

import pytest
import torch

pytest.importorskip("transformers", "5", reason="the benchmark's models need transformers 5")

from bench.training import memory, model, supervisor
from bench.training.__main__ import main
from bench.training.clock import MOST_SKIPPED_STEPS, StepClock
from bench.training.jobs import GIB, Job
from bench.training.lower_bound import lower_bound
from bench.training.record import Record

from support.paths import ROOT

GB, MIB = 10**9, 1 << 20
RATES = {"ram": 100, "h2d": 50, "d2h": 50, "both": 80, "swap": 2}


@pytest.mark.parametrize(
    ("shape", "published"),
    [
        ("opt-2.7b", 2_651_596_800),
        ("opt-13b", 12_853_473_280),
        ("opt-30b", 29_974_540_288),
        ("llama-3.1-8b", 8_030_261_248),
        ("qwen3-30b-a3b", 30_532_122_624),
    ],
)
def test_shapes_have_the_published_parameter_counts(shape, published):
    with torch.device("meta"):
        assert model.build_empty(Job(model=shape)).num_parameters() == published


@pytest.mark.parametrize(
    ("ram", "gpu", "changes", "expected"),
    [
        # 3 GB go up and 2 down. 14 - 9 - 1 are read from swap and written.
        (9, 1, {}, {"PCIe": 5 / 80, "update": 0.1 + 0.24, "swap": 4}),
        (14, 2, {}, {"PCIe": 4 / 80, "update": 0.1 + 0.22, "swap": 0}),
        (14, 8, {}, {"PCIe": 2 / 80, "update": 0.1 + 0.1, "swap": 0}),  # 6 are read, 4 written.
        (1, 14, {}, {"PCIe": 0, "update": 0.1, "swap": 0}),
        (14, 2, {"clip": 0}, {"PCIe": 4 / 80, "update": 0.22, "swap": 0}),
        # 2 GB of new weights go up, and twice the 1 that the GPUs cannot keep.
        (9, 0.5, {"ranks": 2, "evaluate": True}, {"PCIe": 4 / 50, "update": 0.34, "swap": 4}),
        (7, 2, {"settings": {"moments": "8bit"}}, {"PCIe": 4 / 80, "update": 0.20125, "swap": 0}),
    ],
)
def test_the_lower_bound_of_a_billion_parameters(ram, gpu, changes, expected):
    """`ram` and `gpu` are the GB that remain of the caps beside 1 GB for compute alone."""
    job = Job(ram_cap=(ram + 1) * GB / GIB, gpu_cap=(gpu + 1) * GB / GIB, **changes)
    alone = Record(parameters=GB, activation_nbytes=GB, backward_seconds=0.1, gpus=["one"])
    alone.steps = [{"seconds": 0.15}]
    compute = supervisor.Result(job=job, ranks=[alone], ram_by_phase={"train": GB})
    assert lower_bound(job, compute, RATES) == pytest.approx({"compute": 0.15} | expected, abs=1e-9)


def test_rounds_pool_their_steps_and_keep_a_failure():
    def round_of(*seconds, error=None):
        steps = [{"seconds": each} for each in seconds]
        return supervisor.Result(job=Job(), ranks=[Record(steps=steps)], error=error)

    pooled = round_of(5).after(round_of(1, 2, error="it failed").after(None))
    assert (pooled.each_step(), pooled.median(), pooled.error) == ([1, 2, 5], 2, "it failed")


def test_the_clock_counts_only_applied_steps_and_wants_no_untimed_update(tmp_path):
    clock = StepClock(Job(warmup=1, steps=2), "test", tmp_path / "record")
    skips = False, True, False, True, False, False
    wishes = [clock.end_backward(torch.ones(()), skipped=skipped) for skipped in skips]
    assert wishes == [True] * 5 + [False]
    assert len(Record.read(tmp_path / "record").steps) == 2


def test_the_clock_gives_up_on_endless_overflow(tmp_path):
    clock = StepClock(Job(), "test", tmp_path / "record")
    with pytest.raises(RuntimeError, match="overflowed"):
        for _ in range(MOST_SKIPPED_STEPS + 2):
            clock.end_backward(torch.ones(()), skipped=True)


@pytest.fixture
def two_ranks_of(monkeypatch, tmp_path):
    """Supervises a script. Other programs move MemAvailable by more than it does."""
    monkeypatch.setattr(memory, "_used_nbytes", lambda: 0)

    def run(script, cap):
        command = [sys.executable, "-c", f"import mmap, os, sys, time; {script}"]
        monkeypatch.setattr(supervisor, "_RANK_COMMAND", command)
        return supervisor.supervise("test", Job(ranks=2, ram_cap=cap / GIB), str(tmp_path))

    return run


def test_the_ram_cap_counts_all_ranks(two_ranks_of):
    result = two_ranks_of("held = b'x' * (100 << 20); time.sleep(60)", 180 * MIB)
    assert result.error == "passed 0.2 GiB of RAM in the phase 'start'"
    assert result.peak_ram_nbytes > 180 * MIB


def test_the_ram_cap_counts_shared_pages_once(two_ranks_of, tmp_path):
    (tmp_path / "shared").write_bytes(bytes(100 * MIB))
    script = f"""file = open({str(tmp_path / "shared")!r}, "r+b")
held = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE); time.sleep(1)"""
    result = two_ranks_of(script, 180 * MIB)
    assert result.error is None
    assert result.peak_ram_nbytes > 100 * MIB


def test_the_ram_cap_also_holds_memory_that_no_process_shows(two_ranks_of, monkeypatch):
    readings = iter([GIB, GIB, 3 * GIB])
    monkeypatch.setattr(memory, "_used_nbytes", lambda: next(readings))
    result = two_ranks_of("time.sleep(60)", GIB)
    assert "passed 1.0 GiB" in result.error
    assert result.peak_ram_nbytes == 2 * GIB


def test_a_failed_rank_ends_the_job(two_ranks_of):
    result = two_ranks_of("sys.exit(3) if os.environ['RANK'] == '1' else time.sleep(600)", GIB)
    assert result.error == "rank 1 ended with status 3"


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("13b-16gib", "--set swap_dir=DIR"),
        ("fits --set thread=2", "threads"),
        ("fits --systems fastoffload:threads=none", "is not a count"),
        ("fits --systems zero1", "zero2"),
        ("fits --steps 0", "1 or more"),
        ("fits --rounds 0", "1 or more"),
        ("fits --sequence 4096", "2048 positions"),
        ("fits --json /no/such.json", "No such file"),
        ("reference --ranks 2", "--systems"),
        ("reference --dtype fp16", "--dtype bf16"),
        ("glm --systems stock", "--systems fastoffload"),
        ("glm --layers 2", "none of --layers"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, remedy, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert remedy in capsys.readouterr().err.splitlines()[-1]


@pytest.fixture
def run_tiny(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)

    def run(job, flags="", shape="opt-tiny"):
        path = tmp_path / "out.json"
        tiny = f"--model {shape} --sequence 16 --learning-rate 1e-3 --warmup 1 --steps 1"
        assert main([job, *tiny.split(), *flags.split(), f"--json={path}"]) == 0
        return {
            label: supervisor.Result(**fields | {"ranks": [Record(**r) for r in fields["ranks"]]})
            for label, fields in json.loads(path.read_text())["systems"].items()
        }

    return run


@pytest.mark.slow
def test_fastoffload_trains_from_the_weights_of_compute_and_is_set_against_it(run_tiny, capsys):
    results = run_tiny("accumulate", "--accumulate 2 --systems compute fastoffload")
    compute, ours = results.values()
    assert ours.losses[0] == pytest.approx(compute.losses[0], abs=2e-3)
    assert ours.losses[0] > ours.losses[1] > ours.losses[2]
    assert f"{ours.median() / compute.median():.2f}x the time of compute" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("baseline", ["stock", "fsdp2", "zero2", "zero3", "reflow"])
def test_a_baseline_has_fastoffloads_losses(baseline, run_tiny):
    if baseline not in ("stock", "fsdp2") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    if baseline == "reflow" and not model.GPUS:
        pytest.skip("Reflow needs CUDA events")
    ours, theirs = run_tiny(
        "accumulate", f"--accumulate 2 --systems fastoffload {baseline}"
    ).values()
    assert ours.losses == pytest.approx(theirs.losses, abs=3e-3)


@pytest.mark.slow
def test_two_ranks_with_evaluation_follow_stock_ddp(run_tiny, tmp_path):
    flags = f"--systems fastoffload stock --set swap_dir={tmp_path} --lower-bound"
    compute, ours, stock = run_tiny("13b-80gib", flags).values()
    assert ours.losses == pytest.approx(stock.losses, abs=2e-3)
    assert ours.losses[0] == pytest.approx(compute.losses[0], abs=2e-3)
    assert ours.lower_bound.keys() == {"compute", "PCIe", "update", "swap"}


@pytest.mark.slow
def test_loaded_and_drawn_weights_train_alike_on_two_ranks(run_tiny, tmp_path):
    loaded = run_tiny("13b-56gib")["fastoffload"]
    drawn = run_tiny("13b-16gib", f"--set swap_dir={tmp_path}")["fastoffload"]
    assert loaded.losses == drawn.losses == sorted(set(drawn.losses), reverse=True)
    assert loaded.median("reduced_bytes") > 0


@pytest.mark.slow
@pytest.mark.parametrize("job", ["whisper", "glm", "flan-t5"])
def test_an_example_is_timed(job, run_tiny):
    result = run_tiny(job, "--batch 1", f"{job.replace('-', '_')}-tiny")["fastoffload"]
    assert len(result.each_step()) == 1
    assert result.losses[-1] < result.losses[0]
