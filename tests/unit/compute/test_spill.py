"""Saved activations that do not fit on the GPU wait in RAM."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import fastoffload
from fastoffload._compute import activation_pages
from support import Net, adamw, assert_same_bits, batches, offload, train, weights_of
from support.features import spill_activations
from support.small_gpu import SmallGpu


class Job:
    """The inputs of its layers take 1.4 times the GPU."""

    def __init__(self, device, monkeypatch, tmp_path):
        self.device, self.tmp_path = device, tmp_path
        self.depth, self.width, rows = (96, 128, 128) if device.type == "cuda" else (32, 16, 8)
        self.data = batches(2, device, shape=(rows, 255))
        boundary = rows * 255 * self.width * 4
        self.gpu = SmallGpu(device, monkeypatch, int(self.depth * boundary / 1.4))
        monkeypatch.setattr(activation_pages, "PAGE_NBYTES", -(-boundary // 4 // 4096) * 4096)

    def reference(self, reentrant=False):
        self.source = Net(self.width, self.depth, reentrant=reentrant)
        return offload(self.source, self.device, self.tmp_path, "ram")

    def prepare(self, **settings):
        model = copy.deepcopy(self.source)
        for layer in model.layers:
            layer.register_forward_pre_hook(lambda _, inputs: self.gpu.count(inputs[0]))
        config = self.gpu.config(model, **{"verbose": False} | settings)
        return fastoffload.prepare(model, adamw(model), config, device=self.device)


@pytest.fixture
def job(device, monkeypatch, tmp_path):
    torch.use_deterministic_algorithms(True)  # Or a GPU sums an embedding's gradient in any order.
    yield Job(device, monkeypatch, tmp_path)
    torch.use_deterministic_algorithms(False)


def trained(model, optimizer, data):
    result = train(model, optimizer, data), weights_of(model)
    fastoffload.release(model)
    return result


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pass_larger_than_the_gpu_gives_the_same_bits(job, reentrant):
    expected = trained(*job.reference(reentrant), job.data)
    model, optimizer = job.prepare()
    spilling = optimizer._engine.activation_budget.offload
    assert_same_bits(trained(model, optimizer, job.data), expected)
    assert spilling.most_nbytes > 0.4 * job.gpu.total
    assert spilling.nbytes == 0
    assert len(spilling.pages.free) * activation_pages.PAGE_NBYTES >= spilling.most_nbytes


@pytest.mark.parametrize(
    ("ram_share", "room"),
    [
        (0.2, "given"),
        pytest.param(1.7, "measured", marks=pytest.mark.slow),
        pytest.param(0.2, "measured", marks=pytest.mark.slow),
        pytest.param(1.7, "given", marks=pytest.mark.slow),
    ],
)
def test_beside_swap_they_have_planned_ram_and_then_swap(job, ram_share, room, capsys):
    expected = trained(*job.reference(), job.data)
    limit = int(ram_share * job.gpu.total)
    given = {"activation_memory": "70%"} if room == "given" else {}
    model, optimizer = job.prepare(swap_dir=job.tmp_path, host_memory=limit, verbose=True, **given)
    engine, held = optimizer._engine, []
    pages = engine.activation_budget.offload.pages

    def note(*_):
        plan = engine.store.plan
        assert pages.count * activation_pages.PAGE_NBYTES <= plan.offload.ram
        held.append(optimizer.stats()["host_bytes"])

    model.head.register_forward_hook(note)
    log = train(model, optimizer, job.data)
    assert_same_bits((log, weights_of(model)), expected)
    assert limit / 2 < max(held) <= limit
    assert bool(pages.free_slots) == bool(engine.store.plan.offload.swap) == (ram_share < 1)
    assert "offloaded activations take" in capsys.readouterr().err


@pytest.mark.slow
def test_ram_for_activations_is_given_back_when_they_prove_to_fit(job):
    job.gpu.total *= 3
    job.source = Net(job.width, job.depth, job.width * job.depth, reentrant=False)
    model, optimizer = job.prepare()
    offload = optimizer._engine.activation_budget.offload
    model(job.data[0]).backward()  # It allows for logits that the fake gauge never sees.
    assert offload.pages.count
    optimizer.step()
    assert not offload.pages.count or job.device.type == "cuda"


@pytest.mark.parametrize("tier", ["ram", pytest.param("swap", marks=pytest.mark.slow)])
def test_a_group_larger_than_the_gpu_gives_the_same_bits(job, tier):
    def gradients(model, optimizer):
        halves = job.data[0].chunk(2)
        for _ in range(2):
            steps = [partial(lambda half: model(half).backward(), half) for half in halves]
            optimizer._engine.run_microbatches(steps, model)
        found = [param.grad.cpu().clone() for param in model.parameters()]
        fastoffload.release(model)
        return found

    expected = gradients(*job.reference())
    scarce = {"swap_dir": job.tmp_path, "host_memory": job.gpu.total // 5} if tier == "swap" else {}
    assert_same_bits(gradients(*job.prepare(**scarce)), expected)


def test_a_group_may_count_on_offloading(job):
    fastoffload.release(job.reference()[0])
    model, optimizer = job.prepare()
    train(model, optimizer, [job.data[0][: len(job.data[0]) * 3 // 8]])
    budget = optimizer._engine.activation_budget
    assert not any(budget.plan_for_group(1, 0).offload)
    assert budget.plan_for_group(4, 0).offload.ram > job.gpu.total  # They take 2.1 times it.


def test_a_first_pass_leaves_room_for_its_logits(job):
    boundaries = job.data[0].numel() * job.width * 4 * job.depth
    job.gpu.total = int(1.5 * boundaries)
    vocabulary = job.width * job.depth // 3  # The loss then peaks at as much again.
    job.source = Net(job.width, job.depth, vocabulary, reentrant=False)
    model, optimizer = job.prepare()

    def count_logits(_, __, logits):
        job.gpu.count(torch.empty(3 * logits.nbytes, dtype=torch.uint8))

    model.head.register_forward_hook(count_logits)
    train(model, optimizer, job.data[:1])
    assert optimizer._engine.activation_budget.offload.most_nbytes > boundaries / 2


def test_spilling_stays_within_host_memory(job):
    fastoffload.release(job.reference()[0])
    state = 16 * sum(max(param.numel(), 1024) for param in job.source.parameters())
    model, optimizer = job.prepare(host_memory=2 * state + job.gpu.total // 20)
    with pytest.raises(torch.OutOfMemoryError, match="more of host_memory free"):
        train(model, optimizer, [torch.cat(job.data * 2)])


def test_an_edit_of_a_spilled_tensor_is_refused_as_autograd_would(job):
    fastoffload.release(job.reference()[0])
    model, optimizer = job.prepare()
    train(model, optimizer, job.data[:1])
    kept = []
    model.layers[0].register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0]))
    loss = model(job.data[0])
    assert hasattr(kept[0].untyped_storage(), "_fastoffload_copy")
    kept[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Awkward(nn.Module):
    """It saves a lazy conjugate, and parts of one storage that are then edited in place."""

    def __init__(self):
        super().__init__()
        self.mix, self.cell = nn.Linear(32, 32), nn.GRUCell(32, 32)

    def forward(self, x):
        first, second = torch.fft.rfft(self.mix(x)), torch.fft.rfft(self.mix(x * x))
        return self.cell(torch.fft.irfft(first * second.conj()) / 8, self.mix(x)).square().sum()


def test_tensors_that_are_more_than_their_bytes_give_torchs_gradients(tmp_path, monkeypatch):
    spill_activations(monkeypatch)
    reference, x = Awkward(), torch.randn(16, 32)
    model, optimizer = offload(reference, torch.device("cpu"), tmp_path, "ram")
    for each in (reference, model):
        each(x).backward()
    assert optimizer._engine.activation_budget.offload.most_nbytes
    assert_same_bits(*([p.grad.clone() for p in each.parameters()] for each in (model, reference)))


class Clamped(Awkward):
    """It edits, past autograd's check, a tensor that one call has saved and the next will."""

    def forward(self, x):
        hidden = self.mix(x).relu()
        self.wait_for_copies()
        hidden.data.clamp_(max=0.1)
        return self.cell(hidden).square().sum()

    def wait_for_copies(self):
        pass


