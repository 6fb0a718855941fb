"""The training benchmark: its floor, its budget, its limits, and a tiny run of the whole."""

import dataclasses
import importlib.metadata
import importlib.util
import itertools
import json
import subprocess
import sys

import pytest
from bench.training import budget, ceilings, chart, cli, suite, targets
from bench.training.clock import MAX_SKIPPED_STEPS, StepClock
from bench.training.floor import Rates, step_floor
from bench.training.job import Budget, Job
from bench.training.preloader import Preloader
from bench.training.progress import Result
from bench.training.shapes import SHAPES
from bench.training.sizes import GIB, MIB
from bench.training.supervisor import supervise

from fastoffload._planning import layout, planner
from support.paths import ROOT

needs_transformers_5 = pytest.mark.skipif(
    importlib.metadata.version("transformers").startswith("4."),
    reason="the benchmark's models need transformers 5",
)

GB = 10**9
RATES = Rates(ram=100, h2d=50, d2h=50, both=80, swap=2, reduction=4)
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


def floor_of_a_billion(ram_room, gpu_room, rates=RATES, **job):
    return step_floor(
        parameters=GB,
        ram_room=ram_room,
        gpu_room=gpu_room,
        compute_seconds=0.15,
        backward_seconds=0.1,
        rates=rates,
        **job,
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


def test_floor_of_two_ranks_has_room_on_both_gpus_and_a_term_for_the_reduction():
    floor = floor_of_a_billion(ram_room=9 * GB, gpu_room=GB, ranks=2, passes=3)
    assert floor.swap_bytes == 6 * GB  # 14 - 9 - 2 x 1, read and written.
    assert floor.h2d_bytes == 8 * GB  # To each: 2 of new weights, and twice the 1 it cannot keep.
    assert floor.terms["link"] == pytest.approx(8 / 50)
    assert floor.terms["reduction"] == pytest.approx(2 / 4)
    own_links = floor_of_a_billion(ram_room=9 * GB, gpu_room=GB, ranks=2, passes=3, links=2)
    assert own_links.terms["link"] == pytest.approx(4 / 50)


def test_floor_with_8_bit_moments_swaps_nothing_and_can_be_the_reduction():
    floor = floor_of_a_billion(ram_room=5 * GB, gpu_room=2 * GB, ranks=2, moments="8bit")
    assert floor.swap_bytes == 0
    assert floor.terms["backward_and_update"] == pytest.approx(0.1 + 0.14125)
    assert floor.seconds == floor.terms["reduction"]


def test_floor_updates_in_ram_only_what_the_gpu_cannot_hold():
    floor = floor_of_a_billion(ram_room=14 * GB, gpu_room=8 * GB)  # Half of the state.
    assert floor.terms["backward_and_update"] == pytest.approx(0.1 + 0.13)


def test_floor_swaps_what_the_job_asks_to_have_on_disk():
    assert floor_of_a_billion(14 * GB, GB, least_swapped=10 * GB).swap_bytes == 20 * GB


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
    assert budget.derive(Budget(), 56 * GIB, compute, None, 4 * GIB).host_memory == 52 * GIB


@pytest.mark.parametrize("moments", ["fp32", "8bit"])
def test_the_disk_jobs_budget_makes_the_planner_swap_the_state_and_no_more(moments, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16))
    job = dataclasses.replace(JOB, model="opt-1.3b", moments=moments)
    given = budget.with_state_on_disk(Budget(), job, succeeded())
    width = 2048
    layer = [width**2] * 4 + [4 * width**2] * 2 + [4 * width] + [width] * 9
    blocks = [[50272 * width], [2050 * width], [width] * 2, *[layer] * 24]
    specs = [
        layout.TensorSpec(count, 2, block, True, True, moments == "8bit")
        for block, counts in enumerate(blocks)
        for count in counts
    ]
    assert sum(spec.count for spec in specs) == job.shape.parameters
    room = given.gpu_memory - given.activation_memory
    plan = planner.make_plan(specs, planner.Budget(room, given.host_memory, True, 8 * MIB, 15))

    def share(tier, *arrays):
        return plan.stored_nbytes(tier, *arrays) / sum(s.nbytes(a) for s in specs for a in arrays)

    assert share(layout.Tier.SWAP, *layout.STATE) > 0.999
    assert share(layout.Tier.DEVICE, layout.Array.WEIGHT) == 1
    assert share(layout.Tier.HOST, layout.Array.GRAD) > 0.99


