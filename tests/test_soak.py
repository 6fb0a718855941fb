"""Nothing grows with the steps of a run, and no work grows faster than the number of tensors."""

import gc
import resource
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import fastoffload
from fastoffload._engine import paging
from fastoffload._engine.siblings import Siblings
from launch import Job, launch
from support import assert_same_bits

sys.path.insert(0, str(Path(__file__).parents[1]))

from bench import soak

LOG_KIB = 4  # Trainer keeps two rows of log_history for each log and evaluation.
LOG_OBJECTS = 12  # And accelerate keeps the DataLoader of each evaluation.
HEAP_SLACK_KIB = 3072  # The heap grows in jumps. A leak of 1 KiB a step would exceed this.


def stays_flat(folder, steps, every):
    samples = soak.soak(folder, steps, every)
    first, last = samples[1], samples[-1]  # The first save imports and allocates.
    assert last.step == steps > first.step
    # The least of three, since a data loader may still be closing its queues.
    early, late = (min(each[3:5] for each in part) for part in (samples[1:4], samples[-3:]))
    assert late == early, samples
    logs = (last.step - first.step) // every
    assert last.ram_kib - first.ram_kib < HEAP_SLACK_KIB + logs * LOG_KIB, samples
    assert last.objects - first.objects < 200 + logs * LOG_OBJECTS, samples
    assert last.mappings - first.mappings < 10, samples


@pytest.mark.slow
def test_ram_descriptors_threads_and_mappings_stay_flat(tmp_path):
    with Job(stays_flat, 1, tmp_path, 5000, 50) as job:
        code, errors = job.end_of(0, 550)
    assert code == 0, errors


def count_calls(work):
    count = 0

    def event(*_):
        nonlocal count
        count += 1

    gc.collect()
    sys.setprofile(event)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("swaps", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_ten_times_the_tensors_take_about_ten_times_the_calls(swaps, tmp_path):
    _, few, many = (
        count_calls(lambda count=count: soak.phases(tmp_path, count, swaps=swaps))
        for count in (2, 16, 160)
    )
    assert many < 11 * few


def test_the_list_of_mappings_is_not_read_for_each_tensor(tmp_path, monkeypatch):
    """It has a line for each of them, or for each layer."""
    reads, original = [], paging._file_mappings
    monkeypatch.setattr(paging, "_file_mappings", lambda: reads.append(1) or original())
    config = fastoffload.Config(swap_dir=tmp_path, host_memory="1MiB", verbose=False)
    values = {str(index): torch.full((128, 128), float(index)) for index in range(60)}
    save_file(values, tmp_path / "model.safetensors")
    for source in (load_file(tmp_path / "model.safetensors"), values):  # Mapped, then spilled.
        with fastoffload.loading(config):
            model = nn.ParameterDict(source)
        for each in (config, fastoffload.Config(verbose=False), config):
            fastoffload.prepare(model, None, each, device="cpu")
        assert_same_bits({name: param.detach() for name, param in model.items()}, values)
    assert len(reads) < len(values) // 2


def inode_under(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        if int(line.partition("-")[0], 16) == tensor.data_ptr():
            return line.split()[4]
    raise AssertionError("it maps no file")


def shares_with_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    siblings, values = Siblings(2), [torch.full((1024,), float(index)) for index in range(80)]
    assert siblings.can_share()
    if dist.get_rank():
        dist.barrier()
    shared = [siblings.share(each, None) for each in values]
    if not dist.get_rank():
        del shared[:10]  # Which leaves gaps before the files that collided with them.
        dist.barrier()
    dist.barrier()
    pairs = list(zip(shared[-70:], values[-70:], strict=True))
    assert all(mapped is None or torch.equal(mapped, value) for mapped, value in pairs)
    return [mapped is not None and inode_under(mapped) for mapped, _ in pairs]


def test_ranks_find_each_others_tensors_until_the_descriptors_run_out():
    first, second = launch(shares_with_few_descriptors, 2)
    assert all(first[:30])
    assert not all(first)
    assert all(ours == theirs for ours, theirs in zip(first, second, strict=True) if ours)
