"""Every optimizer but Adam is the stock one: from any tier, on any ranks, across checkpoints."""

import copy
import dataclasses
import itertools
import math
import weakref

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adafactor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.optimization import Adafactor as T5Adafactor
from transformers.optimization import AdafactorSchedule

import fastoffload
from fastoffload._engine.prepare import engines_of
from fastoffload._optim import library
from fastoffload._optim.rules import rule_of
from fastoffload._planning.layout import TensorSpec
from support import (
    CPU,
    Net,
    assert_same_bits,
    batches,
    budget,
    small_gpu,
    stock,
    tiny_gpt2,
    train,
    weights_of,
)
from support.launch import launch
from support.ranks import my_batches, shared_budget
from support.small_gpu import SHORT, Gpu
from support.trainers import arguments, both, token_dataset, train_alike


def over_all(kind, **options):
    return lambda model: kind(model.parameters(), **options)


def muon_and_adamw(model, **options):
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    matrices, others = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    return [
        torch.optim.Muon(matrices, lr=2e-3, **options),
        torch.optim.AdamW(others, lr=1e-2, eps=1e-5),
    ]


BY_RATE = {"lr": 1e-2, "relative_step": False, "scale_parameter": False}
OPTIMIZERS = {
    "sgd": over_all(SGD, lr=0.05, weight_decay=0.1, maximize=True),
    "sgd-dampened": over_all(SGD, lr=0.05, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "lion": over_all(fastoffload.Lion, lr=1e-3, betas=(0.8, 0.95), weight_decay=0.1),
    "torch-adafactor": over_all(Adafactor, weight_decay=0.1, maximize=True),
    "adafactor": over_all(T5Adafactor, weight_decay=0.1),
    "adafactor-momentum": over_all(T5Adafactor, beta1=0.9, **BY_RATE),
    "muon": lambda model: fastoffload.MixedOptimizer(muon_and_adamw(model)),
}
VARIANTS = {
    "sgd-plain": over_all(SGD, lr=0.05),
    "sgd-nesterov": over_all(SGD, lr=0.05, momentum=0.8, nesterov=True, weight_decay=0.01),
}
ALL = OPTIMIZERS | VARIANTS
ADAFACTORS = [kind for kind in ALL if "adafactor" in kind]
each_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS)


def spec_of(optimizer, group, param):
    rule = rule_of(optimizer, group).name(group, "fp32", param.shape)
    return TensorSpec(param.numel(), 4, 0, rule=rule, shape=tuple(param.shape))


def offload(source, device, tmp_path, placement, kind, dtype=torch.float32, **settings):
    model = copy.deepcopy(source)
    optimizer, fit = ALL[kind](model), shared_budget if dist.is_initialized() else budget
    config = fit(placement, model, device, tmp_path, dtype, **settings)
    if device.type == "cpu":  # A GPU has room for activations, where the update works.
        specs = (spec_of(optimizer, g, p) for g in optimizer.param_groups for p in g["params"])
        workspace = max(spec.workspace_nbytes for spec in specs)
        config = dataclasses.replace(config, gpu_memory=config.gpu_memory + workspace)
    return fastoffload.prepare(model, optimizer, config, dtype=dtype, device=device)


def values_of(model, optimizer, keys_from=None):
    """The weights, and the state under the keys that `keys_from` has."""
    other, its_optimizer = keys_from or (model, optimizer)
    return [
        {"weight": param.detach().cpu().clone()}
        | {
            key: optimizer.state[param][key].cpu().clone()
            for key, value in its_optimizer.state[its].items()
            if key != "step" and value is not None
        }
        for param, its in zip(model.parameters(), other.parameters(), strict=True)
    ]


def assert_follows(actual, expected, kind):
    # Muon orthogonalises in bf16, so a last bit of the gradient can move its step by a hundredth.
    tolerances = {"rtol": 1e-3, "atol": 5e-5} if kind == "muon" else {"rtol": 2e-5, "atol": 1e-6}
    torch.testing.assert_close(values_of(*actual, expected), values_of(*expected), **tolerances)


