"""What has gone wrong for users of other offloading libraries, where no other test covers it."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

import fastoffload
from support import (
    CPU,
    Net,
    adamw,
    arguments,
    assert_close_weights,
    assert_same_bits,
    logged,
    offload,
    tiny_gpt2,
    token_dataset,
    train,
    weights_of,
)
from support import ranks as rank_support
from support.checkpoints import make_trainer
from support.conditions import Mounts, Refused, deny, fill, in_child
from support.launch import HANG_SECONDS, launch


def gpt2():
    return tiny_gpt2(n_layer=1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)


def trains_with_no_tools(folder):
    os.environ.update(PATH="", CUDA_HOME="/no/such/cuda", CC="no-such-cc", CXX="no-such-c++")
    deny(["execve"])
    trainers = [
        make_trainer(gpt2(), folder, cls=cls, max_steps=2, adam_epsilon=1e-5)
        for cls in (fastoffload.Trainer, transformers.Trainer)
    ]
    for trainer in trainers:
        trainer.train()
    assert_close_weights(*(trainer.model for trainer in trainers))


def test_training_starts_no_program_and_ignores_cuda_home(tmp_path):
    in_child(trains_with_no_tools, tmp_path)


needs_qemu = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="it takes x86-64 and qemu-user",
)
OLDER_CPUS = {"Nehalem": {"portable"}, "Haswell": {"portable", "avx2"}}


def python_on(cpu, *arguments):
    emulator = ["qemu-x86_64", "-cpu", cpu]
    package = Path(fastoffload.__file__).parents[1]
    command = [*emulator, sys.executable, *arguments]
    return subprocess.check_output(command, cwd=package, text=True, timeout=2 * HANG_SECONDS)


@needs_qemu
@pytest.mark.parametrize("cpu", OLDER_CPUS)
def test_the_same_build_chooses_kernels_that_an_older_cpu_can_run(cpu):
    bench = ["bench", "adam", "--json", "--threads", "1", "--size", "1MiB", "--seconds", "0.001"]
    results = json.loads(python_on(cpu, "-S", "-m", "fastoffload", *bench))["results"]
    assert {row["isa"] for row in results if "isa" in row} == OLDER_CPUS[cpu]


def trains_with_a_full_dev_shm(swap_dir):
    try:
        fill(Mounts().disk(Path("/dev/shm"), nbytes=4096))
        refusal = None
    except Refused as error:
        refusal = str(error)
    refusals = [None, None]
    dist.all_gather_object(refusals, refusal)
    if any(refusals):
        return next(filter(None, refusals))
    data, net = rank_support.my_batches(2, CPU), Net(depth=1)
    ours, stock = rank_support.offload(net, CPU, swap_dir), rank_support.ddp(net, CPU)
    for pair in (ours, stock):
        train(*pair, data)
    assert_close_weights(ours[0], stock[0].module)
    return None


def test_two_ranks_need_no_room_in_dev_shm(tmp_path):
    if refusal := launch(trains_with_a_full_dev_shm, 2, tmp_path)[0]:
        pytest.skip(refusal)


def test_one_buffer_far_smaller_than_a_tied_tensor_trains_and_evaluates(tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path), "buffer_count": 1}
    zero = {"offload_optimizer": nvme, "offload_param": nvme | {"buffer_size": 1000}}
    settings = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "adam_epsilon": 1e-5}
    data = {"train_dataset": token_dataset(), "eval_dataset": token_dataset()[:2]}
    stock = transformers.Trainer(gpt2(), arguments(tmp_path / "out", CPU, **settings), **data)
    stock.train()
    fastoffload.enable(host_memory="900KiB", gpu_memory="300KiB", threads=1)
    config = {"zero_optimization": {"stage": 3} | zero}
    args = arguments(tmp_path / "out", CPU, deepspeed=config, **settings)
    ours = transformers.Trainer(gpt2(), args, **data)
    ours.train()
    assert ours.model.lm_head.weight is ours.model.transformer.wte.weight
    assert ours.optimizer.stats()["swap_read_bytes"] > 0
    assert logged(ours, "eval_loss") == pytest.approx(logged(stock, "eval_loss"), rel=1e-5)
    assert_close_weights(ours.model, stock.model)


def deepspeed_trainer(folder, config, **settings):
    fastoffload.enable(threads=1)
    args = arguments(folder, CPU, deepspeed=config, **settings)
    return transformers.Trainer(gpt2(), args, train_dataset=token_dataset())


@pytest.mark.parametrize("scheduler", ["Trainer's", "WarmupLR"])
def test_the_first_update_of_a_warm_up_changes_no_weight(scheduler, tmp_path):
    settings = {"max_steps": 3, "warmup_steps": 2}
    if scheduler == "WarmupLR":
        params = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
        config = {"scheduler": {"type": scheduler, "params": params}}
        trainer = deepspeed_trainer(tmp_path, config, **settings)
    else:
        trainer = make_trainer(gpt2(), tmp_path, save_strategy="no", **settings)
    after, look = [], transformers.TrainerCallback()
    look.on_step_end = lambda *_, model, **__: after.append(weights_of(model))
    trainer.add_callback(look)
    trainer.train()
    start = weights_of(gpt2())
    assert_same_bits(after[0], start)
    assert not any(torch.equal(after[-1][name], start[name]) for name in start)


def test_a_schedulers_default_that_replaces_the_learning_rate_is_warned_of(tmp_path):
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": "auto"}},
    }
    with pytest.warns(UserWarning, match=r"warmup_max_lr.*0\.001"):
        trainer = deepspeed_trainer(tmp_path, config, learning_rate=2e-5, warmup_steps=2)
        trainer.train()
    assert max(logged(trainer, "learning_rate")) == 0.001


class Vectors(torch.nn.Module):
    def __init__(self, counts):
        super().__init__()
        torch.manual_seed(0)
        self.vectors = torch.nn.ParameterList(torch.randn(count) for count in counts)

    def forward(self, scale):
        return sum((vector * scale).sin().sum() for vector in self.vectors)


def test_arrays_that_end_within_a_sector_come_back_whole_from_swap(tmp_path):
    counts = 1, 127, 129, 511, 513, (1 << 18) + 1  # The last is one element over a block.
    reference, data = Vectors(counts), [torch.tensor(0.5), torch.tensor(2.0)]
    model, optimizer = offload(Vectors(counts), CPU, tmp_path, "all-swap")
    train(reference, adamw(reference), data)
    train(model, optimizer, data)
    assert optimizer.stats()["swap_read_bytes"] > 4 * sum(counts)
    assert_close_weights(model, reference)
