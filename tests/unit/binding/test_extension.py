"""No argument to the extension, and no use of what has been closed, crashes the interpreter."""

import gc
import io
import os
import random
import re
import warnings
import weakref

import pytest
import torch

import fastoffload
from fastoffload import _native
from support.launch import launch

HOST, DEVICE, SWAP = 1, 2, 3
COUNT = 3000
ADAM = (0.1, 0.9, 0.99, 1e-8, 0.0, 1.0, 1, True)
SETTINGS = (0.1, 0.9, 0.99, 1e-8, 0.0, True)
STEP = (SETTINGS, 1.0, 1)
REFUSALS = (TypeError, ValueError, OverflowError, IndexError, OSError, MemoryError, RuntimeError)
# A program of its own with tests of its own, and a switch that would only make this one slow.
LEFT_OUT = {"bench", "set_jitter"}


def valid_calls(folder):
    """Arguments that work, for every function."""
    topology, device = _native.detect_topology(), _native.open_device(-1)
    workers = _native.create_workers(topology, 1)
    sizes = 1 << 18, 1 << 18, 1, 1, 1 << 16
    staging, spare, page, sums, commons = (
        _native.create_pool(nbytes, -1, workers, device) for nbytes in sizes
    )
    opening = ((bytes(folder),), 1 << 16, 4096, 2, 0, staging, (), sums)
    swap = _native.open_swap(*opening)
    weight, moment, grad, slot = (torch.zeros(COUNT) for _ in range(4))
    half, low = torch.zeros(COUNT, dtype=torch.half), torch.zeros(COUNT, dtype=torch.short)
    state = (DEVICE, -1, moment), (SWAP, -1, (swap, 0))
    tensor = (0, COUNT, "adam", ((HOST, -1, weight), None, (HOST, -1, grad), None, *state))
    creation = ([tensor], (b"name",), workers, device, staging, 0, 8)
    pipeline = _native.create_pipeline(*creation, commons, 0, 1)
    undivided = _native.create_pipeline(*creation[:4], spare, *creation[5:], None, 0, 1)
    _native.divide_into_blocks(pipeline, [0])
    copying = (device, False, weight.clone(), ((staging, 1 << 17), (slot.clone(), 0)), 8192, None)
    return {
        **dict.fromkeys(("detect_topology", "supported_isas", "rules"), ()),
        **dict.fromkeys(("pin_pool", "unpin_pool", "pool_base"), (page,)),
        "worker_nodes": (workers,),
        **dict.fromkeys(("swap_view", "swap_backend", "sync_swap_view"), (swap,)),
        **dict.fromkeys(("swap_read", "swap_write"), (swap, page, 8 << 12)),
        **dict.fromkeys(("verify_swap_view", "seal_swap_view"), (swap, 4096, 9 << 12)),
        **dict.fromkeys(("split_master", "join_master"), (1, slot, half, low, device, None)),
        **dict.fromkeys(("fetch", "put_weight"), (pipeline, [0], [(slot, 0)], None)),
        "fetch_block": (pipeline, 0, torch.zeros(2 * COUNT), None),
        "put_grads": (pipeline, [0], [slot], [1], None),
        **dict.fromkeys(("publish", "read_ahead", "wait", "grad_sum_squares"), (pipeline, [0])),
        **dict.fromkeys(("block_layout", "wait_block", "drain_grads"), (pipeline, 0)),
        "divide_into_blocks": (undivided, [0]),
        "plan_prefetch": (pipeline, [4096], 4096),
        "visit_block": (pipeline, 0, 1),
        "hash_identities": ([{"name": 1}],),
        "check_settings": ("adam", SETTINGS),
        "plain_sum_limit": (1,),
        "relocate": (pipeline, 0, tensor),
        "create_memfd": ("a label",),
        "read_limits": (None,),
        "cpu_count": (topology,),
        "place": (topology, 0, 4096),
        "create_workers": (topology, 1),
        "open_device": (-1,),
        "device_node": (device,),
        "share_device_memory": (device, 1),
        "map_device_memory": (device, io.FileIO(_native.share_device_memory(device, 1), "r+"), 1),
        "create_pool": (4096, -1, workers, device, -1),
        "open_swap": opening,
        "adam_update": (ADAM, 1, COUNT, half, low, weight, moment, half.clone(), 0, workers),
        "staging_nbytes": (COUNT,),
        "commons_nbytes": (1, 1),
        "create_pipeline": (*creation, None, 0, 1, torch.zeros(1 << 16)),
        "measure_grads": (pipeline, [0], None),
        "start_copy": copying,
        "finish_copy": (_native.start_copy(*copying),),
        "follow": (pipeline, [], []),
        "update": (pipeline, [0], [STEP], None),
        "take_spans": (pipeline, False),
        "abandon": (pipeline, "a reason"),
        **dict.fromkeys(("traffic", "close_pipeline"), (pipeline,)),
    }


