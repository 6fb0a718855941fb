"""Swap that comes back changed stops the run, by whichever way it is read."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastoffload
from fastoffload import EngineError
from fastoffload._params.offloaded_parameter import link_of
from fastoffload._planning.arrays import Array
from support import CPU, Net, assert_close_weights, batches, offload, stock, train
from support import ranks as rank_support
from support.launch import launch

NAME = "layers.2.1.weight"
PAGE = 4096


class OnDisk:
    """An array's second page, reached through the swap file as another program would."""

    def __init__(self, model, array, swap_dir):
        place = link_of(model.get_parameter(NAME)).record.places[array]
        start = place.tensor.data_ptr()
        for line in Path("/proc/self/maps").read_text().splitlines():
            addresses, _, _, _, inode, *_ = line.split()
            if start in range(*(int(each, 16) for each in addresses.split("-"))):
                links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
                self.path = next(path for path in links if path.stat().st_ino == int(inode))
        assert os.readlink(self.path).startswith(str(swap_dir))
        self.offset = place.address + PAGE

    def read(self, pages_on=0):
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), PAGE, self.offset + pages_on * PAGE)

    def write(self, data):
        with self.path.open("r+b") as file:
            os.pwrite(file.fileno(), data, self.offset)
            os.fsync(file.fileno())

    def flip_a_bit(self):
        page = bytearray(self.read())
        page[100] ^= 1
        self.write(page)


def naming(swap_dir):
    return rf"{NAME}: swap_dir '{re.escape(str(swap_dir))}' did not return .* last checkpoint"


def trained(tmp_path, device=CPU):
    model, optimizer = offload(Net(), device, tmp_path / "swap", "all-swap", dtype=torch.bfloat16)
    train(model, optimizer, batches(1, device))
    optimizer.synchronize()
    return model, optimizer


@pytest.mark.parametrize("damage", ["flipped", "stale", "misplaced"])
@pytest.mark.parametrize("array", [Array.WEIGHT, Array.LOW, Array.STATE_0, Array.STATE_1])
def test_training_stops_and_names_the_directory_and_the_parameter(array, damage, device, tmp_path):
    model, optimizer = trained(tmp_path, device)
    disk = OnDisk(model, array, tmp_path)
    earlier = disk.read()
    train(model, optimizer, batches(1, device))
    optimizer.synchronize()
    if damage == "flipped":
        disk.flip_a_bit()
    else:
        disk.write(earlier if damage == "stale" else disk.read(-1))
    with pytest.raises(EngineError, match=naming(tmp_path / "swap")):
        train(model, optimizer, batches(2, device))
    with pytest.raises(EngineError, match=naming(tmp_path / "swap")):
        fastoffload.save_checkpoint(tmp_path / "saved", model, optimizer)


READS = {
    "save": (Array.STATE_0, lambda m, o, to: fastoffload.save_checkpoint(to, m, o)),
    "save-weights": (Array.WEIGHT, lambda m, o, to: fastoffload.save_checkpoint(to, m)),
    "export": (Array.LOW, lambda m, o, to: fastoffload.export_fp32(to, m)),
    "parameter": (Array.WEIGHT, lambda m, o, to: m.get_parameter(NAME)[0].sum()),
    "state": (Array.STATE_0, lambda m, o, to: o.state[m.get_parameter(NAME)]["exp_avg"].sum()),
    "release": (Array.WEIGHT, lambda m, o, to: fastoffload.release(m)),
}


@pytest.mark.parametrize(("array", "read"), READS.values(), ids=READS)
def test_no_other_way_of_reading_lets_damage_through(array, read, tmp_path):
    model, optimizer = trained(tmp_path)
    OnDisk(model, array, tmp_path).flip_a_bit()
    with pytest.raises(EngineError, match=naming(tmp_path / "swap")):
        read(model, optimizer, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_swap_file_that_is_cut_short_is_an_error_and_no_signal(tmp_path):
    model, _ = trained(tmp_path)
    os.truncate(OnDisk(model, Array.WEIGHT, tmp_path).path, 0)
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (5, 14):
        pytest.skip("before Linux 5.14, a mapping cannot be read without risking SIGBUS")
    with pytest.raises(EngineError, match=f"{NAME}: cannot read from swap_dir"):
        model.get_parameter(NAME).sum()


def test_an_earlier_read_does_not_vouch_for_later_damage(tmp_path):
    model, optimizer = trained(tmp_path)
    weight = model.get_parameter(NAME).detach()
    assert weight.norm() > 0 and weight[0].clone().any() and torch.isfinite(weight).all()
    OnDisk(model, Array.WEIGHT, tmp_path).flip_a_bit()
    with pytest.raises(EngineError, match=naming(tmp_path / "swap")):
        train(model, optimizer, batches(1, CPU))


def test_a_write_that_looks_like_a_read_is_no_damage(tmp_path):
    def edit(model, _):
        model.get_parameter(NAME).detach().numpy()[3] *= 0.5
        nn.functional.embedding(torch.tensor([1]), model.embed.weight.data, max_norm=0.1)

    ours, theirs = offload(Net(), CPU, tmp_path, "all-swap"), stock(Net(), CPU)
    for model, optimizer in (ours, theirs):
        train(model, optimizer, batches(3, CPU), after_step=edit)
    assert_close_weights(ours[0], theirs[0])


def _damage_a_shared_weight(folder):
    model, optimizer = rank_support.offload(Net(), CPU, folder, "all-swap")
    train(model, optimizer, rank_support.my_batches(1, CPU))
    optimizer.synchronize()
    dist.barrier()
    if dist.get_rank() == 0:
        OnDisk(model, Array.WEIGHT, folder).flip_a_bit()
    dist.barrier()
    with pytest.raises(EngineError) as refusal, torch.no_grad():
        model(batches(1, CPU)[0])
    return str(refusal.value)


def test_no_rank_computes_with_a_damaged_shared_weight(tmp_path):
    messages = launch(_damage_a_shared_weight, 2, tmp_path)
    assert any(re.search(naming(tmp_path), message) for message in messages)