@pytest.fixture
def stand_ins(monkeypatch):
    """Systems that take set times and memory. It lists what each was given."""
    calls = []
    seconds = {"compute": 0.25, "fastoffload": 1.0, "fastoffload-8bit": 0.5}

    def run_system(system, job, given, *, preloader, **limits):
        calls.append((system, job, given))
        ours = system.startswith("fastoffload")
        result = succeeded(GIB if system == "compute" else 30 * GIB if ours else 60 * GIB)
        step = {"kind": "measured", "seconds": seconds.get(system, 3.0), "loss": 11.0}
        result.steps = [step | {"h2d_bytes": 100}] * job.steps
        if job.then_accumulate:
            result.steps.append(step | {"kind": "later", "seconds": 10.0, "h2d_bytes": 80})
        result.facts["gpu_allocated_bytes"] = 9 * GIB if system == "fastoffload-8bit" else 8 * GIB
        result.first_step_seconds, result.preloaded = 20.0 if ours else 50.0, bool(preloader)
        if ours:
            result.ranks = [{"homes": {"gpu_bytes": 26 * GIB, "host_bytes": 0, "swap_bytes": 0}}]
        return result

    monkeypatch.setattr(cli, "run_system", run_system)
    monkeypatch.setattr(Preloader, "shared", lambda environment: "a preloader")
    return calls


def run_suite(folder, *arguments):
    status = suite.main([str(folder), *arguments, "--no-ceilings"])
    paths = [path for path in sorted(folder.glob("*.json")) if path.stem != "ceilings"]
    summaries = [json.loads(path.read_text()) for path in paths]
    return status, {(f.job, f.moments, f.what): f for f in targets.figures(summaries)}


def test_the_suite_holds_both_moments_to_the_peer_and_judges_each_figure(stand_ins, tmp_path):
    flags = ["--set", "threads=3", "--set", "activation_memory=3GiB"]
    status, figures = run_suite(tmp_path, f"--swap-dir={tmp_path}", "--", *flags)
    assert status == 0
    assert [system for system, *_ in stand_ins].count("compute") == 4  # The 1.3B jobs share one.
    for (_, job, given), moments in zip(stand_ins[2:4], ["fp32", "8bit"], strict=True):
        assert (job.moments, given.gpu_memory, given.swap_dir) == (moments, 8 * GIB, None)
        assert 58 * GIB < given.host_memory < 59 * GIB
        assert (given.settings["threads"], given.activation_memory) == ("3", 3 * GIB)

    scale = SHAPES["opt-1.3b"].parameters / SHAPES["opt-13b"].parameters
    expected = {
        ("reference-trainer", "fp32", "speed over zero2's"): (3, True),
        ("reference-trainer", "fp32", "start to first step over zero2's"): (0.4, True),
        ("reference-trainer", "8bit", "RAM or GPU memory over zero2's"): (9 / 8, False),
        ("accumulate", "8bit", "link bytes of 8 micro-batches over one's"): (1.25, False),
        ("disk", "8bit", "speed over zero3-disk's"): (6, True),
        ("disk", "8bit", "bytes in swap over the optimizer's"): (0, False),
        ("large", "8bit", "step over its floor"): (2, False),
        ("large", "8bit", "tokens/s over compute alone's, 32 micro-batches"): (0.8, False),
        ("scaling", "8bit", "step per parameter, opt-13b over opt-1.3b"): (scale, True),
        ("fits", "fp32", "speed over stock's"): (3, True),
    }
    for key, (value, is_met) in expected.items():
        assert (figures[key].value, figures[key].is_met) == (pytest.approx(value), is_met), key
    assert ("reference-trainer", "8bit", "start to first step over zero2's") not in figures


def test_fastoffload_is_run_again_alone_against_a_saved_peer(stand_ins, tmp_path):
    _, before = run_suite(tmp_path / "first", "accumulate", "--")
    stand_ins.clear()
    _, after = run_suite(tmp_path / "again", "accumulate", f"--peers={tmp_path / 'first'}", "--")
    assert [system for system, *_ in stand_ins] == ["fastoffload", "fastoffload-8bit"]
    assert after == before
    with pytest.raises(SystemExit, match="batch=1, not 2"):
        cli.main(["accumulate", "--batch=2", f"--peer={tmp_path / 'first' / 'accumulate.json'}"])


