"""A step or a load that breaks off leaves nothing half done to be trained on or saved."""

import copy
import faulthandler
import math
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import fastoffload
from fastoffload import EngineError, UnsupportedError, _native
from fastoffload._checkpoint import filling, state
from fastoffload._checkpoint.stored import State
from fastoffload._system import signals
from support import CPU, Net, assert_same_bits, batches, offload, train
from support import ranks as rank_support
from support.checkpoints import whole_state
from support.launch import launch
from support.mishaps import press_ctrl_c, run_out_of_memory

pytestmark = pytest.mark.usefixtures("heeding_ctrl_c")


def before_call(monkeypatch, owner, name, nth, action):
    original, calls = getattr(owner, name), iter(range(1, 1000))

    def interposed(*args, **kwargs):
        if next(calls) == nth:
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interposed)


@pytest.fixture
def on_device(device, tmp_path):
    return lambda: offload(Net(), device, tmp_path, "device-state")


def assert_all_is_refused(model, optimizer, folder, device, words):
    for use in (
        lambda: train(model, optimizer, batches(1, device)),
        lambda: fastoffload.save_checkpoint(folder / "saved", model, optimizer),
        lambda: fastoffload.save_checkpoint(folder / "saved", model),
        lambda: fastoffload.export_fp32(folder / "saved", model),
        lambda: torch.save(model.state_dict(), folder / "pickled"),
        model.embed.weight.sum,
        lambda: fastoffload.release(model),
    ):
        with pytest.raises(EngineError, match=words):
            use()
    assert not (folder / "saved").exists()


def test_after_an_update_that_raises_all_is_refused(on_device, device, tmp_path, monkeypatch):
    model, optimizer = on_device()
    before_call(monkeypatch, _native, "update", 1, run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        train(model, optimizer, batches(1, device))
    words = "step broke off part way .*out of memory.* resume from the last checkpoint"
    with pytest.raises(EngineError, match=words):
        optimizer.step()
    assert_all_is_refused(model, optimizer, tmp_path, device, words)


def test_ctrl_c_lets_the_step_finish_first(on_device, device, monkeypatch):
    calm, interrupted, handler = on_device(), on_device(), signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(signals, "GRACE_SECONDS", 100)
    train(*calm, batches(1, device))
    before_call(monkeypatch, _native, "update", 1, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(*interrupted, batches(1, device))
    assert_same_bits(whole_state(*interrupted), whole_state(*calm))
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.fixture
def handling():
    """Installs a handler, and gives what sends its signal."""
    previous = {}

    def install(number, action):
        previous[number] = signal.signal(number, lambda *_: action())
        return lambda: os.kill(os.getpid(), number)

    yield install
    for number, handler in previous.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda each: each.name)
def test_a_schedulers_notice_lets_the_step_finish_before_its_handler_saves(
    number, handling, on_device, device, tmp_path, monkeypatch
):
    calm, warned, loaded = on_device(), on_device(), on_device()
    train(*calm, batches(1, device))
    send = handling(number, lambda: fastoffload.save_checkpoint(tmp_path / "saved", *warned))
    handler = signal.getsignal(number)
    before_call(monkeypatch, _native, "update", 1, lambda: (send(), send()))
    train(*warned, batches(1, device))
    fastoffload.load_checkpoint(tmp_path / "saved", *loaded)
    assert_same_bits(whole_state(*loaded), whole_state(*calm))
    assert signal.getsignal(number) is handler


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_a_handler_in_c_that_chains_to_pythons_outlasts_a_step(number, handling, tmp_path):
    calls = []
    send = handling(number, lambda: calls.append(1))
    with open(tmp_path / "stacks", "w") as stacks:
        faulthandler.register(number, stacks, chain=True)
        try:
            train(*offload(Net(), CPU, tmp_path, "ram"), batches(1, CPU))
            send()
        finally:
            faulthandler.unregister(number)
    assert calls == [1]
    assert "outlasts_a_step" in (tmp_path / "stacks").read_text()


@pytest.mark.parametrize("amid", ["an update", "an update in backward", "a load"])
def test_a_save_in_the_middle_of_a_change_is_refused_and_harms_nothing(amid, tmp_path, monkeypatch):
    early, refusals = "backward" in amid, []
    calm, pair = (
        offload(Net(), CPU, tmp_path, "device-state", update_in_backward=early) for _ in range(2)
    )
    train(*calm, batches(1, CPU), clip=math.inf)
    fastoffload.save_checkpoint(tmp_path / "calm", *calm)

    def save():
        with pytest.raises(UnsupportedError, match=f"middle of {amid}, .* set a flag") as refusal:
            fastoffload.save_checkpoint(tmp_path / "saved", *pair)
        refusals.append(refusal)

    if amid == "a load":
        before_call(monkeypatch, filling, "array", 4, save)
        fastoffload.load_checkpoint(tmp_path / "calm", *pair)
    else:
        before_call(monkeypatch, _native, "update", 1, save)
        train(*pair, batches(1, CPU), clip=math.inf)
    assert len(refusals) == 1
    assert not (tmp_path / "saved").exists()
    assert_same_bits(whole_state(*pair), whole_state(*calm))


def test_a_save_within_a_save_of_the_same_name_stands(tmp_path, monkeypatch):
    pair, loaded = (offload(Net(), CPU, tmp_path, "ram") for _ in range(2))
    train(*pair, batches(1, CPU))

    def save():
        fastoffload.save_checkpoint(tmp_path / "saved", *pair)

    before_call(monkeypatch, state, "save", 1, save)
    with pytest.raises(UnsupportedError, match="Another save"):
        save()
    fastoffload.load_checkpoint(tmp_path / "saved", *loaded)
    assert_same_bits(whole_state(*loaded), whole_state(*pair))


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_does_not_wait_for_a_step_that_hangs(
    presses, on_device, device, tmp_path, monkeypatch
):
    def hang():
        for _ in range(presses):
            press_ctrl_c()
        for _ in range(6000):
            time.sleep(0.01)

    model, optimizer = on_device()
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.05 if presses == 1 else 100)
    before_call(monkeypatch, _native, "update", 1, hang)
    with pytest.raises(KeyboardInterrupt):
        train(model, optimizer, batches(1, device))
    assert_all_is_refused(model, optimizer, tmp_path, device, "KeyboardInterrupt")


