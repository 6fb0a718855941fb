"""One ordinary script, under the launchers that people use."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
import transformers

from support import arguments, assert_close_weights, tiny_gpt2, token_dataset
from support.launch import HANG_SECONDS, Job, free_port
from support.paths import TESTS

SCRIPT = """
import sys
from pathlib import Path

import torch
import transformers

import fastoffload
from fastoffload import _native
from support import arguments, token_dataset

folder, cpu = Path(sys.argv[1]), torch.device("cpu")
fastoffload.enable(threads=1)
model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
args = arguments(folder / "out", cpu, max_steps=3, adam_epsilon=1e-5)


class Generate(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        rank, prompt = args.process_index, torch.tensor([[5, 6, 7]])
        if state.global_step == 1 or rank == 0:  # All, to lengths of their own. Then one alone.
            length = 2 + 5 * rank
            tokens = model.generate(prompt, min_new_tokens=length, max_new_tokens=length)
            assert tokens.shape == (1, 3 + length)
        if state.global_step == 2 and rank == 1:
            _native.set_jitter(50_000)  # Its last update outlasts its script.


trainer = transformers.Trainer(model, args, train_dataset=token_dataset(4), callbacks=[Generate])
trainer.train()
assert args.world_size == 2
assert isinstance(trainer.optimizer, fastoffload.OffloadOptimizer)
mapped = Path("/proc/self/maps").read_text()
assert "memfd:fastoffload" in mapped
assert not [line for line in mapped.splitlines() if "/dev/shm/" in line and "/sem." not in line]
if args.should_save:
    trainer.save_model()
"""

TORCHRUN = "torch.distributed.run --master-addr 127.0.0.1"
LAUNCHERS = {  # A command for each machine.
    "torchrun": [f"{TORCHRUN} --nproc-per-node 2 --master-port"],
    # Its flag for several GPUs, which without any starts gloo ranks all the same.
    "accelerate": ["accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port"],
    "nnodes": [f"{TORCHRUN} --nnodes 2 --node-rank {node} --master-port" for node in (0, 1)],
}


def run_script(folder):
    sys.argv[1:] = [str(folder)]
    return runpy.run_path(folder / "script.py")


def run_forked(folder):
    """As a launcher would, without the seconds that three new interpreters take."""
    with Job(run_script, 2, folder) as ranks:
        codes, errors = zip(*map(ranks.end_of, (0, 1)), strict=True)
    return codes, "".join(errors)


def run_under(launcher, tmp_path):
    paths = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}
    rest = [str(free_port()), tmp_path / "script.py", tmp_path]
    with (tmp_path / "log").open("a") as log:
        machines = [
            subprocess.Popen([sys.executable, "-m", *command.split(), *rest], env=env, stderr=log)
            for command in LAUNCHERS[launcher]
        ]
    try:
        codes = [machine.wait(HANG_SECONDS) for machine in machines]
    finally:
        for machine in machines:
            machine.terminate()
    return codes, (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    "launcher", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in LAUNCHERS)]
)
@pytest.mark.slow
def test_ranks_train_generate_unevenly_and_end_apart(launcher, tmp_path):
    stock = tiny_gpt2(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    stock.save_pretrained(tmp_path / "base")
    (tmp_path / "script.py").write_text(SCRIPT)
    codes, errors = run_under(launcher, tmp_path) if launcher else run_forked(tmp_path)
    assert not any(codes), errors
    assert errors.count("of them trained, on 2 ranks") == (2 if launcher == "nnodes" else 1)

    settings = {"max_steps": 3, "adam_epsilon": 1e-5, "per_device_train_batch_size": 4}
    args = arguments(tmp_path / "stock", torch.device("cpu"), **settings)
    transformers.Trainer(stock, args, train_dataset=token_dataset(4)).train()
    assert_close_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), stock)
