"""The training benchmark: its floor, its budget, its limits, and a tiny run of the whole."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from bench.training import budget, ceilings, cli  # noqa: E402
from bench.training.clock import MAX_SKIPPED_STEPS, StepClock  # noqa: E402
from bench.training.floor import Rates, step_floor  # noqa: E402
from bench.training.job import Budget, Job  # noqa: E402
from bench.training.shapes import SHAPES  # noqa: E402
from bench.training.sizes import GIB, MIB  # noqa: E402
from bench.training.supervisor import Result, supervise  # noqa: E402

GB = 10**9
RATES = Rates(ram=100, h2d=50, d2h=50, both=80, swap=2)
JOB = Job(
    model="opt-13b",
    dtype="fp16",
    batch=1,
    sequence=1024,
    loop="trainer",
    warmup=1,
    steps=2,
    learning_rate=1e-6,
    clip=1.0,
    loss_scale=4096.0,
    seed=0,
)


def floor_of_a_billion(ram_room, gpu_room, rates=RATES):
    return step_floor(
        parameters=GB,
        ram_room=ram_room,
        gpu_room=gpu_room,
        compute_seconds=0.15,
        backward_seconds=0.1,
        rates=rates,
    )


def succeeded(ram_bytes=GIB, **facts):
    facts = {"activation_bytes": 2 * GIB, "backward_seconds": 0.5} | facts
    steps = [{"kind": "measured", "seconds": 0.7, "loss": 11.0}]
    return Result(peak_pss_bytes=ram_bytes, steps=steps, facts=facts)


def test_shapes_have_the_published_parameter_counts():
    assert SHAPES["opt-125m"].parameters == 125_239_296
    assert SHAPES["opt-2.7b"].parameters == 2_651_596_800
    assert SHAPES["opt-13b"].parameters == 12_853_473_280


def test_floor_is_the_swap_term_when_state_does_not_fit():
    floor = floor_of_a_billion(ram_room=9 * GB, gpu_room=GB)
    assert floor.swap_bytes == 8 * GB  # 14 - 9 - 1, read and written.
    assert floor.terms == pytest.approx(
        {"compute": 0.15, "link": 5 / 80, "swap": 4.0, "backward_and_update": 0.1 + 0.26}
    )
    assert floor.seconds == pytest.approx(4.0)


def test_floor_is_backward_plus_update_when_state_fits():
    floor = floor_of_a_billion(ram_room=13 * GB, gpu_room=GB)
    assert floor.swap_bytes == 0
    assert floor.seconds == pytest.approx(0.36)


@pytest.mark.parametrize(
    ("gpu_room", "h2d", "d2h"),
    [(-1, 4, 2), (1, 3, 2), (2, 2, 2), (8, 1, 1), (14, 0, 0), (99, 0, 0)],
)
def test_link_bytes_fall_with_room_on_the_gpu(gpu_room, h2d, d2h):
    floor = floor_of_a_billion(ram_room=14 * GB, gpu_room=gpu_room * GB)
    assert (floor.h2d_bytes, floor.d2h_bytes) == (h2d * GB, d2h * GB)


def test_a_term_without_its_ceiling_is_missing_rather_than_zero():
    floor = floor_of_a_billion(GB, GB, ceilings.rates([]))
    assert floor.terms == {"compute": 0.15, "link": None, "swap": None, "backward_and_update": None}


def test_rates_add_up_nodes_and_take_the_faster_way_to_use_the_disk():
    rows = [
        {"benchmark": "ram", "node": 0, "pattern": "read", "gb_per_s": 500},
        {"benchmark": "ram", "node": 0, "pattern": "read-modify-write", "gb_per_s": 60},
        {"benchmark": "ram", "node": 1, "pattern": "read-modify-write", "gb_per_s": 40},
        {"benchmark": "link", "direction": "h2d", "gb_per_s": 50},
        {"benchmark": "swap", "pattern": "read", "gb_per_s": 6},
        {"benchmark": "swap", "pattern": "write", "gb_per_s": 2},
        {"benchmark": "swap", "pattern": "mixed", "gb_per_s": 2.5},
    ]
    assert ceilings.rates(rows) == Rates(
        ram=100, h2d=50, d2h=None, both=None, swap=pytest.approx(3)
    )


def test_budget_comes_from_the_earlier_runs_unless_it_is_given():
    compute, zero2 = succeeded(ram_bytes=2 * GIB), succeeded(gpu_allocated_bytes=8 * GIB)
    derived = budget.derive(Budget(), 116 * GIB, compute, zero2)
    assert derived.gpu_memory == 8 * GIB
    assert 113 * GIB < derived.host_memory < 114 * GIB
    assert 2 * GIB < derived.activation_memory < 3.5 * GIB

    given = Budget(host_memory=1, gpu_memory=3, activation_memory=2)
    assert budget.derive(given, 116 * GIB, compute, zero2) == given
    with pytest.raises(ValueError, match="--host-memory"):
        budget.derive(Budget(), 116 * GIB, None, None)


def test_running_out_of_gpu_memory_is_retried_once_and_both_floors_are_saved(monkeypatch, tmp_path):
    tried = []

    def run_system(system, job, given, **limits):
        if system == "compute":
            return succeeded()
        tried.append(given.activation_memory)
        return Result(error="exited with status 1", facts={"gpu_out_of_memory": True})

    monkeypatch.setattr(cli, "run_system", run_system)
    path = tmp_path / "out.json"
    assert cli.main(["13b", "--no-ceilings", f"--swap-dir={tmp_path}", f"--json={path}"]) == 1
    assert tried == [tried[0], 2 * tried[0]]
    floors = json.loads(path.read_text())["floors"]
    assert floors["strict"]["swap_bytes"] == 2 * (14 * JOB.shape.parameters - 148 * GIB)
    assert floors["net"]["swap_bytes"] == floors["strict"]["swap_bytes"] + 2 * 3 * GIB


class Loss:
    def item(self):
        return 1.0


def test_clock_counts_only_applied_steps_and_wants_no_untimed_update():
    events = []
    clock = StepClock(JOB, lambda event, facts: events.append((event, facts)))
    updates = [False, True, False, True, True]
    while clock.end_backward(Loss()):
        clock.end_update(applied=updates.pop(0))
    kinds = [facts["kind"] for event, facts in events if event == "step"]
    assert kinds == ["skipped", "warm-up", "skipped", "measured", "measured"]


def test_clock_gives_up_on_endless_overflow():
    clock = StepClock(JOB, lambda event, facts: None)
    with pytest.raises(RuntimeError, match="--loss-scale"):
        for _ in range(MAX_SKIPPED_STEPS + 2):
            clock.end_backward(Loss())
            clock.end_update(applied=False)


def run_script(script, *, ram_cap=None, timeout=60):
    return supervise("test", [sys.executable, "-c", script], ram_cap=ram_cap, timeout=timeout)


@pytest.fixture
def quiet_machine(monkeypatch):
    """Other programs move MemAvailable by more than these small jobs do."""
    monkeypatch.setattr("bench.training.memory._used_bytes", lambda: 0)


def test_ram_cap_counts_every_process_of_the_job(quiet_machine):
    script = "import os, time; os.fork(); held = b'x' * (150 << 20); time.sleep(60)"
    result = run_script(script, ram_cap=250 * MIB)
    assert "passed the RAM cap" in result.error
    assert result.peak_pss_bytes > 250 * MIB


def test_ram_cap_counts_shared_pages_once(quiet_machine):
    script = "import os, time; held = b'x' * (150 << 20); os.fork(); time.sleep(60)"
    result = run_script(script, ram_cap=250 * MIB, timeout=2)
    assert "timed out" in result.error
    assert 150 * MIB < result.peak_pss_bytes < 200 * MIB


def test_ram_cap_also_holds_memory_that_pss_does_not_show(monkeypatch):
    monkeypatch.setattr("bench.training.supervisor.settled_used_bytes", lambda: GIB)
    monkeypatch.setattr("bench.training.memory._used_bytes", lambda: 3 * GIB)
    result = run_script("import time; time.sleep(60)", ram_cap=GIB)
    assert "passed the RAM cap" in result.error
    assert result.peak_available_fall_bytes == 2 * GIB


def test_a_failed_job_is_reported_with_the_end_of_its_output():
    result = run_script("raise SystemExit('no such device')")
    assert (result.error, result.error_tail) == ("exited with status 1", ["no such device"])


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["13b"], "--swap-dir"),
        (["reference", "--dtype=fp16"], "--dtype bf16"),
        (["reference", "--steps=0"], "--steps"),
        (["reference", "--ram-cap=lots"], "--ram-cap"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, remedy, capsys):
    with pytest.raises(SystemExit):
        cli.parse(arguments)
    assert remedy in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("loop", ["manual", "trainer"])
def test_fastoffload_trains_a_tiny_model_from_the_same_weights_as_compute(loop, tmp_path):
    path = tmp_path / "out.json"
    arguments = [
        *("reference", "--systems", "compute", "fastoffload", f"--loop={loop}", f"--json={path}"),
        *("--model=opt-tiny", "--batch=2", "--sequence=32", "--learning-rate=1e-3"),
        *("--warmup=1", "--steps=2", f"--swap-dir={tmp_path}"),
        *("--ceiling-seconds=0.02", "--ceiling-swap-size=16MiB"),
        *(["--no-ceilings"] if loop == "trainer" else []),
    ]
    command = [sys.executable, "-m", "bench.training", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "random weights" in done.stdout

    summary = json.loads(path.read_text())
    compute, ours = summary["systems"]["compute"], summary["systems"]["fastoffload"]
    assert [step["kind"] for step in ours["steps"]] == ["warm-up", "measured", "measured"]
    losses = [ours["facts"]["first_loss"], *(step["loss"] for step in ours["steps"])]
    assert losses[0] == pytest.approx(compute["facts"]["first_loss"], abs=2e-3)
    assert losses == sorted(set(losses), reverse=True)
    if loop == "manual":
        assert all(summary["ceilings"]["gb_per_s"].values()), summary["notes"]
