"""An error or an interrupt in forward or backward leaves the engine usable."""

import collections
import io
import itertools
import math
import sys
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import fastoffload
from fastoffload._compute import bundles
from fastoffload._grads.gradients import Gradients
from fastoffload._params import parameters
from fastoffload._ranks import connection
from fastoffload._ranks.transport import Transport
from fastoffload._ranks.world import Ranks
from support import CPU, PLACEMENTS, Net, assert_same_bits, batches, offload, train
from support import ranks as rank_support
from support.checkpoints import whole_state
from support.features import spill_activations
from support.launch import launch
from support.mishaps import InterruptAt, ignores_late_scopes

pytestmark = ignores_late_scopes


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
@pytest.mark.parametrize(("failure", "stride"), [(OutOfMemoryAt, 13), (InterruptAt, 131)])
def test_a_failed_pass_changes_no_later_bit(
    failure, stride, placement, reentrant, device, tmp_path
):
    if failure is InterruptAt and device.type == "cuda":
        pytest.skip("on a GPU, backward runs on a thread that takes no signal")
    first = PLACEMENTS.index(placement) * stride // len(PLACEMENTS)
    assert fails_then_trains(failure, stride, placement, reentrant, device, tmp_path, first) > 2


def test_a_pass_that_is_interrupted_as_it_begins_does_not_hide_the_next(tmp_path, monkeypatch):
    spill_activations(monkeypatch)
    data = batches(1, CPU)
    for nth in range(30):
        model, optimizer = offload(Net(width=16, depth=1), CPU, tmp_path, "ram")
        with pytest.raises(KeyboardInterrupt), InterruptAt(nth):
            model(*data)
        model(*data)
        assert optimizer._engine.activation_budget.offload.most_nbytes, nth


@pytest.mark.parametrize(
    "hook", [bundles.Bundles.receive, parameters._DirectGradient.__call__, Gradients.put]
)
def test_a_gradient_that_an_interrupt_kept_from_the_engine_is_cleared_too(hook, tmp_path):
    class Penalty(torch.autograd.Function):  # Its gradient goes to the parameter itself.
        forward = staticmethod(lambda _, weight: weight.sum())
        backward = staticmethod(lambda _, grad: grad.expand(32, 16))

    def loss_of(model, batch):
        return model(batch) + Penalty.apply(model.layers[0][1].weight)

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code is hook.__code__:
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


def strides(*quick):
    """For each of the two failures: a sample, and every moment."""
    failures = (OutOfMemoryAt, InterruptAt)
    every = [pytest.param(each, 1, marks=pytest.mark.slow) for each in failures]
    return pytest.mark.parametrize(
        ("failure", "stride"), [*zip(failures, quick, strict=True), *every]
    )


@pytest.mark.parametrize("reentrant", [None, False, pytest.param(True, marks=pytest.mark.slow)])
@strides(7, 257)
def test_a_failed_pass_that_spills_changes_no_later_bit(
    failure, stride, reentrant, tmp_path, monkeypatch
):
    def trained(*pair):
        return train(*pair, data[1:]), whole_state(*pair)

    net, data = Net(width=16, depth=1, reentrant=reentrant), batches(2, CPU, shape=(1, 6))
    expected = trained(*offload(net, CPU, tmp_path, "ram"))
    spill_activations(monkeypatch)
    for nth in itertools.count(0, stride):
        model, optimizer = offload(net, CPU, tmp_path, "ram")  # Its first pass makes the pools.
        chance, spilling = failure(nth), optimizer._engine.activation_budget.offload
        with suppress(failure.error), chance:
            model(data[0]).backward()
        optimizer.zero_grad()
        assert_same_bits(trained(model, optimizer), expected)
        assert spilling.nbytes == 0, nth
        assert len(spilling.pages.free) == spilling.pages.count > 0, nth
        if chance.left >= 0:
            break
    assert spilling.most_nbytes and nth > 5 * stride


