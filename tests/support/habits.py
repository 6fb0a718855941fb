"""What people do to weights and gradients, written once for stock fp32 and for the engine.

The model's loss is linear in its weights, with coefficients that 16 bits hold exactly. So both get
the same gradients, and all that follows must agree to fp32's rounding.
"""

import copy
import io
import random
import warnings
from collections import defaultdict

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fastoffload
from support.budgets import budget
from support.ranks import shared_budget

SHAPES = [(40, 24), (24,), (40, 24), (3, 8, 24)]


class Term(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))
        self.weight.data.view(-1)[::7] *= 1e-7  # Too small for fp16's two halves.

    def forward(self, generator, step):
        drawn = torch.randint(-8, 16, self.weight.shape, generator=generator)
        return (self.weight.float() * (drawn * step).to(self.weight.device)).sum()


class Terms(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.terms = nn.ModuleList(map(Term, SHAPES))

    def forward(self, seed, step=1 / 64):
        generator = torch.Generator().manual_seed(seed)
        return sum(term(generator, step) for term in self.terms)


class Job:
    """With no `placement`, in stock fp32, and under DDP if there are several ranks."""

    def __init__(self, device, folder, dtype=None, placement=None, frozen=(), optimized=4):
        self.folder, self.model, self.passes = folder, Terms(), 0
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if ranked() else (0, 1)
        self.call = self.model.to(device) if placement is None else self.model
        if placement is None and ranked():
            self.call = DistributedDataParallel(self.model, find_unused_parameters=True)
        self.params = list(self.model.parameters())
        for index in frozen:
            self.params[index].requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.params[:optimized], 1e-4, eps=1e-3)
        if placement:
            config = (shared_budget if ranked() else budget)(
                placement, self.model, device, folder, dtype, initial_loss_scale=256
            )
            _, self.optimizer = fastoffload.prepare(
                self.model, self.optimizer, config, dtype=dtype, device=device
            )

    def backward(self, **arguments):
        self.passes += 1
        loss = self.call(self.passes * self.size + self.rank, **arguments)
        getattr(self.optimizer, "scale", lambda same: same)(loss).backward()

    def clip(self, limit, params=None):
        params = self.params if params is None else params
        if hasattr(self.optimizer, "scale"):
            return self.optimizer.clip_grad_norm_(limit, parameters=params).cpu()
        return nn.utils.clip_grad_norm_(params, limit).cpu()

    def step(self, count=1):
        for _ in range(count):
            self.backward()
            self.optimizer.step()
            self.model.zero_grad()

    def weights(self):
        return on_cpu(self.params)


def ranked():
    return dist.is_initialized()


def on_cpu(tensors):
    return [tensor.detach().cpu().clone() for tensor in tensors]


