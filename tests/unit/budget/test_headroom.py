"""The room for activations follows what passes use. Without a GPU, a fake gauge measures."""

import copy

import pytest
import torch

import fastoffload
from fastoffload._budget.peak_history import PeakHistory, Size
from fastoffload._checkpoint import stored
from fastoffload._engine.prepare import engines_of
from support import (
    assert_same_bits,
    offload,
    train,
    weights_of,
)
from support.checkpoints import whole_state
from support.small_gpu import DEPTH, LONG, SHORT, Gpu


@pytest.fixture
def gpu(device, monkeypatch):
    return Gpu(device, monkeypatch)


@pytest.mark.parametrize("spare_tier", ["ram", "swap"])
def test_memory_is_taken_from_evidence_and_given_back_for_a_longer_batch(
    gpu, tmp_path, spare_tier, capsys
):
    data = gpu.data(SHORT, SHORT, *[SHORT, LONG] * 3)
    expected = gpu.reference(data, tmp_path, accumulate=2)
    settings = {"swap_dir": tmp_path, "host_memory": gpu.state // 4} if spare_tier == "swap" else {}
    model, optimizer = gpu.prepare(**settings)
    cached = model.layers[-1][1].weight.data[3]
    held = []
    log = train(
        model, optimizer, data, accumulate=2, after_step=lambda _, o: held.append(o.stats())
    )

    assert held[0]["gpu_bytes"] > gpu.state > gpu.total / 2
    assert held[1]["gpu_bytes"] < 0.3 * gpu.total
    assert (held[1]["swap_bytes"] > 0) == (spare_tier == "swap")
    assert held[3]["gpu_bytes"] == held[2]["gpu_bytes"] <= held[1]["gpu_bytes"]
    assert_same_bits((log, weights_of(model)), expected)
    assert_same_bits(cached.cpu(), expected[1][f"layers.{DEPTH - 1}.1.weight"][3])
    assert "for activations, as measured" in capsys.readouterr().err


def test_a_need_that_is_predicted_at_every_step_moves_arrays_once(gpu):
    model, optimizer = gpu.prepare()
    held, sizes = [], []

    def note(*_):
        held.clear()  # So no peak ever has both it and the activations.
        sizes.append(optimizer.stats()["gpu_bytes"])

    def hold(*_):
        sizes.append(optimizer.stats()["gpu_bytes"])
        held.append(torch.empty(gpu.total // 5, dtype=torch.uint8, device=gpu.device))
        gpu.count(held[0])

    model.layers[0].register_forward_pre_hook(note)
    train(model, optimizer, gpu.data(*[(4, 24)] * 5), after_step=hold)
    assert len(set(sizes[-5:])) == 1


def test_a_first_pass_may_need_more_than_half(gpu, tmp_path):
    data = gpu.data(LONG, LONG)
    expected = gpu.reference(data, tmp_path)
    model, optimizer = gpu.prepare()
    assert_same_bits((train(model, optimizer, data), weights_of(model)), expected)


def test_with_nowhere_to_give_memory_the_setting_is_named(gpu):
    model, optimizer = gpu.prepare(host_memory=gpu.state // 4)
    train(model, optimizer, gpu.data(SHORT))
    with pytest.raises(torch.OutOfMemoryError, match="raise host_memory or set swap_dir"):
        train(model, optimizer, gpu.data(LONG))


def test_state_can_be_loaded_before_there_is_evidence(gpu, tmp_path):
    data = gpu.data(SHORT, SHORT)
    expected = gpu.reference(data, tmp_path)[1]
    first, optimizer = offload(gpu.source, gpu.device, tmp_path, "ram")
    train(first, optimizer, data[:1])
    gpu.source, saved = copy.deepcopy(first).cpu(), copy.deepcopy(optimizer.state_dict())
    del first, optimizer
    model, optimizer = gpu.prepare()
    optimizer.load_state_dict(saved)
    train(model, optimizer, data[1:])
    assert_same_bits(weights_of(model), expected)


def test_repeated_inference_keeps_as_many_weights_as_fit(gpu):
    gpu.total = gpu.state * 2 // 5  # Half of it does not hold the weights, but all of it does.
    model, _ = gpu.prepare(training=False)
    (engine,) = engines_of(model)
    fetched, losses = [], []
    with torch.no_grad():
        for batch in gpu.data(*[SHORT] * 5):
            losses.append(model(batch).item())
            engine.store.pipeline.wait()
            fetched.append(engine.store.pipeline.traffic()[0])
    assert fetched[0] > 0
    assert fetched[2] == fetched[4]
    assert len(set(losses)) == 1


def test_a_decoder_step_is_not_taken_for_a_huge_batch():
    tokens = torch.zeros(4, 512, dtype=torch.long)
    evidence = PeakHistory(80_000)
    evidence.record(Size.of((), {"input_ids": tokens, "decoder_input_ids": tokens}), 3000)
    step = {"encoder_outputs": (torch.zeros(4, 512, 256),), "decoder_input_ids": tokens[:, :1]}
    with torch.no_grad():
        assert evidence.predict(Size.of((), step)) == 3000
        assert evidence.predict(Size.of((), {"input_ids": tokens.repeat(2, 1)})) == 6000
    assert evidence.predict(Size.of((), {"input_ids": tokens.repeat(1, 2)})) == 12_000


def test_moments_that_wait_for_the_first_step_are_counted_and_loaded(gpu, tmp_path):
    gpu.total //= 2
    data, settings = gpu.data(SHORT, SHORT), {"swap_dir": tmp_path, "host_memory": gpu.state // 4}
    first = gpu.prepare(**settings)
    fastoffload.save_checkpoint(tmp_path / "saved", *first)
    expected = first[1].stats()["swap_bytes"] + stored.State(first[1]).swap_to_come()
    train(*first, data[:1])
    assert 0 < expected <= first[1].stats()["swap_bytes"]
    fastoffload.save_checkpoint(tmp_path / "saved", *first)
    train(*first, data[1:])
    unbroken = whole_state(*first)
    del first
    second = gpu.prepare(**settings)
    fastoffload.load_checkpoint(tmp_path / "saved", *second)
    train(*second, data[1:])
    assert_same_bits(whole_state(*second), unbroken)
