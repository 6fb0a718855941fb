"""Code that works under DistributedDataParallel works on the engine, or raises by name."""

import copy
import io
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastoffload
from support import habits
from support.habits import HABITS, Job
from support.launch import Job as Script
from support.launch import launch
from support.ranks import ddp, offload


def has_every_habit(device, folder, dtype, placement):
    for habit in HABITS:
        if habit is not habits.thaws_a_layer:  # DDP never averages what was frozen at its start.
            habits.assert_like_stock(habit, device, folder, dtype, placement)
    for seed in range(2):
        habits.assert_like_stock(
            habits.runs_a_random_program, device, folder, dtype, placement, seed
        )
    habits.assert_sums_do_not_drift(device, folder, dtype, placement, [8, 9, 80])
    habits.assert_frozen_weights_stay(device, folder, dtype, placement)

    reference, job = Job(device, folder), Job(device, folder, dtype, placement, frozen=[0, 1])
    reference.optimizer.param_groups[0]["params"] = reference.params[2:]
    reference.step(2)
    reference.optimizer.param_groups[0]["params"] = reference.params
    reference.step(2)
    torch.testing.assert_close(habits.thaws_a_layer(job), reference.weights(), rtol=2e-6, atol=5e-7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("placement", ["ram", "all-swap"])
def test_habits_give_ddps_results(placement, dtype, device, tmp_path):
    launch(has_every_habit, 2, device, tmp_path, dtype, placement, device=device)


def test_habits_give_ddps_results_with_weights_on_the_gpus(device, tmp_path):
    launch(has_every_habit, 2, device, tmp_path, torch.float16, "device", device=device)


def looks_on_rank_0_alone(device, folder):
    def run(job):
        seen = []
        for _ in range(3):
            job.backward()
            job.clip(1.0)
            if job.rank == 0:
                seen.append(
                    habits.on_cpu([p.grad for p in job.params] + [job.params[0].grad.norm()])
                )
            job.optimizer.step()
            job.optimizer.zero_grad(set_to_none=False)
            if job.rank == 0:
                torch.save(
                    [job.model.state_dict(), job.optimizer.state_dict()], file := io.BytesIO()
                )
                weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
                seen.append([weights, state["state"]])
            dist.barrier()
        return seen

    expected = run(Job(device, folder))
    for placement in ("all-swap", "device-state"):
        actual = run(Job(device, folder, torch.float16, placement))
        torch.testing.assert_close(actual, expected, rtol=2e-6, atol=5e-7)


@pytest.mark.parametrize("machines", [1, 2])
def test_one_rank_reads_alone_while_the_other_waits_at_a_barrier(machines, device, tmp_path):
    launch(looks_on_rank_0_alone, 2, device, tmp_path, machines=machines, device=device)


def edits_on_rank_0_alone(device, folder):
    job = Job(device, folder, torch.bfloat16, "ram")
    if job.rank == 0:
        named = r"editing terms\.0\.weight .* rank 1 waits in a collective.*fastoffload\.release"
        with pytest.raises(fastoffload.UnsupportedError, match=named):
            job.params[0].data.mul_(2)
    dist.barrier()


def test_an_edit_on_one_rank_raises_though_the_other_waits_at_a_barrier(device, tmp_path):
    launch(edits_on_rank_0_alone, 2, device, tmp_path, device=device)


def has_batch_norm(device, folder):
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    data = torch.randn(2, 5, 16, 8)[dist.get_rank()].to(device)
    results = []
    for model, optimizer in (ddp(start, device), offload(start, device, folder, "ram")):
        seen = []
        for index, batch in enumerate(data):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if index == 2:
                next(iter(model.buffers())).fill_(3)  # On every rank.
            seen.append(copy.deepcopy(list(model.buffers())))
        results.append([seen, model.eval()(data[0]).detach()])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_buffers_follow_ddps_broadcast(device, tmp_path):
    launch(has_batch_norm, 2, device, tmp_path, device=device)


def ends_with_rank_0_saving(folder):
    job = Job(torch.device("cpu"), folder, torch.bfloat16, "ram")
    job.step(1)
    dist.barrier()
    if job.rank == 0:
        time.sleep(0.5)
        torch.save(job.optimizer.state_dict(), folder / "optimizer.pt")
    dist.destroy_process_group()
    return job


def test_a_rank_that_has_ended_its_script_still_answers(tmp_path):
    with Script(ends_with_rank_0_saving, 2, tmp_path) as script:
        assert [script.end_of(rank)[0] for rank in range(2)] == [0, 0]
    state = torch.load(tmp_path / "optimizer.pt")["state"]
    assert [bool(each["exp_avg"].any()) for each in state.values()] == [True] * 4
