"""Weights that live on their owner's GPU, from where the other ranks copy them."""

import copy
import gc
import os
import signal

import pytest
import torch
import torch.distributed as dist

import fastoffload
from fastoffload import _native, errors
from fastoffload._planning.arrays import Array
from fastoffload._planning.layout import Tier
from fastoffload._store.shared import gpu_memory
from fastoffload._system import limits
from support import Net, assert_same_bits, train, weights_of
from support.launch import Job, launch, sessions, until
from support.ranks import my_batches, offload


def trained(device, swap_dir, placement):
    model, optimizer = offload(Net(depth=12), device, swap_dir, placement, torch.bfloat16)
    log = train(model, optimizer, my_batches(4, device), accumulate=2)
    tiers = {tiers[Array.WEIGHT] for tiers in optimizer._engine.store.plan.tiers}
    return model, optimizer, tiers, (log, weights_of(model))


def stores_each_weight_once(device, swap_dir):
    expected = trained(device, swap_dir, "ram")[-1]
    model, optimizer, tiers, found = trained(device, swap_dir, "device-state")
    assert tiers == {Tier.DEVICE}
    assert_same_bits(found, expected)
    nbytes, lent = sum(2 * p.numel() for p in model.parameters()), limits.outside_torch[device]
    assert optimizer.stats()["d2d_bytes"] >= 2 * nbytes
    copies = [*copy.deepcopy(model).parameters(), model.embed.weight.detach().clone()]
    assert {each.device.type for each in (*copies, model.embed.weight)} == {"cpu"}
    assert_same_bits(torch.tensor(model.embed.weight.detach().numpy()), expected[1]["embed.weight"])
    planned = sum(record.spec.nbytes(Array.WEIGHT) for record in optimizer._engine.store.records)
    fastoffload.release(model)
    gc.collect()
    assert limits.outside_torch[device] == 0
    assert_same_bits(weights_of(model), expected[1])
    return lent, planned


def test_each_weight_is_on_one_gpu_and_gives_the_bits_of_ram(device, tmp_path):
    lent, planned = zip(
        *launch(stores_each_weight_once, 2, device, tmp_path, device=device), strict=True
    )
    assert sum(lent) == planned[0]
    assert min(lent) > planned[0] // 4


def falls_back(device, swap_dir):
    *_, expected = trained(device, swap_dir, "device-state")
    real = _native.map_device_memory

    def refused(*_):
        raise RuntimeError("cuMemSetAccess failed")

    def elsewhere(handle, _, nbytes):
        with os.fdopen(_native.share_device_memory(handle, nbytes), "rb") as other:
            return real(handle, other, nbytes)

    def only_small(handle, file, nbytes):
        return real(handle, file, nbytes) if nbytes < 100_000 else refused()

    gpu_memory._PATTERN_COUNT = 1024
    faults = {refused: "cuMemSetAccess", elsewhere: "gave wrong values", only_small: "cuMemSet"}
    for fault, cause in faults.items():
        errors._reported.clear()
        _native.map_device_memory = fault if dist.get_rank() else real
        with pytest.warns(fastoffload.FallbackWarning, match=f"weights stay in RAM.*{cause}"):
            *_, tiers, found = trained(device, swap_dir, "device-state")
        assert tiers == {Tier.HOST}
        assert_same_bits(found, expected)


def test_weights_stay_in_ram_if_one_rank_cannot_map_or_reads_wrong_values(device, tmp_path):
    launch(falls_back, 2, device, tmp_path, device=device)


def reads_after_the_owner_has_died(device, swap_dir, result):
    if device.type == "cuda":
        torch.cuda.set_device(0)
    model, _, tiers, (_, expected) = trained(device, swap_dir, "device-state")
    assert tiers == {Tier.DEVICE}
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if dist.get_rank():
        os.kill(os.getpid(), signal.SIGKILL)
    until(lambda: not sessions([pids[1]]), "the other rank to end")
    assert_same_bits(weights_of(model), expected)
    result.touch()
    os._exit(0)


def test_weights_outlive_the_rank_that_owns_them(device, tmp_path):
    with Job(reads_after_the_owner_has_died, 2, device, tmp_path, tmp_path / "read") as ranks:
        code, errors = ranks.end_of(0)
    assert code == 0, errors
    assert (tmp_path / "read").exists()
