"""Ranks that share the tensors which loading had to cast."""

import fcntl
import os
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fastoffload
from fastoffload._load import shared_load
from fastoffload._load.shared_load import SharedLoad
from support.launch import launch
from support.mishaps import ctrl_c


def inode_under(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        if int(line.partition("-")[0], 16) == tensor.data_ptr():
            return line.split()[4]
    raise AssertionError("it maps no file")


def shares_with_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    loader, values = SharedLoad(2), [torch.full((1024,), float(index)) for index in range(80)]
    assert loader.can_share()
    if dist.get_rank():
        dist.barrier()
    shared = [loader.share(each, None) for each in values]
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


def waits_for_a_sibling():
    # Its parent is this test's own process, so that no other test's ranks wait for the lock.
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    code = 1
    try:
        fcntl.flock(os.open(f"/proc/{os.getppid()}", os.O_RDONLY), fcntl.LOCK_EX)
        before = os.listdir("/proc/self/fd")
        with ctrl_c():
            SharedLoad(2).share(torch.ones(1 << 16), None)
        shared_load.PATIENCE_SECONDS = 0.05
        with pytest.warns(fastoffload.FallbackWarning, match="has held the lock"):
            assert SharedLoad(2).share(torch.ones(1 << 16), None) is None
        code = int(os.listdir("/proc/self/fd") != before)
    finally:
        os._exit(code)


def test_ctrl_c_or_time_ends_the_wait_for_a_sibling_that_loads():
    launch(waits_for_a_sibling, 1)
