"""Ctrl-C ends every wait, an error in a pass leaves the engine usable, and exit is clean."""

import collections
import contextlib
import fcntl
import gc
import inspect
import itertools
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import fastoffload
import rank_support
from checkpoint_support import whole_state
from fastoffload._checkpoint import files
from fastoffload._engine import line, siblings
from fastoffload._engine.ranks import Ranks
from fastoffload._engine.siblings import Siblings
from fastoffload._engine.wire import Wire
from launch import Job, launch, until
from support import PLACEMENTS, Net, adamw, assert_same_bits, batches, budget, offload, train

CPU = torch.device("cpu")
ENGINE_CODE = (str(Path(fastoffload.__file__).parent), contextlib.__file__)
HANG_SECONDS = 30  # What is waited for never comes, so this is a limit on a hang and not a speed.

# An interrupt inside contextlib leaves a generator to the collector, which closes it after autograd
# has already dropped the hooks that it set.
pytestmark = pytest.mark.filterwarnings("ignore:Exception ignored.*generator object forward")


@contextmanager
def ctrl_c(seconds=0.3):
    timer = threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def ends_quietly(job, *ranks):
    for rank in ranks:
        assert job.end_of(rank, 2 * HANG_SECONDS) == (0, "")


# Waits for a rank that is alive, and does not come.


