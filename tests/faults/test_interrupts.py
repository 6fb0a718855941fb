"""Ctrl-C ends every wait."""

import os
import select
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist

import fastoffload
from fastoffload._files import files
from fastoffload._ranks import requests
from fastoffload._ranks.transport import Transport
from fastoffload._ranks.world import Ranks
from support import CPU, Net, assert_same_bits, batches, offload, train
from support import ranks as rank_support
from support.checkpoints import whole_state
from support.launch import Job
from support.mishaps import HANG_SECONDS, ctrl_c, ends_quietly


def waits(swap_dir):
    """By name: what both ranks do first, which returns what rank 0 then does alone."""
    data = torch.ones(1 << 20)

    def on_ranks(wait):
        return lambda: lambda ranks=Ranks.current(): wait(ranks)  # noqa: B008

    def transport():
        made = Transport(CPU, 0)
        return lambda: made.finish(made.start([(data, 1)], [(data.clone(), 1)]))

    def broadcast():
        ranks = Ranks.current()
        if ranks.rank:  # It comes to the meeting, and then sends nothing.
            ranks.meet(f"taking {data.nbytes:,} bytes from rank 1")
        return lambda: ranks.broadcast(data, 1)

    def on_engine(wait):
        def prepare():
            model, optimizer = rank_support.offload(Net(depth=1), CPU, swap_dir)
            loss = model(*batches(1, CPU))
            return lambda: wait(model, optimizer, loss)

        return prepare

    def weights():
        model, optimizer = rank_support.offload(Net(depth=1), CPU, swap_dir)
        model(*batches(1, CPU)).backward()
        if dist.get_rank():
            optimizer._engine.store.pipeline.publish = lambda _: None
        optimizer.step()
        return lambda: model(*batches(1, CPU))

    return {
        "meet": on_ranks(Ranks.barrier),
        "gather": on_ranks(lambda ranks: ranks.gather("notes")),
        "broadcast": broadcast,
        "send": on_ranks(lambda ranks: ranks.send(data, 1)),
        "receive": on_ranks(lambda ranks: ranks.receive(data, 1)),
        "nccl": on_ranks(lambda ranks: ranks.connection.poll(lambda: False)),
        "wire": transport,
        "backward": on_engine(lambda _, __, loss: loss.backward()),
        "step": on_engine(lambda _, optimizer, __: optimizer.step()),
        "save": on_engine(lambda *both: fastoffload.save_checkpoint(swap_dir / "saved", *both[:2])),
        "weights": weights,
    }


def interrupts_each_wait(folder):
    kept = []
    for name, prepare in waits(folder).items():
        Ranks._latest = None  # The last one has hung up.
        kept.append(prepare())
        if dist.get_rank() == 0:
            start = time.monotonic()
            with ctrl_c():
                kept[-1]()
            (folder / name).write_text(f"{time.monotonic() - start - 0.3:.3f}")
        dist.barrier()
        if name not in ("nccl", "weights"):
            with pytest.raises(fastoffload.EngineError, match="resume from the last checkpoint"):
                Ranks.current().barrier()
        dist.barrier()
    return kept


def test_ctrl_c_ends_each_wait_for_another_rank_which_is_then_told(tmp_path, record_property):
    with Job(interrupts_each_wait, 2, tmp_path) as job:
        ends_quietly(job, 0, 1)
    record_property("seconds", {name: (tmp_path / name).read_text() for name in waits(tmp_path)})


def test_a_rank_that_stops_answering_tells_those_in_its_queue():
    server = requests.Requests(lambda _: None, across_machines=False)
    with socket.socket(socket.AF_UNIX) as silent, socket.socket(socket.AF_UNIX) as queued:
        for each in (silent, queued):
            each.connect(server.address.name)
        server.close()
        silent.close()
        assert select.select([queued], [], [], HANG_SECONDS)[0]


def waits_alone(ready, is_connected):
    if is_connected:
        Ranks.current()
    if dist.get_rank():
        time.sleep(10 * HANG_SECONDS)
    with ctrl_c():
        fastoffload.prepare(Net(depth=1), None, device=CPU)
    ready.touch()


@pytest.mark.parametrize("is_connected", [pytest.param(False, marks=pytest.mark.slow), True])
def test_an_interrupted_rank_exits_without_the_one_it_waited_for(is_connected, tmp_path):
    with Job(waits_alone, 2, tmp_path / "ready", is_connected) as job:
        ends_quietly(job, 0)
        assert (tmp_path / "ready").exists()
        assert job.is_running(1)


def test_ctrl_c_ends_a_save_and_a_load_on_a_slow_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("fastoffload._files.jobs._THREAD_COUNT", 1)
    data = batches(2, CPU)
    model, optimizer = offload(Net(), CPU, tmp_path)
    train(model, optimizer, data[:1])
    fastoffload.save_checkpoint(tmp_path / "saved", model, optimizer)
    saved = whole_state(model, optimizer)
    train(model, optimizer, data[1:])

    for cls, name, call in (
        (files.OutputFile, "write", fastoffload.save_checkpoint),
        (files.InputFile, "read", fastoffload.load_checkpoint),
    ):
        original, calls = getattr(cls, name), []

        def slowly(*args, original=original, calls=calls):
            if threading.current_thread() is not threading.main_thread():
                calls.append(1)
                time.sleep(0.1)
                if len(calls) == 1:
                    os.kill(os.getpid(), signal.SIGINT)
            return original(*args)

        with monkeypatch.context() as patch, ctrl_c(HANG_SECONDS):
            patch.setattr(cls, name, slowly)
            call(tmp_path / "saved", model, optimizer)
        assert calls
        assert not [each for each in threading.enumerate() if "fo-checkpoint" in each.name]
    assert os.listdir(tmp_path) == ["saved"]
    fastoffload.load_checkpoint(tmp_path / "saved", model, optimizer)
    assert_same_bits(whole_state(model, optimizer), saved)
