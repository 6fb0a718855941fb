"""Exit with work in flight, and objects that were left half built."""

import gc
import itertools
import math
import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fastoffload
from support import CPU, Net, adamw, assert_same_bits, batches, budget, offload, train
from support import ranks as rank_support
from support.features import spill_activations
from support.launch import Job, until
from support.mishaps import InterruptAt, ends_quietly, ignores_late_scopes, run_out_of_memory

pytestmark = ignores_late_scopes


def ends_with_work_in_flight(swap_dir):
    make = rank_support.offload if dist.is_initialized() else offload
    kept = []
    for placement in ("all-swap", "ram"):
        model, optimizer = make(Net(width=256, depth=2), CPU, swap_dir, placement)
        kept.append((model, optimizer, model(*batches(1, CPU))))  # Its fetches are in flight.
        model(*batches(1, CPU)).backward()
    for _, optimizer, _ in kept:
        optimizer.step()
    return kept


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_exit_is_clean_with_an_update_in_flight(ranks, tmp_path):
    with Job(ends_with_work_in_flight, ranks, tmp_path) as job:
        ends_quietly(job, *range(ranks))
    assert os.listdir(tmp_path) == []


def resources():
    gc.collect()
    until(lambda: all(each.name != "fo-trim" for each in threading.enumerate()), "the trimmer")
    held = Path("/proc/self/maps").read_text().count("(deleted)")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), held


def drops_half_built_engines(swap_dir, stride):
    def attempt(nth):
        model = Net(width=16, depth=1)
        config, chance = budget("part-swap", model, CPU, swap_dir), InterruptAt(nth)
        with suppress(KeyboardInterrupt), chance:
            fastoffload.prepare(model, adamw(model), config, device=CPU)
        return model, chance.left < 0

    attempt(10**9)
    torch.ones((), requires_grad=True).backward()  # Autograd starts a thread for each GPU.
    expected, before = dict(Net(width=16, depth=1).named_parameters()), resources()
    for nth in itertools.count(0, stride):
        model, failed = attempt(nth)
        # It is still the user's model, and can be prepared again.
        config = budget("ram", model, CPU, swap_dir)
        model, optimizer = fastoffload.prepare(model, adamw(model), config, device=CPU)
        assert_same_bits(dict(model.named_parameters()), expected)
        train(model, optimizer, batches(1, CPU))
        assert all(not torch.equal(p, expected[name]) for name, p in model.named_parameters()), nth
        if not failed:
            break
    del model, optimizer
    until(lambda: resources() == before, f"{before} descriptors, threads and mappings", 10)
    return attempt(nth * 3 // 4)


@pytest.mark.parametrize("stride", [331, pytest.param(7, marks=pytest.mark.slow)])
def test_a_prepare_that_fails_part_way_leaves_nothing_but_the_model(stride, tmp_path):
    with Job(drops_half_built_engines, 1, tmp_path, stride) as job:
        assert job.end_of(0) == (0, "")


def releases_all(swap_dir):
    """The models and optimizers are kept. Exit then meets activations that are still away."""

    def used(early):
        model, optimizer = offload(Net(depth=1), CPU, swap_dir, "ram", update_in_backward=early)
        with model.head.register_forward_hook(run_out_of_memory), suppress(torch.OutOfMemoryError):
            model(*data)
        train(model, optimizer, data * 2, clip=math.inf)
        spill = optimizer._engine.activation_budget.offload
        assert spill.most_nbytes
        fastoffload.release(model)
        return weakref.ref(spill), model, optimizer

    data, patch = batches(1, CPU, shape=(1, 6)), pytest.MonkeyPatch()
    spill_activations(patch)
    used(early=False)
    before, kept = resources(), [used(early) for early in (False, True)]
    # A model's weights keep their device, with the threads of its four streams.
    expected = before[0], before[1] + 4 * len(kept), before[2]
    until(lambda: resources() == expected, f"{expected} descriptors, threads and mappings", 10)
    assert [spill() for spill, *_ in kept] == [None, None]
    kept.clear()
    until(lambda: resources() == before, f"{before} descriptors, threads and mappings", 10)
    return offload(Net(depth=1), CPU, swap_dir, "ram")[0](*data)


def test_a_release_leaves_nothing_of_a_spill_or_of_an_early_update(tmp_path):
    with Job(releases_all, 1, tmp_path) as job:
        assert job.end_of(0) == (0, "")


def ends_just_after_a_collective(folder):
    """gloo's threads run only while this one sleeps, as may happen on a busy machine."""
    pair = rank_support.offload(Net(), CPU, folder, "ram")
    cpus = sorted(os.sched_getaffinity(0))
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            os.sched_setaffinity(int(task.name), [cpus[dist.get_rank() % len(cpus)]])
            if "gloo_runloop" in (task / "comm").read_text():
                os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
    dist.all_reduce(torch.ones(1))
    return pair


@pytest.mark.parametrize(
    "attempt", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 8))]
)
@pytest.mark.slow
def test_gloos_threads_do_not_abort_a_job_that_has_ended(attempt, tmp_path):
    with Job(ends_just_after_a_collective, 2, tmp_path) as job:
        ends_quietly(job, 0, 1)
