"""Under fp16 or bf16, code that touches weights or gradients gets what it gets in stock fp32."""

import copy

import pytest
import torch
from torch import nn

import fastoffload
from support import Net, adamw, assert_same_bits, batches, habits, offload, train
from support.habits import HABITS, Job

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
each_placement = pytest.mark.parametrize("placement", ["ram", "all-swap", "device-state"])
CPU = torch.device("cpu")


@each_dtype
@each_placement
@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.__name__)
def test_a_habit_gives_stocks_result(habit, placement, dtype, device, tmp_path):
    habits.assert_like_stock(habit, device, tmp_path, dtype, placement)


@each_dtype
@each_placement
def test_random_programs_agree_with_stock(placement, dtype, device, tmp_path):
    first = 100 * len(placement) + 10 * (dtype == torch.float16)
    for seed in range(first, first + 6):
        program = habits.runs_a_random_program
        habits.assert_like_stock(program, device, tmp_path, dtype, placement, seed)


@each_dtype
@each_placement
def test_frozen_fp32_weights_are_untouched(placement, dtype, device, tmp_path):
    habits.assert_frozen_weights_stay(device, tmp_path, dtype, placement)


@each_dtype
@each_placement
def test_sums_of_gradients_do_not_drift(placement, dtype, device, tmp_path):
    most = 1024 if placement == "ram" else 160
    habits.assert_sums_do_not_drift(device, tmp_path, dtype, placement, range(1, most + 1, 7))


def test_only_a_long_sum_takes_more_memory_and_its_bits_do_not_depend_on_when(device):
    def run(count, **known):
        model = Net()
        config = fastoffload.Config(verbose=False, activation_memory=0)
        pair = fastoffload.prepare(
            model, adamw(model), config, dtype=torch.bfloat16, device=device, **known
        )
        held = [pair[1].stats()]
        train(*pair, batches(count, device), accumulate=count)
        held = [each["gpu_bytes"] + each["host_bytes"] for each in (*held, pair[1].stats())]
        return held, habits.on_cpu(model.parameters())

    (alone, _), _ = run(1)
    assert run(8)[0] == run(8, accumulation_steps=8)[0] == [alone, alone]
    (late, late_weights), (planned, planned_weights) = run(12), run(12, accumulation_steps=12)
    assert late == [alone, planned[0]]
    assert planned[0] == planned[1] >= alone + 2 * sum(p.numel() for p in Net().parameters())
    assert_same_bits(late_weights, planned_weights)


def test_what_a_thaw_needs_is_refused_with_numbers_if_it_does_not_fit():
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 4))
    model[0].requires_grad_(False)
    config = fastoffload.Config(host_memory="10MiB", threads=1, verbose=False)
    model, optimizer = fastoffload.prepare(model, adamw(model), config, device=CPU)
    model.requires_grad_(True)
    with pytest.raises(fastoffload.BudgetError, match=r"Training 0\.weight .* needs .* bytes"):
        model(torch.ones(512))
    model[0].requires_grad_(False)
    model(torch.ones(512)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("through", ["checkpoint", "state_dict"])
def test_a_run_that_had_thawed_a_layer_resumes(through, device, tmp_path):
    jobs = [Job(device, tmp_path, torch.bfloat16, "all-swap", frozen=[0]) for _ in range(2)]
    habits.thaws_a_layer(jobs[0])
    if through == "checkpoint":
        fastoffload.save_checkpoint(tmp_path / "saved", jobs[0].model, jobs[0].optimizer)
        fastoffload.load_checkpoint(tmp_path / "saved", jobs[1].model, jobs[1].optimizer)
    else:
        jobs[1].model.load_state_dict(jobs[0].model.state_dict())
        jobs[1].optimizer.load_state_dict(jobs[0].optimizer.state_dict())
    jobs[1].passes = jobs[0].passes
    jobs[1].model.requires_grad_(True)
    for job in jobs:
        job.step()
    assert_same_bits(jobs[1].weights(), jobs[0].weights())


@each_dtype
def test_a_second_models_gradients_are_counted_and_clipped(dtype, device, tmp_path):
    results = []
    for engine in ((), (dtype, "ram")):
        first, second = (Job(device, tmp_path, *engine) for _ in range(2))
        loss = first.model(0) + second.model(1)
        (first.optimizer.scale(loss) if engine else loss).backward()
        params = [*first.params, *second.params]
        results.append([first.clip(1.0, params), *habits.on_cpu(p.grad for p in params)])
    torch.testing.assert_close(*results)


@each_placement
def test_a_penalty_outside_the_model_has_stocks_gradient(placement, device, tmp_path):
    results = []
    for job in (Job(device, tmp_path), Job(device, tmp_path, torch.bfloat16, placement)):
        loss = job.model(0) + sum(param.t().abs().sum() + param.norm() for param in job.params[:3])
        [direct] = torch.autograd.grad(loss, job.params[:1], retain_graph=True)
        loss.backward(inputs=job.params[1:2], retain_graph=True)
        assert [param.grad is None for param in job.params] == [True, False, True, True]
        loss.backward()
        results.append(habits.on_cpu([direct, *(param.grad for param in job.params)]))
    torch.testing.assert_close(*results, rtol=2**-7, atol=2**-8)


def test_an_edit_of_a_tracked_parameter_is_refused_as_in_torch(tmp_path):
    job = Job(CPU, tmp_path, torch.bfloat16, "ram")
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        job.params[0].mul_(2)
    assert_same_bits(job.weights(), Job(CPU, tmp_path).weights())


def test_a_model_that_shows_fp32_takes_fp32_inputs_and_can_be_cast(device, tmp_path):
    start, given = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), torch.randn(3, 8)
    model, _ = offload(start, device, tmp_path, "ram", dtype=torch.bfloat16)
    assert {param.dtype for param in model.parameters()} == {torch.float32}
    torch.testing.assert_close(
        model(given.to(device)).float().cpu(), start(given), atol=0.02, rtol=0
    )
    expected = copy.deepcopy(start).bfloat16().state_dict()
    assert_same_bits(
        {k: v.cpu().clone() for k, v in model.bfloat16().state_dict().items()}, expected
    )