def test_a_tensor_that_is_saved_again_has_its_later_values(tmp_path, monkeypatch):
    spill_activations(monkeypatch)
    reference, x = Clamped(), torch.randn(16, 32)
    model, optimizer = offload(reference, torch.device("cpu"), tmp_path, "ram")
    model.wait_for_copies = optimizer._engine.activation_budget.offload.finish_leaving
    for each in (reference, model):
        each(x).backward()
    assert_same_bits(*([p.grad.clone() for p in each.parameters()] for each in (model, reference)))


class Sliced(Awkward):
    def forward(self, x):
        hidden = self.mix(x)
        return sum(hidden[row].sin().sum() for row in range(len(x)))


def test_a_loop_over_slices_sends_their_storage_only_a_few_times(tmp_path, monkeypatch):
    spill_activations(monkeypatch)
    reference, x = Sliced(), torch.randn(64, 32)
    model, optimizer = offload(reference, torch.device("cpu"), tmp_path, "ram")
    offloading, sent = optimizer._engine.activation_budget.offload, []
    start = offloading.start_copy
    offloading.start_copy = lambda *args, **how: sent.append(how) or start(*args, **how)
    for each in (reference, model):
        each(x).backward()
    assert 0 < sent.count({"to_device": False}) < 8
    assert_same_bits(model.mix.weight.grad.clone(), reference.mix.weight.grad)
