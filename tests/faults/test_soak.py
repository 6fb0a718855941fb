"""Nothing grows with the steps of a run, and no work grows faster than the number of tensors."""

import gc
import sys

import pytest
import torch
from bench import soak
from safetensors.torch import load_file, save_file
from torch import nn

import fastoffload
from fastoffload._system import pages
from support import assert_same_bits
from support.launch import Job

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
    reads, original = [], pages._file_mappings
    monkeypatch.setattr(pages, "_file_mappings", lambda: reads.append(1) or original())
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