@pytest.mark.parametrize("placement", ["ram", "device"])
def test_backward_after_a_release_names_the_cause(placement, device, tmp_path):
    model, _ = offload(Net(), device, tmp_path, placement)
    loss = model(*batches(1, device))
    fastoffload.release(model)
    with pytest.raises(fastoffload.UnsupportedError, match=r"released.* after its forward pass"):
        loss.backward()


def test_an_edit_after_every_micro_batch_keeps_the_sum_exact(device, tmp_path):
    results = []
    for job in (Job(device, tmp_path), Job(device, tmp_path, torch.bfloat16, "ram")):
        for _ in range(200):
            job.backward(step=1e-3 / 3)
            job.params[0].grad.clamp_(-9, 9)
            job.params[1].grad.mul_(0.999)
        results.append(habits.on_cpu(param.grad for param in job.params[:2]))
    assert all((a - b).norm() < 0.005 * a.norm() for a, b in zip(*results, strict=True))


@pytest.mark.parametrize("in_place", [True, False])
def test_clipping_by_value_does_not_hide_an_overflow(in_place, device, tmp_path):
    job = Job(device, tmp_path, torch.float16, "ram")
    for step, is_skipped in ((64, True), (1 / 64, False)):
        job.backward(step=step)
        for param in job.params:
            param.grad = param.grad.clamp_(-1, 1) if in_place else param.grad.clamp(-1, 1)
        job.optimizer.step()
        assert (job.optimizer.step_was_skipped, job.optimizer.loss_scale) == (is_skipped, 128)
        for param in job.params:
            param.grad = torch.zeros_like(param)


@pytest.mark.parametrize("scaler", ["another optimizer", "GradScaler"])
def test_a_scale_from_elsewhere_is_undone(scaler, device, tmp_path):
    stock, job, other = (Job(device, tmp_path, *a) for a in ((), *[(torch.float16, "ram")] * 2))
    stock.model(0, 2**-26).backward()
    if scaler == "GradScaler":
        own = torch.amp.GradScaler(device.type)
        own.scale(job.model(0, 2**-26)).backward()
        own.unscale_(job.optimizer)
        nn.utils.clip_grad_value_(job.params, 1.0)
    else:
        other.optimizer.scale(job.model(0, 2**-26) + other.model(0)).backward()
    grads = (habits.on_cpu(param.grad for param in each.params) for each in (job, stock))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_fp32_adapters_on_a_frozen_fp16_base_get_a_loss_scale(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).half().requires_grad_(False))
    _, optimizer = fastoffload.prepare(
        model, torch.optim.Adam(model[0].parameters()), device=device
    )
    assert optimizer.loss_scale == 65536


@each_placement
def test_state_dicts_outlive_the_engine(placement, device, tmp_path):
    results = []
    for job in (Job(device, tmp_path), Job(device, tmp_path, torch.bfloat16, placement)):
        job.backward()
        norm = job.clip(0.5, job.params[0])
        job.optimizer.step()
        held = job.model.state_dict(), job.optimizer.state_dict()["state"]
        fastoffload.release(job.model)
        results.append((norm, copy.deepcopy(held)))
    torch.testing.assert_close(*results, check_device=False)


def test_a_16_bit_output_meets_a_weight_outside_the_model(device, tmp_path):
    weight = Job(device, tmp_path, torch.bfloat16, "ram").params[0]
    hidden = torch.ones(2, 24, dtype=torch.bfloat16, device=device)
    (hidden @ weight.T + nn.functional.linear(hidden, weight)).sum().backward()
    assert weight.grad.cpu().equal(torch.full((40, 24), 4.0))


def test_a_graph_in_grad_is_refused(tmp_path):
    job = Job(torch.device("cpu"), tmp_path, torch.bfloat16, "ram")
    with pytest.raises(fastoffload.UnsupportedError, match=r"create_graph.*autograd\.grad"):
        job.model(0).square().backward(create_graph=True)