@pytest.mark.slow
def test_a_failed_pass_with_activations_in_swap_changes_no_later_bit(tmp_path, monkeypatch):
    net, data = Net(width=32, depth=4, reentrant=False), batches(2, CPU, shape=(2, 17))
    pair = offload(net, CPU, tmp_path, "part-swap")
    expected = train(*pair, data[1:]), whole_state(*pair)
    spill_activations(monkeypatch, page_nbytes=4096, ram_pages=4)
    for nth in itertools.count(0, 23):
        model, optimizer = offload(net, CPU, tmp_path, "part-swap")
        chance = InterruptAt(nth)
        with suppress(KeyboardInterrupt), chance:
            model(data[0]).backward()
        optimizer.zero_grad()
        actual = train(model, optimizer, data[1:]), whole_state(model, optimizer)
        assert_same_bits(actual, expected)
        pages = optimizer._engine.activation_budget.offload.pages
        assert len(pages.free) == 4 and len(pages.free_slots) == len(pages._slots) > 0, nth
        if chance.left >= 0:
            break


@pytest.mark.parametrize("placement", ["part-swap", "device-state"])
@strides(7, 211)
def test_a_failed_pass_that_updates_leaves_a_whole_step_or_refuses(
    failure, stride, placement, tmp_path, monkeypatch
):
    net, data = Net(width=16, depth=1), batches(2, CPU, shape=(1, 6))
    reference, states = offload(net, CPU, tmp_path, "ram"), []
    for batch in (*data, data[1]):
        train(*reference, [batch], clip=math.inf)
        states.append(whole_state(*reference))
    endings = collections.Counter()
    for nth in itertools.count(0, stride):
        model, optimizer = offload(net, CPU, tmp_path, placement, update_in_backward=True)
        train(model, optimizer, data[:1], clip=math.inf)
        chance = failure(nth)
        with suppress(failure.error), chance:
            model(data[1]).backward()
        endings[goes_on_or_refuses(model, optimizer, data[1:], states, tmp_path / "saved")] += 1
        if chance.left >= 0:
            break
    assert endings.keys() == {"not begun", "refused", "finished"}


def goes_on_or_refuses(model, optimizer, data, states, folder):
    """`states` are those before the step that failed, after it, and after another."""
    with suppress(fastoffload.UnsupportedError):  # Too late, if the pass had finished.
        optimizer.zero_grad()
    try:
        found = whole_state(model, optimizer)
    except fastoffload.EngineError:
        for use in (
            optimizer.step,
            lambda: train(model, optimizer, data, clip=math.inf),
            lambda: fastoffload.save_checkpoint(folder, model, optimizer),
            lambda: torch.save(model.state_dict(), io.BytesIO()),
            lambda: torch.save(optimizer.state_dict(), io.BytesIO()),
        ):
            with pytest.raises(fastoffload.EngineError, match=r"half updated.*last checkpoint"):
                use()
        return "refused"
    is_finished = int(found["embed.weight/step"] == 2)
    assert_same_bits(found, states[is_finished])
    optimizer.step()
    train(model, optimizer, data, clip=math.inf)
    assert_same_bits(whole_state(model, optimizer), states[is_finished + 1])
    return "finished" if is_finished else "not begun"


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
    transport, calls = optimizer._engine.store.transport, itertools.count()

    def start_packed(*args):
        if next(calls) == nth and dist.get_rank() in failing:
            raise torch.OutOfMemoryError
        return Transport.start_packed(transport, *args)

    transport.start_packed = start_packed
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
    connection._GRACE_SECONDS = 0
    ranks = Ranks.current()
    if ranks.rank:
        ranks.connection.hang_up(KeyboardInterrupt())
        return
    with (
        pytest.raises(fastoffload.EngineError, match="rank 1 has closed its connection"),
        ranks.connection.talking("exchanging"),
    ):
        ranks.connection.poll(lambda: False)


def test_a_wait_on_the_gpu_ends_when_another_rank_hangs_up():
    launch(loses_a_rank_under_nccl, 2, machines=2)