def test_failures_lose_no_other_figure(stand_ins, monkeypatch, tmp_path):
    working = cli.run_system

    def run_system(system, job, given, **limits):
        if job.model == "opt-1.3b":
            raise OSError("No space left on device")
        result = working(system, job, given, **limits)
        if system == "zero2" or job.then_accumulate:
            result.error, result.steps = "exited", result.measured_steps * (system != "zero2")
        return result

    monkeypatch.setattr(cli, "run_system", run_system)
    status, figures = run_suite(tmp_path, "fits", "reference-trainer", "large", "--")
    assert status == 1
    assert stand_ins[2][2].gpu_memory == int(8.2 * GIB)
    assert figures["reference-trainer", "fp32", "seconds a step"].value == 1
    assert figures["large", "8bit", "step over its floor"].value == 2


def test_nothing_starts_after_the_deadline(stand_ins, tmp_path):
    assert run_suite(tmp_path, "fits", "--deadline=0", "--") == (1, {})
    assert stand_ins == []


def test_the_chart_draws_the_jobs_that_have_a_peer(stand_ins, tmp_path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    run_suite(tmp_path, "reference-trainer", "large", "--")
    chart.main([*map(str, tmp_path.glob("*.json")), f"--output={tmp_path / 'speed.png'}"])
    assert [bar.get_width() for bar in pyplot.gca().patches] == [3, 6]
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_a_later_row_reuses_the_ceilings_and_the_compute_run_of_its_job(monkeypatch, tmp_path):
    ran = []

    def run_system(system, job, given, **limits):
        ran.append(system)
        return succeeded(reduction_gb_per_s={"reduce": 2.0, "reduce_scatter": 3.0})

    def run_ceiling(arguments):
        ran.append(arguments[0])
        return [{"benchmark": "link", "direction": "h2d", "gb_per_s": 50}]

    monkeypatch.setattr(cli, "run_system", run_system)
    monkeypatch.setattr(ceilings, "_run", run_ceiling)
    path = tmp_path / "out.json"
    flags = ["--systems=compute", f"--ceilings={tmp_path / 'kept.json'}", f"--json={path}"]
    for row in (["b"], ["a", f"--swap-dir={tmp_path}"], ["c", f"--swap-dir={tmp_path}"]):
        assert cli.main(row + flags) == 0
    assert ran == ["ram", "link", "adam", "compute", "swap", "compute"]
    reduction = json.loads(path.read_text())["floors"]["net"]["terms"]["reduction"]
    assert reduction == pytest.approx(2 * JOB.shape.parameters / (3 * GB))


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


def test_clock_goes_on_to_later_steps_of_another_length():
    events, lengths = [], []
    job = dataclasses.replace(JOB, then_accumulate=32, then_steps=2)
    clock = StepClock(job, lambda event, facts: events.append((event, facts)))
    while clock.end_backward(Loss()):
        lengths.append(clock.micro_batches)
    kinds = [facts["kind"] for event, facts in events if event == "step"]
    assert kinds == ["warm-up", "measured", "measured", "later", "later"]
    assert lengths == [1, 1, 1, 32, 32]


def test_clock_gives_up_on_endless_overflow():
    clock = StepClock(JOB, lambda event, facts: None)
    with pytest.raises(RuntimeError, match="--loss-scale"):
        for _ in range(MAX_SKIPPED_STEPS + 2):
            clock.end_backward(Loss())
            clock.end_update(applied=False)


def run_script(script, *, ram_cap=None, timeout=60, **options):
    command = [sys.executable, "-c", script]
    return supervise("test", command, ram_cap=ram_cap, timeout=timeout, **options)


RANK_SCRIPT = """
import faulthandler, json, os, signal, sys, time
faulthandler.register(signal.SIGUSR1)
rank = int(os.environ.get("RANK", 0))
def emit(event, **facts):
    os.write(int(sys.argv[1]), json.dumps([event, facts]).encode() + b"\\n")
def wait_for_ever():
    time.sleep(60)
"""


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


def test_memory_that_is_mapped_twice_during_the_steps_counts_once(quiet_machine, monkeypatch):
    monkeypatch.setattr("bench.training.memory.meminfo", lambda: {"Mapped": 0})
    script = """
import mmap
shared = mmap.mmap(-1, 150 << 20)
if os.fork():
    emit("ready")
time.sleep(1)
for page in range(0, len(shared), 4096):
    shared[page] = 1
wait_for_ever()
"""
    result = run_script(RANK_SCRIPT + script, timeout=3)
    assert 150 * MIB < result.peak_pss_bytes < 200 * MIB


def test_ram_cap_counts_all_ranks_and_names_the_phase(quiet_machine):
    script = "emit('phase', phase='save'); time.sleep(1); held = b'x' * (150 << 20); time.sleep(60)"
    result = run_script(RANK_SCRIPT + script, ram_cap=250 * MIB, ranks=2)
    assert "passed the RAM cap in phase save" in result.error
    assert result.peak_phase == "save"


def test_ranks_steps_are_merged_and_handed_over_as_they_come():
    script = """
emit("step", kind="measured", seconds=1 + rank, loss=3 + rank, reduced_bytes=5)
emit("note", stats={"rank": rank})
time.sleep(1)
emit("done")
"""
    seen = []
    result = run_script(RANK_SCRIPT + script, ranks=2, on_news=lambda r: seen.append(r.error))
    assert result.error is None
    assert result.steps == [{"kind": "measured", "seconds": 2, "loss": 3.5, "reduced_bytes": 10}]
    assert result.ranks == [{"stats": {"rank": 0}}, {"stats": {"rank": 1}}]
    assert set(seen) == {"unfinished"}


def test_a_failed_rank_ends_the_job_and_the_others_say_where_they_were():
    script = "time.sleep(1); sys.exit('no such device') if rank else wait_for_ever()"
    result = run_script(RANK_SCRIPT + script, ranks=2)
    assert result.error == "rank 1 exited with status 1"
    assert "1: no such device" in result.error_tail
    assert any(line.startswith("0:") and "wait_for_ever" in line for line in result.error_tail)


def test_a_job_that_hangs_is_ended_with_its_stack(monkeypatch):
    monkeypatch.setattr("bench.training.activity._traffic", dict)
    result = run_script(RANK_SCRIPT + "wait_for_ever()", idle_timeout=1)
    assert "no sign of work" in result.error
    assert any("wait_for_ever" in line for line in result.error_tail)


def test_a_job_that_only_keeps_the_disk_busy_is_left_running(monkeypatch):
    totals = itertools.count(step=GIB)
    monkeypatch.setattr("bench.training.activity._traffic", lambda: {"read": next(totals)})
    assert run_script(RANK_SCRIPT + "time.sleep(1); emit('done')", idle_timeout=0.3).error is None


def test_a_failed_job_is_reported_with_the_end_of_its_output():
    result = run_script("raise SystemExit('no such device')")
    assert (result.error, result.error_tail) == ("exited with status 1", ["no such device"])


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["13b"], "--swap-dir"),
        (["c"], "--swap-dir"),
        (["disk"], "--swap-dir"),
        (["reference", "--accumulate=2"], "--loop trainer"),
        (["fits", "--set=thread=2"], "threads"),
        (["fits", "--set=threads=none"], "is not a count"),
        (["fits", "--timeline=/no/such"], "not a directory"),
        (["reference", "--ranks=2"], "--systems"),
        (["reference", "--save"], "--loop trainer"),
        (["b", "--compare=/no/such.json"], "--json file"),
        (["reference", "--dtype=fp16"], "--dtype bf16"),
        (["reference", "--steps=0"], "--steps"),
        (["reference", "--ram-cap=lots"], "--ram-cap"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, remedy, capsys):
    with pytest.raises(SystemExit):
        cli.parse(arguments)
    assert remedy in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