def assert_resumes(kind, device, tmp_path, data, dtype):
    first, second = (
        offload(Net(depth=1, seed=seed), device, tmp_path, placement, kind, dtype)
        for seed, placement in enumerate(("ram", "all-swap"))
    )
    train(*first, data[:2])
    fastoffload.save_checkpoint(tmp_path / kind, *first)
    fastoffload.load_checkpoint(tmp_path / kind, *second)
    for pair in (first, second):
        train(*pair, data[2:])
        assert not pair[1].step_was_skipped
    assert_same_bits(values_of(*second), values_of(*first))


@pytest.mark.parametrize("kind", ALL)
def test_it_matches_stock_with_the_same_bits_in_every_tier(device, tmp_path, kind):
    source, data = Net(depth=1), batches(3, device)
    reference, results = stock(source, device, ALL[kind]), []
    assert min(train(*reference, data)[1]) > 0.5, "nothing was clipped"
    for placement in ("ram", "all-swap", "device-state"):
        pair = offload(source, device, tmp_path, placement, kind)
        train(*pair, data)
        assert bool(pair[1].stats()["swap_bytes"]) == (placement == "all-swap")
        assert_follows(pair, reference, kind)
        results.append(values_of(*pair))
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize("kind", ["lion", *ADAFACTORS])
def test_without_clipping_it_gives_stocks_bits(device, tmp_path, kind):
    source, data = Net(depth=1), batches(3, device)
    pair, reference = (
        offload(source, device, tmp_path, "ram", kind),
        stock(source, device, ALL[kind]),
    )
    for each in (pair, reference):
        train(*each, data, clip=math.inf)
    assert_same_bits(values_of(*pair, reference), values_of(*reference))