def keeps_an_ema(job):
    by_hand = copy.deepcopy(job.model)
    averaged = AveragedModel(job.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for _ in range(4):
        job.step()
        averaged.update_parameters(job.model)
        for average, param in zip(by_hand.parameters(), job.params, strict=True):
            average.data.mul_(0.9).add_(param.data, alpha=0.1)
    return on_cpu([*by_hand.parameters(), *averaged.parameters()])


def adds_noise_and_takes_it_off(job):
    for _ in range(3):
        noise = [torch.full_like(param, 0.3) for param in job.params]
        with torch.no_grad():
            torch._foreach_add_(job.params, noise)
        job.backward()
        for param, each in zip(job.params, noise, strict=True):
            param.data -= each
        job.step()
    return job.weights()


def masks_a_gradient_in_a_hook(job):
    mask = (torch.arange(24) % 2).float()
    job.params[0].register_hook(lambda grad: grad * mask.to(grad.device))
    job.step(2)
    return job.weights()


def looks_at_a_plain_backward_pass_between_steps(job):
    job.step()
    job.call(0).backward()
    grads = on_cpu(param.grad for param in job.params)
    job.step()  # It adds a scaled gradient to those.
    return grads, job.weights()


def makes_gradients_much_larger(job):
    job.backward()
    job.params[0].grad.sign_().mul_(torch.full_like(job.params[0], 512))
    job.params[1].grad = torch.full_like(job.params[1], 1024)
    grads = on_cpu(param.grad for param in job.params)
    job.optimizer.step()
    return grads, job.weights()


def replaces_the_optimizers_state(job):
    job.step(2)
    job.optimizer.state = defaultdict(dict)
    job.step()
    return job.weights(), len(job.optimizer.state_dict()["state"])


def decays_by_hand(job):
    for _ in range(10):
        for param in job.params:
            param.data.mul_(0.9999)
    job.step()
    return job.weights()


def keeps_its_weights_in_one_buffer(job):
    flat = torch.cat([weight.view(-1) for weight in job.weights()]).to(job.params[0].device)
    nn.utils.vector_to_parameters(flat, job.params)
    for _ in range(2):
        flat.mul_(0.9)
        job.step()
    seen = flat.cpu().clone()
    flat.data[::2] += 1
    del flat
    job.step()
    return seen, job.weights()


def swaps_an_ema_in_and_out(job):
    averages, seen = [param.detach().clone() for param in job.params], []
    for _ in range(2):
        job.step()
        for param, average in zip(job.params, averages, strict=True):
            average.lerp_(param.data, 0.1)
        for _ in range(2):
            for index, param in enumerate(job.params):
                param.data, averages[index] = averages[index], param.data
            seen.append(job.weights())
    return seen, on_cpu(averages)


def saves_in_every_way(job):
    job.step(2)
    file, path = io.BytesIO(), job.folder / f"{job.rank}.safetensors"
    torch.save(job.model.state_dict(), file)
    save_file(job.model.state_dict(), path)
    other = Terms()
    other.terms[0].weight.data = job.params[0].data
    saved = torch.load(io.BytesIO(file.getvalue())), load_file(path)
    return [on_cpu(each.values()) for each in saved], on_cpu([other.terms[0].weight])


def _given_as_data(tensor):
    other = torch.zeros(1, device=tensor.device)
    other.data = tensor
    return other


# torch asks no __torch_function__ for these.
CONSTRUCTORS = [
    torch.tensor,
    lambda t: torch.as_tensor(t, dtype=torch.float64),
    lambda t: torch.asarray(t, copy=True, requires_grad=False),
    lambda t: torch.zeros(1).new_tensor(t),
    lambda t: torch.zeros(1, device=t.device).new(t),
    lambda t: torch.sparse_coo_tensor([range(len(t))], t, check_invariants=True).to_dense(),
    torch.autograd.Variable,
    _given_as_data,
]


def builds_tensors_from_its_own(job):
    job.step()
    job.backward()
    job.optimizer.step()
    param = job.params[1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch would rather see clone().
        given = param, param.data, param.grad, job.optimizer.state[param]["exp_avg"]
        built = [on_cpu([build(each)]) for each in given for build in CONSTRUCTORS]
    job.model.zero_grad()
    torch.as_tensor(param, dtype=torch.float64).sum().backward()
    return built, on_cpu([param.grad])


def reads_and_clips_gradients(job):
    job.backward()
    seen = [job.clip(5.0), on_cpu(param.grad for param in job.params)]
    seen.append(nn.utils.clip_grad_norm_(job.params, 1000.0).cpu())  # Harmless.
    seen.append(nn.utils.clip_grad_norm_(job.params, 1.0).cpu())
    seen.append([param.grad.abs().max().item() for param in job.params])
    job.optimizer.step()
    return seen, job.weights()


def edits_gradients(job):
    job.backward()
    nn.utils.clip_grad_value_(job.params, 0.125)
    job.params[0].grad[3] = 0
    job.params[1].grad = torch.ones_like(job.params[1])
    job.params[2].grad += job.params[0].grad
    norm = job.clip(1.0)
    job.optimizer.step()
    return norm, job.weights()


def clips_with_a_parameter_of_its_own(job):
    extra = nn.Parameter(torch.ones(8))
    loss = job.call(0) + (3 * extra).sum()
    getattr(job.optimizer, "scale", lambda same: same)(loss).backward()
    norms = [job.clip(limit, [*job.params, extra]) for limit in (2.0, 1.0)]
    job.optimizer.step()
    return norms, extra.grad, job.weights()


def writes_through_numpy(job):
    if job.params[0].is_cuda:
        return None  # There torch refuses.
    arrays = [param.detach().numpy() for param in job.params]
    for _ in range(2):
        job.step()
        arrays[0][:8] = 0
        np.multiply(arrays[2], 0.5, out=arrays[2])
    job.params[3].data.numpy()[1] += 1
    job.step()
    return job.weights(), [array.copy() for array in arrays]


def saves_and_restores_the_optimizer(job):
    job.step(2)
    file = io.BytesIO()
    torch.save(job.optimizer.state_dict(), file)
    job.step()
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    job.optimizer.load_state_dict(copy.deepcopy(saved))
    job.step()
    return saved["state"], job.weights()


def thaws_a_layer(job):
    job.step(2)
    job.model.requires_grad_(True)
    job.step(2)
    return job.weights()


def adds_a_group(job):
    job.step(2)
    job.optimizer.add_param_group({"params": job.params[2:], "lr": 1e-3})
    job.step(2)
    return job.weights()


def _random_view(dice, tensor):
    views = [
        lambda t: t,
        lambda t: t.data,
        lambda t: t.detach(),
        lambda t: t[dice.randrange(len(t))] if t.ndim > 1 else t[1:],
        lambda t: t.transpose(0, -1),
        lambda t: t[..., ::2],
        lambda t: t.view(-1) if t.is_contiguous() else t,
        lambda t: t.chunk(2)[-1],
    ]
    for _ in range(dice.randrange(3)):
        tensor = dice.choice(views)(tensor) if len(tensor) > 1 else tensor
    return tensor


def _random_statements(dice, job, held, seen):
    def pick():
        return _random_view(dice, dice.choice(job.params))

    def like(tensor):
        return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(len(seen))).to(
            tensor.device
        )

    def edit(tensor):
        rows = torch.tensor([0, len(tensor) - 1], device=tensor.device)
        dice.choice(
            [
                lambda: tensor.mul_(0.999),
                lambda: tensor.add_(like(tensor), alpha=1e-4),
                lambda: tensor.lerp_(like(tensor), 1e-3),
                lambda: tensor.clamp_(-1.2345, 1.2345),
                lambda: tensor.copy_(like(tensor)),
                lambda: tensor.masked_fill_(like(tensor) > 1, 0.1),
                lambda: tensor.__setitem__(rows, 0.3),
                lambda: tensor.index_fill_(0, rows, 0.7),
                lambda: torch.add(tensor, 1e-5, out=tensor.data),
            ]
        )()

    def rebind():
        param = dice.choice(job.params)
        param.data = param.data * 1.001

    def train():
        with torch.enable_grad():
            job.backward()
        seen.append(job.clip(dice.choice([1.0, 100.0])))
        seen.append(_random_view(dice, dice.choice(job.params).grad).cpu().clone())
        job.optimizer.step()
        job.optimizer.zero_grad(set_to_none=dice.random() < 0.7)

    def round_trip():
        saved = copy.deepcopy(job.model.state_dict())
        edit(pick())
        job.model.load_state_dict(saved)

    return [
        lambda: seen.append(pick().cpu().clone()),
        lambda: seen.append(pick().square().mean().cpu()),
        lambda: seen.append(on_cpu(copy.deepcopy(job.model).parameters())),
        lambda: held.append(pick().detach()),
        lambda: edit(dice.choice(held) if held else pick()),
        lambda: edit(pick()),
        lambda: torch._foreach_mul_([param.data for param in job.params], 1.0001),
        lambda: torch._foreach_lerp_(job.params[:1], job.params[2:3], 0.01),
        lambda: job.params[2].copy_(job.params[0]),
        rebind,
        round_trip,
        train,
        train,
    ]


@torch.no_grad()
def runs_a_random_program(job, seed):
    dice, held, seen = random.Random(seed), [], []
    statements = _random_statements(dice, job, held, seen)
    for _ in range(30):
        dice.choice(statements)()
    return seen, on_cpu(held), job.weights()


# Each with what its job starts as.
HABITS = {
    keeps_an_ema: {},
    adds_noise_and_takes_it_off: {},
    decays_by_hand: {},
    keeps_its_weights_in_one_buffer: {},
    swaps_an_ema_in_and_out: {},
    saves_in_every_way: {},
    builds_tensors_from_its_own: {},
    reads_and_clips_gradients: {},
    edits_gradients: {},
    clips_with_a_parameter_of_its_own: {},
    writes_through_numpy: {},
    masks_a_gradient_in_a_hook: {},
    looks_at_a_plain_backward_pass_between_steps: {},
    makes_gradients_much_larger: {},
    replaces_the_optimizers_state: {},
    saves_and_restores_the_optimizer: {},
    thaws_a_layer: {"frozen": [0, 1]},
    adds_a_group: {"optimized": 2},
}


def assert_like_stock(habit, device, folder, dtype, placement, *arguments):
    start = HABITS.get(habit, {})
    expected = habit(Job(device, folder, **start), *arguments)
    actual = habit(Job(device, folder, dtype, placement, **start), *arguments)
    if expected is not None:
        torch.testing.assert_close(actual, expected, rtol=2e-6, atol=5e-7, check_device=False)


def assert_frozen_weights_stay(device, folder, dtype, placement):
    job = Job(device, folder, dtype, placement, frozen=[0, 1])
    job.step(2)
    job.model.load_state_dict(copy.deepcopy(job.model.state_dict()))
    fastoffload.save_checkpoint(folder / "saved", job.model, job.optimizer)
    saved = load_file(folder / "saved" / "model.safetensors")
    ways = [job.weights(), [saved[name] for name in job.model.state_dict()]]
    ways.append(on_cpu(fastoffload.release(job.model).parameters()))
    for weights in ways:
        torch.testing.assert_close(weights[:2], on_cpu(Terms().parameters())[:2], rtol=0, atol=0)


def assert_sums_do_not_drift(device, folder, dtype, placement, counts):
    jobs = Job(device, folder), Job(device, folder, dtype, placement)
    for count in range(1, max(counts) + 1):
        for job in jobs:
            job.backward(step=1e-3 / 3)
        if count in counts:
            expected, actual = (torch.cat([p.grad.cpu().view(-1) for p in j.params]) for j in jobs)
            assert (actual - expected).norm() < 0.005 * expected.norm(), count