def waits(swap_dir):
    """By name: what both ranks do first, which returns what rank 0 then does alone."""
    data = torch.ones(1 << 20)

    def on_ranks(wait):
        return lambda: lambda ranks=Ranks.current(): wait(ranks)  # noqa: B008

    def wire():
        made = Wire(CPU, 0)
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
            optimizer._engine.pipeline.publish = lambda _: None
        optimizer.step()
        return lambda: model(*batches(1, CPU))

    return {
        "meet": on_ranks(Ranks.barrier),
        "gather": on_ranks(lambda ranks: ranks.gather("notes")),
        "broadcast": broadcast,
        "send": on_ranks(lambda ranks: ranks.send(data, 1)),
        "receive": on_ranks(lambda ranks: ranks.receive(data, 1)),
        "nccl": on_ranks(lambda ranks: ranks.line.poll(lambda: False)),
        "wire": wire,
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


def waits_for_a_sibling():
    # Its parent is this test's own process, so that no other test's ranks wait for the lock.
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    code = 1
    try:
        fcntl.flock(os.open(f"/proc/{os.getppid()}", os.O_RDONLY), fcntl.LOCK_EX)
        before = os.listdir("/proc/self/fd")
        with ctrl_c():
            Siblings(2).share(torch.ones(1 << 16), None)
        siblings.PATIENCE_SECONDS = 0.05
        with pytest.warns(fastoffload.FallbackWarning, match="has held the lock"):
            assert Siblings(2).share(torch.ones(1 << 16), None) is None
        code = int(os.listdir("/proc/self/fd") != before)
    finally:
        os._exit(code)


def test_ctrl_c_or_time_ends_the_wait_for_a_sibling_that_loads():
    launch(waits_for_a_sibling, 1)


def test_ctrl_c_ends_a_save_and_a_load_on_a_slow_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("fastoffload._checkpoint.jobs._THREAD_COUNT", 1)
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


# Errors in a pass. Each way of failing is made for the `nth` chance, and may run out of them.


class OutOfMemoryAt(TorchDispatchMode):
    """Any operation of torch's, the engine's own allocations included."""

    error = torch.OutOfMemoryError

    def __init__(self, nth):
        super().__init__()
        self.left = nth

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.left -= 1
            if self.left == -1:
                raise self.error("out of memory")
        return func(*args, **(kwargs or {}))


class InterruptAt:
    """Wherever Python runs a signal handler in the engine: entering a function, or leaving C."""

    error = KeyboardInterrupt

    def __init__(self, nth):
        self.left = nth

    def _event(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(ENGINE_CODE):
            # Not on resuming a generator: raised from here, it would skip that one's handlers.
            if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
                return
            self.left -= 1
            if self.left == -1:
                raise self.error

    def __enter__(self):
        sys.setprofile(self._event)

    def __exit__(self, *_):
        sys.setprofile(None)


def fails_then_trains(failure, stride, placement, reentrant, device, swap_dir, first=0):
    """Returns how many of the chances to fail were taken."""
    net, data = Net(width=16, depth=2, reentrant=reentrant), batches(3, device, shape=(2, 6))
    reference, broken = (offload(net, device, swap_dir, placement) for _ in range(2))
    for count, nth in enumerate(itertools.count(first, stride)):
        chance = failure(nth)
        with suppress(failure.error), chance:
            broken[0](data[0]).backward()
        (broken[0] if count % 2 else broken[1]).zero_grad()  # Trainer calls the model's.
        batch = [data[1 + count % 2]]
        assert train(*broken, batch) == train(*reference, batch), nth
        if chance.left >= 0:
            break
    assert_same_bits(whole_state(*broken), whole_state(*reference))
    return count


@pytest.mark.parametrize(
    ("placement", "reentrant"), list(zip(PLACEMENTS, itertools.cycle([None, False, True])))
)
@pytest.mark.parametrize(("failure", "stride"), [(OutOfMemoryAt, 13), (InterruptAt, 331)])
def test_a_failed_pass_changes_no_later_bit(
    failure, stride, placement, reentrant, device, tmp_path
):
    if failure is InterruptAt and device.type == "cuda":
        pytest.skip("on a GPU, backward runs on a thread that takes no signal")
    first = PLACEMENTS.index(placement) * stride // len(PLACEMENTS)
    assert fails_then_trains(failure, stride, placement, reentrant, device, tmp_path, first) > 2


@pytest.mark.parametrize("hook", ["_filled", "_fold_gradient"])
def test_a_gradient_that_an_interrupt_kept_from_the_engine_is_cleared_too(hook, tmp_path):
    def loss_of(model, batch):  # The penalty's gradient goes to the parameter itself.
        return model(batch) + model.layers[0][1].weight.square().sum()

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == hook:
            raise KeyboardInterrupt

    net, data = Net(width=16, depth=1), batches(1, CPU)
    reference, broken = (offload(net, CPU, tmp_path) for _ in range(2))
    for cleared in broken:
        loss = loss_of(broken[0], *data)
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(interrupt)
            loss.backward()
        cleared.zero_grad()
        assert train(*broken, data, loss_of=loss_of) == train(*reference, data, loss_of=loss_of)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("failure", [OutOfMemoryAt, InterruptAt])
def test_no_moment_of_a_pass_is_unsafe(failure, placement, reentrant, tmp_path, record_property):
    count = fails_then_trains(failure, 1, placement, reentrant, CPU, tmp_path)
    record_property("moments", count)
    assert count > 30


def fail_in_layers(swap_dir):
    """On one rank or on both, in either direction, in each layer."""
    data, rank = rank_support.my_batches(2, CPU), dist.get_rank()
    net = Net(width=16, depth=2, reentrant=False)
    reference, (model, optimizer) = (rank_support.offload(net, CPU, swap_dir) for _ in range(2))
    errors = itertools.cycle([ValueError, KeyboardInterrupt, torch.OutOfMemoryError])
    places = ("register_forward_hook", "register_full_backward_hook")
    for layer, place, failing in itertools.product(model.layers, places, ([0, 1], [1])):
        error = next(errors)

        def fail(*_, error=error):
            raise error

        if rank in failing:
            with getattr(layer[1], place)(fail), pytest.raises(error):
                model(data[0]).backward()
            optimizer.zero_grad()
        if len(failing) == 1 and "backward" in place:
            with pytest.raises(fastoffload.EngineError, match=r"zero_grad\(\) on every rank"):
                model(data[0]).backward()
            optimizer.zero_grad()
        assert train(model, optimizer, data[1:]) == train(*reference, data[1:])
    assert_same_bits(whole_state(model, optimizer), whole_state(*reference))


def test_two_ranks_carry_on_after_a_failed_pass(tmp_path):
    launch(fail_in_layers, 2, tmp_path)


def interrupts_one_rank(swap_dir, stride):
    """Returns how often the ranks carried on, and how often they stopped."""
    net, data = Net(width=16, depth=2), rank_support.my_batches(1, CPU)
    expected = train(*rank_support.offload(net, CPU, swap_dir), data)
    outcomes, stopped = collections.Counter(), True
    for nth in itertools.count(stride // 2, stride):
        if stopped:
            Ranks._latest = None
        model, optimizer = rank_support.offload(net, CPU, swap_dir)
        chance = InterruptAt(nth)
        if dist.get_rank() == 1:
            with suppress(KeyboardInterrupt), chance:
                model(data[0]).backward()
        was_whole = dist.get_rank() == 1 and chance.left >= 0
        try:
            if was_whole:
                optimizer.clip_grad_norm_(0.5)
                optimizer.step()
            else:
                assert starts_the_step_again(model, optimizer, data) == expected, nth
            stopped = False
        except fastoffload.EngineError as error:
            assert "resume from the last checkpoint" in str(error)
            stopped = True
        outcomes[stopped] += 1
        is_last = torch.tensor(int(was_whole))
        dist.broadcast(is_last, 1)
        if is_last:
            break
    return outcomes[False], outcomes[True]


def starts_the_step_again(model, optimizer, data):
    optimizer.zero_grad()
    try:
        return train(model, optimizer, data)
    except fastoffload.EngineError as error:
        if "zero_grad() on every rank" not in str(error):
            raise
    optimizer.zero_grad()
    return train(model, optimizer, data)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ctrl_c_on_one_rank_is_survived_by_all_or_stops_all(ranks, tmp_path, record_property):
    outcomes = launch(interrupts_one_rank, ranks, tmp_path, 37)
    record_property("carried on, stopped", outcomes[0])
    assert all(each == outcomes[0] for each in outcomes)
    assert all(outcomes[0])


def run_out_of_memory_in_an_exchange(swap_dir, failing, nth):
    data = rank_support.my_batches(2, CPU)
    net = Net(width=16, depth=2)
    reference, (model, optimizer) = (rank_support.offload(net, CPU, swap_dir) for _ in range(2))
    wire, calls = optimizer._engine.wire, itertools.count()

    def start_packed(*args):
        if next(calls) == nth and dist.get_rank() in failing:
            raise torch.OutOfMemoryError
        return Wire.start_packed(wire, *args)

    wire.start_packed = start_packed
    if dist.get_rank() in failing:
        with pytest.raises(torch.OutOfMemoryError):
            model(data[0]).backward()
        optimizer.zero_grad()
    if len(failing) == dist.get_world_size():
        assert train(model, optimizer, data) == train(*reference, data)
        assert_same_bits(whole_state(model, optimizer), whole_state(*reference))
        return
    with pytest.raises(fastoffload.EngineError, match="resume from the last checkpoint"):
        train(model, optimizer, data)


@pytest.mark.parametrize(
    ("ranks", "failing", "nth"),
    [(2, [0, 1], 1), (2, [1], 1), pytest.param(3, [0], 0, marks=pytest.mark.slow)],
)
def test_no_memory_for_an_exchange_is_survived_by_all_or_stops_all(ranks, failing, nth, tmp_path):
    launch(run_out_of_memory_in_an_exchange, ranks, tmp_path, failing, nth)


def loses_a_rank_under_nccl():
    """A transfer that never ends stands in for NCCL's."""
    line._GRACE_SECONDS = 0
    ranks = Ranks.current()
    if ranks.rank:
        ranks.line.hang_up(KeyboardInterrupt())
        return
    with (
        pytest.raises(fastoffload.EngineError, match="rank 1 has closed its connection"),
        ranks.line.talking("exchanging"),
    ):
        ranks.line.poll(lambda: False)


def test_a_wait_on_the_gpu_ends_when_another_rank_hangs_up():
    launch(loses_a_rank_under_nccl, 2, machines=2)


# Endings.


def ends_with_work_in_flight(swap_dir):
    make = rank_support.offload if dist.is_initialized() else offload
    kept = []
    for placement in ("all-swap", "ram"):
        model, optimizer = make(Net(width=256, depth=2), CPU, swap_dir, placement)
        kept.append((model, optimizer, model(*batches(1, CPU))))  # Its fetches are in flight.
        model(*batches(1, CPU)).backward()
    for _, optimizer, _ in kept:
        optimizer.step()
    return kept


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_exit_is_clean_with_an_update_in_flight(ranks, tmp_path):
    with Job(ends_with_work_in_flight, ranks, tmp_path) as job:
        ends_quietly(job, *range(ranks))
    assert os.listdir(tmp_path) == []


def resources():
    gc.collect()
    until(lambda: all(each.name != "fo-trim" for each in threading.enumerate()), "the trimmer")
    held = Path("/proc/self/maps").read_text().count("(deleted)")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), held


def drops_half_built_engines(swap_dir, stride):
    def attempt(nth):
        model = Net(width=16, depth=1)
        config, chance = budget("part-swap", model, CPU, swap_dir), InterruptAt(nth)
        with suppress(KeyboardInterrupt), chance:
            fastoffload.prepare(model, adamw(model), config, device=CPU)
        return model, chance.left < 0

    attempt(10**9)
    expected, before = dict(Net(width=16, depth=1).named_parameters()), resources()
    for nth in itertools.count(0, stride):
        model, failed = attempt(nth)
        # It is still the user's model, and can be prepared again.
        config = budget("ram", model, CPU, swap_dir)
        model, optimizer = fastoffload.prepare(model, adamw(model), config, device=CPU)
        assert_same_bits(dict(model.named_parameters()), expected)
        train(model, optimizer, batches(1, CPU))
        assert all(not torch.equal(p, expected[name]) for name, p in model.named_parameters()), nth
        if not failed:
            break
    del model, optimizer
    until(lambda: resources() == before, f"{before} descriptors, threads and mappings", 10)
    return attempt(nth * 3 // 4)


@pytest.mark.parametrize("stride", [331, pytest.param(7, marks=pytest.mark.slow)])
def test_a_prepare_that_fails_part_way_leaves_nothing_but_the_model(stride, tmp_path):
    with Job(drops_half_built_engines, 1, tmp_path, stride) as job:
        assert job.end_of(0) == (0, "")