@needs_transformers_5
def test_fastoffload_trains_a_tiny_model_from_the_same_weights_as_compute(tmp_path):
    path = tmp_path / "out.json"
    arguments = [
        *("reference", "--systems", "compute", "fastoffload", f"--json={path}"),
        *("--model=opt-tiny", "--batch=2", "--sequence=32", "--learning-rate=1e-3"),
        *("--warmup=1", "--steps=2", f"--swap-dir={tmp_path}"),
        *("--ceiling-seconds=0.02", "--ceiling-swap-size=16MiB"),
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
    missing = [name for name, rate in summary["ceilings"]["gb_per_s"].items() if not rate]
    assert missing == ["reduction"], summary["notes"]


def run_tiny_suite(folder, *jobs):
    flags = ["--model=opt-tiny", "--sequence=16", "--learning-rate=1e-3", "--no-ceilings"]
    flags += ["--warmup=1", "--steps=2", "--cold", f"--timeline={folder}"]
    command = [sys.executable, "-m", "bench.training.suite", folder, *jobs]
    command += [f"--swap-dir={folder}", "--", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    names = (job.split()[0] for job in jobs)
    return [json.loads((folder / f"{name}.json").read_text())["systems"] for name in names]


@needs_transformers_5
def test_preloaded_systems_accumulate_and_swap_under_trainer(tmp_path):
    accumulate, disk = run_tiny_suite(
        tmp_path,
        "accumulate --accumulate 3 --systems compute fastoffload stock --set micro_batch_group=1 "
        "--gpu-memory 512KiB",
        "disk --systems compute fastoffload-8bit",
    )
    ours, stock = accumulate["fastoffload"], accumulate["stock"]
    assert [step["kind"] for step in ours["steps"]][2:] == ["measured", "later", "later"]
    assert ours["losses"][:4] == pytest.approx(stock["losses"], abs=3e-3)
    assert ours["losses"][0] == pytest.approx(accumulate["compute"]["losses"][0], abs=2e-3)
    assert ours["link_bytes_per_step"] > 2 * ours["later"]["link_bytes_per_step"]
    assert ours["preloaded"]
    assert 0 < ours["first_step_seconds"] < ours["wall_seconds"]
    assert ours["facts"]["timeline"][0].startswith("Steps 3 to 4")
    assert disk["fastoffload-8bit"]["swap_bytes_per_step"] > 0


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
@needs_transformers_5
def test_deepspeed_under_trainer_has_fastoffloads_losses(tmp_path):
    for systems in run_tiny_suite(tmp_path, "reference-trainer", "accumulate", "disk"):
        peer = systems["fastoffload"]["peer"]
        assert systems[peer["system"]]["facts"]["optimizers"][1] == "DeepSpeedCPUAdam"
        assert len(systems[peer["system"]]["losses"]) == 3
        assert peer["loss_gap"] < 3e-3


def run_row(row, path, *flags):
    tiny = ["--model=opt-tiny", "--sequence=32", "--learning-rate=1e-3", "--no-ceilings"]
    # Other programs may keep a small machine so busy that importing torch looks like a hang.
    limits = ["--process-memory=2GiB", "--idle-timeout=0"]
    assert cli.main([row, *tiny, *limits, f"--json={path}", *flags]) == 0
    return json.loads(path.read_text())["systems"]


@pytest.mark.slow
@needs_transformers_5
def test_row_b_loads_trains_and_saves_on_two_ranks(tmp_path):
    ours = run_row("b", tmp_path / "b.json", "--systems=fastoffload")["fastoffload"]
    assert len(ours["losses"]) == 3
    assert ours["losses"] == sorted(set(ours["losses"]), reverse=True)
    assert [own["stats"]["swap_bytes"] for own in ours["ranks"]] == [0, 0]
    assert ours["reduced_bytes_per_step"] >= 2 * SHAPES["opt-tiny"].parameters
    assert ours["facts"]["saved_bytes"] >= 2 * SHAPES["opt-tiny"].parameters


@pytest.mark.slow
@needs_transformers_5
def test_row_a_follows_stock_ddp(tmp_path):
    flags = [
        f"--swap-dir={tmp_path}",
        "--systems",
        "compute",
        "fastoffload",
        "stock",
    ]
    systems = run_row("a", tmp_path / "a.json", *flags)
    ours = systems["fastoffload"]
    assert ours["losses"] == pytest.approx(systems["stock"]["losses"], abs=2e-3)
    assert ours["losses"][0] == pytest.approx(systems["compute"]["losses"][0], abs=2e-3)
    assert ours["facts"]["eval_losses"] == pytest.approx(ours["losses"][1:], abs=1e-3)


@pytest.mark.slow
@needs_transformers_5
def test_row_c_from_drawn_weights_has_the_losses_of_row_b_from_its_checkpoint(tmp_path):
    run_row("b", tmp_path / "b.json", "--systems=fastoffload")
    flags = ["--no-load", f"--swap-dir={tmp_path}", f"--compare={tmp_path / 'b.json'}"]
    ours = run_row("c", tmp_path / "c.json", "--systems=fastoffload", *flags)["fastoffload"]
    assert ours["loss_gaps"] == [0, 0, 0]