def without_its_storage():
    tensor = torch.zeros(1 << 20)
    tensor.untyped_storage().resize_(64)
    return tensor


def odd_value(dice, calls):
    """Sizes are small or impossible: one in between would only exhaust the machine."""
    return dice.choice(
        [
            lambda: dice.choice([-(1 << 63), -2, -1, 0, 1, 2, 3, 4, 63, 4095, 4096, COUNT + 1]),
            lambda: dice.choice(
                [1 << 56, (1 << 62) + 4096, (1 << 63) - 1, (1 << 64) - 4096, 9**99]
            ),
            lambda: dice.choice([None, True, 0.5, float("nan"), "", "\0", b"\0", (), [], object()]),
            lambda: torch.zeros(dice.choice([0, 1, COUNT - 1, COUNT]), dtype=torch.uint8),
            lambda: torch.zeros(dice.choice([COUNT - 1, COUNT, COUNT + 1])),
            without_its_storage,
            lambda: torch.zeros(1).expand(COUNT),
            lambda: torch.zeros(2 * COUNT, device="meta")[dice.randrange(2) :],
            lambda: torch.zeros(COUNT).to_sparse(),
            lambda: dice.choice(dice.choice([each for each in calls.values() if each])),
        ]
    )()


def mutated(value, dice, calls, *, inside=False):
    if isinstance(value, tuple | list) and value and (not inside or dice.random() < 0.85):
        items, at = list(value), dice.randrange(len(value))
        if dice.random() < 0.9:
            items[at] = mutated(items[at], dice, calls, inside=True)
        else:
            items[at : at + 1] = items[at : at + 1] * dice.choice([0, 2])
        return type(value)(items)
    return odd_value(dice, calls)


def _fuzz(folder, seeds):
    warnings.simplefilter("ignore")
    outcomes = [0, 0]
    for seed in seeds:
        dice, calls = random.Random(seed), valid_calls(folder)
        names = [name for name in calls if calls[name]]
        for _ in range(200):
            name = dice.choice(names)
            if name in ("abandon", "close_pipeline") and dice.random() < 0.9:
                continue
            arguments = mutated(calls[name], dice, calls) if dice.random() < 0.8 else calls[name]
            try:
                made = getattr(_native, name)(*arguments)
                if name in ("create_memfd", "share_device_memory"):
                    os.close(made)
                if name == "create_pipeline":  # Whatever it accepted, it must be able to work on.
                    del arguments
                    _native.update(made, [0], [STEP], None)
                outcomes[0] += 1
            except REFUSALS:
                outcomes[1] += 1
    return outcomes