@pytest.mark.parametrize("placement", ["ram", "all-swap"])
@pytest.mark.parametrize("nth", [4, 40], ids=["in-the-weights", "in-the-state"])
def test_a_load_that_breaks_off_is_refused_until_another_succeeds(
    nth, placement, tmp_path, monkeypatch
):
    model, optimizer = offload(Net(), CPU, tmp_path, placement)
    train(model, optimizer, batches(1, CPU))
    fastoffload.save_checkpoint(tmp_path / "first", model, optimizer)
    saved = whole_state(model, optimizer)
    train(model, optimizer, batches(1, CPU))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_call(patch, filling, "array", nth, press_ctrl_c)
        fastoffload.load_checkpoint(tmp_path / "first", model, optimizer)

    with pytest.raises(EngineError, match="load_checkpoint"):
        train(model, optimizer, batches(1, CPU))
    with pytest.raises(EngineError, match="load_checkpoint"):
        fastoffload.save_checkpoint(tmp_path / "second", model, optimizer)
    fastoffload.load_checkpoint(tmp_path / "first", model, optimizer)
    assert_same_bits(whole_state(model, optimizer), saved)


def test_new_weights_beside_the_old_state_are_refused(tmp_path, monkeypatch):
    model, optimizer = offload(Net(), CPU, tmp_path, "ram")
    fastoffload.save_checkpoint(tmp_path / "first", model, optimizer)
    train(model, optimizer, batches(1, CPU))
    before_call(monkeypatch, optimizer._engine, "require_state", 1, run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        fastoffload.load_checkpoint(tmp_path / "first", model, optimizer)
    with pytest.raises(EngineError, match="load_checkpoint"):
        fastoffload.save_checkpoint(tmp_path / "second", model, optimizer)


def test_a_checkpoint_without_moments_clears_those_of_a_load_that_broke_off(tmp_path, monkeypatch):
    calm, broken = (offload(Net(), CPU, tmp_path, "ram") for _ in range(2))
    fastoffload.save_checkpoint(tmp_path / "start", *calm)
    train(*calm, batches(1, CPU))
    fastoffload.save_checkpoint(tmp_path / "later", *calm)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_call(patch, State, "set_steps", 1, press_ctrl_c)
        fastoffload.load_checkpoint(tmp_path / "later", *broken)
    fastoffload.load_checkpoint(tmp_path / "start", *broken)
    train(*broken, batches(1, CPU))
    assert_same_bits(whole_state(*broken), whole_state(*calm))


def test_a_state_dict_that_was_loaded_in_part_is_refused(tmp_path, monkeypatch):
    model, optimizer = offload(Net(), CPU, tmp_path, "ram")
    train(model, optimizer, batches(1, CPU))
    saved, before = copy.deepcopy(optimizer.state_dict()), whole_state(model, optimizer)
    before_call(monkeypatch, optimizer._state, "_adopt", 5, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        optimizer.load_state_dict(saved)
    with pytest.raises(EngineError, match="load_checkpoint"):
        fastoffload.save_checkpoint(tmp_path / "saved", model, optimizer)
    optimizer.load_state_dict(saved)
    assert_same_bits(whole_state(model, optimizer), before)


def _one_rank_breaks_off(folder):
    model, optimizer = rank_support.offload(Net(), CPU, folder, "ram")
    if dist.get_rank() == 1:
        _native.update = lambda *_: run_out_of_memory()
    with pytest.raises((EngineError, torch.OutOfMemoryError)):
        train(model, optimizer, rank_support.my_batches(1, CPU))
        optimizer.synchronize()
    with pytest.raises(EngineError) as refusal:
        torch.save(model.state_dict(), folder / f"{dist.get_rank()}.pt")
    return str(refusal.value)


def test_the_other_ranks_cannot_save_what_one_left_half_updated(tmp_path):
    first, second = launch(_one_rank_breaks_off, 2, tmp_path)
    assert "another rank" in first
    assert "broke off" in second