class Odd(nn.Module):
    """A scalar, a stack of matrices, and a matrix of more than one piece."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.all = nn.ParameterList(map(torch.randn, [(), (3, 5, 7), (1 << 17, 17)]))

    def forward(self, _):
        return sum(param.sin().sum() for param in self.all)


@pytest.mark.parametrize("kind", ["torch-adafactor", "adafactor-momentum"])
def test_adafactor_takes_any_shape(device, tmp_path, kind):
    source = Odd()
    pair, reference = (
        offload(source, device, tmp_path, "all-swap", kind),
        stock(source, device, ALL[kind]),
    )
    for each in (pair, reference):
        train(*each, range(2), clip=math.inf)
    assert_same_bits(values_of(*pair, reference), values_of(*reference))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_16_bits_muon_steps_the_master_as_stock_does(device, tmp_path, dtype):
    source = Net(depth=1)
    model, optimizer = offload(source, device, tmp_path, "all-swap", "muon", dtype)
    plain, theirs = stock(source, device, ALL["muon"])
    pairs = list(zip(model.parameters(), plain.parameters(), strict=True))
    for batch in batches(2, device):
        optimizer.scale(model(batch)).backward()
        optimizer.clip_grad_norm_(0.5)
        for ours, param in pairs:
            param.grad = optimizer.gradient(ours).to(device)
        for each in (optimizer, theirs):
            each.step()
            each.zero_grad()
    for ours, param in pairs:
        atol = 1e-11 if param.ndim == 2 else 1e-6  # fp16's two halves round below 2^-16.
        torch.testing.assert_close(optimizer.master_weight(ours), param.cpu(), rtol=0, atol=atol)


def test_without_master_weights_a_step_too_small_for_16_bits_counts_on_average(device):
    model = nn.Linear(256, 256, bias=False, dtype=torch.bfloat16)
    nn.init.constant_(model.weight, 1.5)
    adafactor = T5Adafactor(model.parameters(), **BY_RATE | {"lr": 1e-3})
    config = fastoffload.Config(master_weights=False, verbose=False)
    pair = fastoffload.prepare(model, adafactor, config, device=device)
    ones = torch.ones(256, dtype=torch.bfloat16, device=device)
    train(*pair, [ones], loss_of=lambda model, batch: model(batch).sum())
    assert (1.5 - model.weight.float()).mean().item() == pytest.approx(1e-3, rel=0.05)


@each_optimizer
def test_an_overflow_skips_the_whole_step(device, tmp_path, kind):
    pair = model, optimizer = offload(Net(depth=1), device, tmp_path, "ram", kind, torch.float16)
    (batch,) = batches(1, device)
    train(*pair, [batch])
    before, scale = values_of(*pair), optimizer.loss_scale
    train(*pair, [batch], loss_of=lambda *_: model(batch) * 1e6)
    assert optimizer.step_was_skipped
    assert optimizer.loss_scale == scale / 2
    assert_same_bits(values_of(*pair), before)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_checkpoint_resumes_to_the_same_bits(device, tmp_path, kind, dtype):
    assert_resumes(kind, device, tmp_path, batches(3, device), dtype)


def follows_ddp_and_resumes(device, tmp_path, kinds):
    source, data = Net(depth=1), my_batches(3, device)
    for kind in kinds:
        plain, optimizer = reference = stock(source, device, ALL[kind])
        train(DistributedDataParallel(plain), optimizer, data)
        for placement in ("ram", "all-swap"):
            pair = offload(source, device, tmp_path, placement, kind)
            train(*pair, data)
            assert_follows(pair, reference, kind)
            dist.barrier()  # The other rank may still be reading this one's state.
        assert_resumes(kind, device, tmp_path, data, torch.float32)
        dist.barrier()


def test_two_ranks_follow_ddp_and_resume_to_the_same_bits(device, tmp_path):
    kinds = ["sgd-dampened", "lion", "torch-adafactor", "adafactor"]
    kinds += ["muon"] * hasattr(torch.optim, "Muon")
    launch(follows_ddp_and_resumes, 2, device, tmp_path, kinds, device=device)


@each_optimizer
def test_its_state_dict_goes_to_stock_and_comes_back(device, tmp_path, kind):
    source, data = Net(depth=1), batches(3, device)
    reference, visitor = stock(source, device, ALL[kind]), stock(source, device, ALL[kind])
    pair = offload(source, device, tmp_path, "ram", kind)
    train(*reference, data)
    train(*visitor, data[:1])
    for giver, taker, batch in ((visitor, pair, data[1]), (pair, visitor, data[2])):
        for given, taken in zip(giver, taker, strict=True):
            taken.load_state_dict(copy.deepcopy(given.state_dict()))
        train(*taker, [batch])
    assert_follows(visitor, reference, kind)


def test_lion_by_hand():
    param = nn.Parameter(torch.tensor([1.0, 1.0, 1.0]))
    optimizer = fastoffload.Lion([param], lr=0.25, betas=(0.5, 0.75), weight_decay=2)
    for grad, expected in (
        ([8.0, 8, 0], [0.25, 0.25, 0.5]),
        ([-1.0, -4, 0], [-0.125, 0.375, 0.25]),
    ):
        param.grad = torch.tensor(grad)
        optimizer.step()
        assert param.tolist() == expected
    assert optimizer.state[param]["exp_avg"].tolist() == [1.25, 0.5, 0]


def test_a_schedule_may_turn_momentum_on_and_off(device, tmp_path):
    source, data, kind = Net(depth=1), batches(5, device), "sgd-plain"
    pairs = offload(source, device, tmp_path, "ram", kind), stock(source, device, ALL[kind])
    for pair in pairs:
        for momentum, batch in zip((0, 0.5, 0.9, 0, 0.9), data, strict=True):
            pair[1].param_groups[0].update(momentum=momentum, dampening=0.3)
            train(*pair, [batch])
    assert_follows(*pairs, kind)


@pytest.mark.parametrize(
    ("saved", "without"), [("sgd-dampened", "sgd-plain"), ("adafactor-momentum", "adafactor")]
)
def test_a_checkpoint_brings_its_momentum_to_an_optimizer_without(device, tmp_path, saved, without):
    source, data = Net(depth=1), batches(3, device)
    first, second, third = (
        offload(source, device, tmp_path, "device", kind) for kind in (saved, without, without)
    )
    train(*first, data[:2])
    fastoffload.save_checkpoint(tmp_path / "saved", *first)
    fastoffload.load_checkpoint(tmp_path / "saved", *second)
    for given, taken in zip(first, third, strict=True):
        taken.load_state_dict(copy.deepcopy(given.state_dict()))
    for pair in (first, second, third):
        train(*pair, data[2:])
        assert_same_bits(weights_of(pair[0]), weights_of(first[0]))


class Allocations(TorchDispatchMode):
    """The most bytes that the results of operations have held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {t.untyped_storage() for t in tree_leaves(args) if isinstance(t, torch.Tensor)}
        for tensor in (t for t in tree_leaves(result) if isinstance(t, torch.Tensor)):
            if (storage := tensor.untyped_storage()) not in given:
                self.sizes[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize(
    ("kind", "shape"),
    [*itertools.product(ADAFACTORS, [(128, 128), (128 * 128,)]), ("muon", (128, 128))],
    ids=str,
)
def test_the_plan_counts_what_the_librarys_step_holds(kind, shape):
    model = nn.ParameterList([torch.ones(shape), torch.ones(1), torch.ones(1, 1)])
    optimizer = ALL[kind](model)
    with Allocations() as seen:
        master, model[0].grad = torch.ones(shape), torch.ones(shape)
        optimizer.step()
    counted = spec_of(optimizer, optimizer.param_groups[0], master).workspace_nbytes
    assert 0.5 * counted < seen.peak <= counted


@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # No plan has room for its update.
def test_the_updates_memory_is_not_taken_for_that_of_activations(device, monkeypatch):
    gpu, step = Gpu(device, monkeypatch), library._run

    def large_step(*args):
        gpu.count(torch.empty(gpu.total // 3, dtype=torch.uint8, device=device))
        step(*args)

    monkeypatch.setattr(small_gpu, "adamw", ALL["adafactor"])
    monkeypatch.setattr(library, "rehearse", lambda *_: None)
    monkeypatch.setattr(library, "_run", large_step)
    pair = gpu.prepare(verbose=False)
    (engine,) = engines_of(pair[0])
    train(*pair, gpu.data(SHORT, SHORT))
    taken = engine.activation_budget._replanner.fitting.device.taken  # By earlier tests.
    assert 0 < engine.activation_budget.least_nbytes - taken < gpu.total // 4


def test_a_budget_without_room_for_the_update_is_refused_at_the_start(tmp_path):
    source = Net(depth=1)
    config = budget("ram", source, CPU, tmp_path)
    with pytest.raises(fastoffload.BudgetError, match="with its gradients and its update"):
        fastoffload.prepare(source, ALL["adafactor"](source), config, device=CPU)
    _, optimizer = offload(source, CPU, tmp_path, "ram", "adafactor")
    assert optimizer.stats()["gpu_bytes"] > config.gpu_memory


@pytest.mark.parametrize("value", [None, 2])
@pytest.mark.parametrize(
    ("kind", "flag"), [(torch.optim.Adam, "decoupled_weight_decay"), (SGD, "nesterov")]
)
def test_a_flag_counts_by_its_truth_as_in_torch(kind, flag, value):
    momentum = {"momentum": 0.9} if kind is SGD else {"eps": 1e-5}
    make = over_all(kind, lr=0.01, weight_decay=0.1, **momentum, **{flag: value})
    model, data = Net(depth=1), batches(2, CPU)
    reference = stock(model, CPU, make)
    pair = fastoffload.prepare(model, make(model), fastoffload.Config(verbose=False), device=CPU)
    for each in (pair, reference):
        train(*each, data)
    assert_follows(pair, reference, flag)


def test_a_setting_that_the_library_refuses_harms_nothing(device, tmp_path):
    pair = _, optimizer = offload(Net(depth=1), device, tmp_path, "ram", "muon")
    before, data = weights_of(pair[0]), batches(1, device)
    optimizer.param_groups[0]["ns_steps"] = 100
    with pytest.raises(fastoffload.ConfigError, match=r"Muon raises .* less than 100"):
        train(*pair, data)
    assert_same_bits(weights_of(pair[0]), before)
    optimizer.param_groups[0]["ns_steps"] = 5
    optimizer.step()
    assert not weights_of(pair[0])["embed.weight"].equal(before["embed.weight"])


def test_what_cannot_be_mixed_is_refused(tmp_path):
    model = Net(depth=1)
    muon, adamw = muon_and_adamw(model)
    with pytest.raises(fastoffload.ConfigError, match="in two optimizers"):
        fastoffload.prepare(model, [muon, SGD(model.parameters())])
    with pytest.raises(fastoffload.UnsupportedError, match="RMSprop is not supported"):
        fastoffload.prepare(model, [muon, torch.optim.RMSprop([model.layers[0][0].bias])])
    with pytest.raises(fastoffload.UnsupportedError, match="update_in_backward"):
        fastoffload.prepare(model, [muon, adamw], fastoffload.Config(update_in_backward=True))
    _, optimizer = fastoffload.prepare(model, [muon, adamw], device=CPU)
    with pytest.raises(fastoffload.ConfigError, match="optimizer=None"):
        optimizer.add_param_group({"params": []})
    saved = optimizer.state_dict()
    saved["param_groups"][0]["optimizer"] = 1
    with pytest.raises(fastoffload.ConfigError, match="in the same order"):
        optimizer.load_state_dict(saved)
    adamw.param_groups[0]["params"].append(muon.param_groups[0]["params"].pop())
    with pytest.raises(fastoffload.UnsupportedError, match="has the state of muon"):
        train(model, optimizer, batches(1, CPU))
    adamw.add_param_group({"params": []})
    with pytest.raises(fastoffload.ConfigError, match="Add it to the mixed one"):
        optimizer.step()


@pytest.mark.parametrize("way", ["alone", "mixed", "mixed-on-engine"])
def test_state_that_is_loaded_into_an_original_is_not_silently_lost(way):
    model = Net(depth=1)
    originals = muon_and_adamw(model)
    optimizer = originals[0] if way == "alone" else fastoffload.MixedOptimizer(originals)
    saved = originals[0].state_dict()
    if way != "mixed":
        _, optimizer = fastoffload.prepare(model, optimizer, device=CPU)
    originals[0].load_state_dict(saved)
    with pytest.raises(fastoffload.FastOffloadError, match="where it would be lost"):
        optimizer.step()


def test_a_list_follows_the_schedulers_of_its_members_and_takes_a_new_group(device):
    results = []
    for on_engine in (False, True):
        model = Net(depth=1).to(device)
        members = muon_and_adamw(model)
        late = members[0].param_groups[0]["params"].pop()
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in members]
        if on_engine:
            members = [fastoffload.prepare(model, members, device=device)[1]]
        for index, batch in enumerate(batches(3, device)):
            if index == 1:
                members[0].add_param_group({"params": [late], "optimizer": 0})
            model(batch).backward()
            for each in (*members, *schedulers):
                each.step()
            model.zero_grad()
        results.append(weights_of(model))
    torch.testing.assert_close(*results, rtol=1e-3, atol=5e-5)


def start_accelerate(device, *, together=True, **options):
    accelerator, model = accelerate.Accelerator(cpu=device.type == "cpu", **options), Net(depth=1)
    parts = [model, *muon_and_adamw(model)]
    parts += [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in parts[1:]]
    return accelerator, *(
        accelerator.prepare(*parts) if together else map(accelerator.prepare, parts)
    )


def step_accelerate(job, batch):
    accelerator, model, *rest = job
    accelerator.backward(model(batch))
    accelerator.clip_grad_norm_(model.parameters(), 0.5)
    for optimizer, scheduler in zip(rest[:2], rest[2:], strict=True):
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


@pytest.fixture
def _fresh_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()  # A step that failed may have left it mid-way.
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.usefixtures("_fresh_accelerate")
def test_an_accelerator_steps_two_optimizers_and_resumes_them(device, tmp_path):
    data, reference = batches(3, device), start_accelerate(device)
    for batch in data:
        step_accelerate(reference, batch)
    fastoffload.enable(verbose=False)
    first, second, third = (start_accelerate(device, together=way) for way in (True, False, True))
    for batch in data[:2]:
        step_accelerate(first, batch)
    first[0].save_state(tmp_path)
    second[0].load_state(tmp_path)
    for given, taken in zip(first[1:], third[1:], strict=True):
        taken.load_state_dict(copy.deepcopy(given.state_dict()))
    for job in (first, second, third):
        step_accelerate(job, data[2])
    torch.testing.assert_close(weights_of(first[1]), weights_of(reference[1]), rtol=1e-3, atol=5e-5)
    for job in (second, third):
        assert_same_bits(weights_of(job[1]), weights_of(first[1]))
    with pytest.raises(fastoffload.UnsupportedError, match="has state on the engine"):
        first[0].prepare(other := nn.Linear(2, 2), SGD(other.parameters()))


@pytest.mark.usefixtures("_fresh_accelerate")
def test_an_accelerator_drops_no_optimizer_that_it_cannot_mix():
    fastoffload.enable(verbose=False)
    accelerator, model, other = accelerate.Accelerator(cpu=True), Net(depth=1), nn.Linear(2, 2)
    with pytest.raises(fastoffload.ConfigError, match="in two optimizers"):
        accelerator.prepare(model, SGD(model.parameters()), SGD(model.embed.parameters()))
    accelerator.prepare(model, ALL["muon"](model))
    with pytest.raises(fastoffload.ConfigError, match="mixed already"):
        accelerator.prepare(other, SGD(other.parameters()))


@pytest.mark.usefixtures("_fresh_accelerate")
def test_two_optimizers_move_one_loss_scale_once_and_see_a_hidden_overflow(device):
    fastoffload.enable(verbose=False)
    accelerator, model, muon, adamw, *_ = start_accelerate(device, mixed_precision="fp16")
    before, scale = weights_of(model), muon.loss_scale
    for halvings in (1, 2):
        accelerator.backward(model(batches(1, device)[0]) * 1e6)
        for param in model.parameters():
            param.grad.nan_to_num_(0, 0, 0)
        for optimizer in (muon, adamw):
            optimizer.step()
            assert optimizer.step_was_skipped
            optimizer.zero_grad()
        assert adamw.loss_scale == scale / 2**halvings
    assert_same_bits(weights_of(model), before)


@pytest.mark.usefixtures("_fresh_accelerate")
def test_two_models_may_take_turns_as_in_a_gan(device):
    def run():
        torch.manual_seed(0)
        accelerator = accelerate.Accelerator(cpu=device.type == "cpu")
        maker, judge = nn.Linear(4, 4), nn.Linear(4, 1)
        maker, making = accelerator.prepare(maker, SGD(maker.parameters(), lr=0.1, momentum=0.9))
        judge, judging = accelerator.prepare(judge, Adafactor(judge.parameters()))
        for noise in torch.randn(3, 2, 4).to(device):
            made = maker(noise)
            for optimizer, sign, sample in ((judging, 1, made.detach()), (making, -1, made)):
                optimizer.zero_grad()
                accelerator.backward(sign * judge(sample).sigmoid().sum())
                optimizer.step()
        return weights_of(nn.Sequential(maker, judge))

    expected = run()
    fastoffload.enable(verbose=False)
    torch.testing.assert_close(run(), expected)


@pytest.mark.parametrize("optim", ["sgd", "lion_32bit", "adafactor"])
def test_trainer_takes_it_by_name(device, tmp_path, optim):
    options = {"max_steps": 3, "max_grad_norm": 0, "adam_beta2": 0.99}
    theirs, ours = both(tiny_gpt2, device, tmp_path, "device", **options)
    theirs.args.optim = ours.args.optim = transformers.training_args.OptimizerNames(optim)
    if optim == "lion_32bit":
        theirs.optimizer_cls_and_kwargs = fastoffload.Lion, {"lr": 1e-3}
    train_alike(theirs, ours)
    tolerances = {"rtol": 1e-6, "atol": 1e-8} if optim == "sgd" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(weights_of(ours.model), weights_of(theirs.model), **tolerances)


@pytest.mark.parametrize("kind", ["adafactor", "muon"])
def test_trainer_takes_an_optimizer_and_resumes_it_from_stocks_checkpoint(device, tmp_path, kind):
    def run(cls, name, resume=None):
        model = tiny_gpt2(n_layer=1)
        optimizer = ALL[kind](model)
        schedule = AdafactorSchedule(optimizer) if kind == "adafactor" else None
        options = {"max_steps": 3, "max_grad_norm": 0, "save_strategy": "steps", "save_steps": 2}
        args = arguments(tmp_path / name, device, logging_strategy="no", **options)
        trainer = cls(model, args, train_dataset=token_dataset(), optimizers=(optimizer, schedule))
        trainer.train(resume and str(tmp_path / resume / "checkpoint-2"))
        return weights_of(model), [float(rate) for rate in trainer.lr_scheduler.get_last_lr()]

    expected, ours = run(transformers.Trainer, "stock"), run(fastoffload.Trainer, "ours")
    assert_same_bits(run(fastoffload.Trainer, "resumed", "ours"), ours)
    for actual in (ours, run(fastoffload.Trainer, "adopted", "stock")):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=5e-5)