@pytest.mark.parametrize("seed_count", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_no_argument_crashes_it(seed_count, tmp_path):
    ((accepted, refused),) = launch(_fuzz, 1, tmp_path, range(seed_count))
    assert min(accepted, refused) > 30 * seed_count


def test_the_fuzzer_starts_from_a_call_that_works_for_every_function(tmp_path):
    calls = valid_calls(tmp_path)
    assert calls.keys() == {name for name in vars(_native) if name[0] != "_"} - LEFT_OUT
    for name, arguments in calls.items():
        made = getattr(_native, name)(*arguments)
        if name in ("create_memfd", "share_device_memory"):
            os.close(made)


def test_the_rules_name_their_settings_and_state():
    settings = ("lr", "beta1", "beta2", "eps", "weight_decay", "decoupled")
    moments = ("exp_avg", "float32", 1), ("exp_avg_sq", "float32", 1)
    codes = ("exp_avg_8bit", "uint8", 1), ("exp_avg_sq_8bit", "uint8", 1)
    assert _native.rules()["adam"] == (settings, moments)
    assert _native.rules()["adam_8bit"] == (settings, (*codes, ("scales_8bit", "int32", 64)))
    assert [_native.plain_sum_limit(dtype) for dtype in range(3)] == [0, 64, 8]
    assert [_native.staging_nbytes(count) for count in (1, 2049, 1 << 30)] == [
        32768,
        65536,
        8 << 20,
    ]
    with pytest.raises(ValueError, match=r"betas=\(0.9, 1\)"):
        _native.check_settings("adam_8bit", (0.1, 0.9, 1, 1e-8, 0, False))
    with pytest.raises(TypeError, match="tuple of 6 settings"):
        _native.check_settings("adam", SETTINGS[:5])


def test_memory_lives_as_long_as_the_core_may_touch_it(tmp_path):
    calls = valid_calls(tmp_path)
    pipeline, slot = calls["traffic"][0], torch.ones(COUNT)
    lent, home = weakref.ref(slot), weakref.ref(calls["relocate"][2][3][0][2])
    _native.put_weight(pipeline, [0], [slot], None)
    del calls, slot
    gc.collect()
    assert lent() is not None
    _native.wait(pipeline)
    assert lent() is None
    assert home().sum() == COUNT

    _native.close_pipeline(pipeline)
    assert home() is None


def test_a_refused_wait_ends_no_loan(tmp_path):
    pipeline, grad = valid_calls(tmp_path)["traffic"][0], torch.ones(COUNT)
    lent = weakref.ref(grad)
    _native.put_grads(pipeline, [0], [grad], [0], None)
    del grad
    with pytest.raises(REFUSALS, match="no tensor 1"):
        _native.wait(pipeline, [1, 0])
    assert lent() is not None
    _native.wait(pipeline, [0])
    assert lent() is None


def test_a_closed_pipeline_refuses_all_work(tmp_path):
    calls = valid_calls(tmp_path)
    (pipeline,) = calls.pop("close_pipeline")
    _native.close_pipeline(pipeline)
    uses = [name for name, arguments in calls.items() if arguments and arguments[0] is pipeline]
    assert {"fetch", "update"} < set(uses)
    no_work = {"abandon", "relocate", "traffic", "take_spans"}
    no_work |= {"block_layout", "plan_prefetch", "visit_block", "drain_grads"}
    for name in set(uses) - no_work:
        with pytest.raises(fastoffload.EngineError, match="released"):
            getattr(_native, name)(*calls[name])


@pytest.mark.parametrize(
    ("slot", "words"),
    [
        (torch.zeros(COUNT - 1), "11996 bytes cannot hold"),
        ((torch.zeros(COUNT), 4), "11996 bytes cannot hold"),
        (torch.zeros(2 * COUNT)[::2], "not contiguous"),
        (torch.zeros(COUNT).data_ptr(), "expected a tensor or a pool"),
    ],
    ids=["small", "offset", "strided", "address"],
)
def test_memory_that_does_not_fit_is_refused(slot, words, tmp_path):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        _native.fetch(valid_calls(tmp_path)["traffic"][0], [0], [slot], None)


def test_a_copy_goes_through_pages_in_any_order_and_then_lets_go_of_its_memory():
    device, memory, data = _native.open_device(-1), torch.zeros(12), torch.arange(10.0)
    pages, lent, back = (
        ((memory, 32), (memory, 0), (memory, 16)),
        weakref.ref(data),
        torch.zeros(10),
    )
    leaving = _native.start_copy(device, False, data, pages, 16, None)
    del data
    assert lent() is not None
    _native.finish_copy(leaving)
    assert lent() is None
    assert memory.tolist() == [4, 5, 6, 7, 8, 9, 0, 0, 0, 1, 2, 3]
    _native.start_copy(device, True, back, pages, 16, None)  # Dropping it waits for it.
    assert back.tolist() == list(range(10))
    with pytest.raises(ValueError, match="40 bytes do not take 2 pages of 16"):
        _native.start_copy(device, True, back, pages[:2], 16, None)
    with pytest.raises(ValueError, match="16 bytes cannot hold"):
        _native.start_copy(device, True, back, pages[:2], 20, None)
