"""Fail the Nth system call, transfer or CUDA call of a whole run: start, steps, save and resume."""

import copy
import errno
import gc
import itertools
import math
import os
import threading
import warnings
from collections import Counter

import pytest
import torch

import fastoffload
from fastoffload import _native, errors
from fastoffload._store import allocate
from support import CPU, Net, adamw, assert_same_bits, batches, budget, faulty_core, train
from support.checkpoints import whole_state
from support.features import spill_activations

START = Net(width=40, depth=1, vocabulary=60)
DATA = batches(6, CPU, vocabulary=60, shape=(1, 4))
CUDA_OUT_OF_MEMORY, CUDA_LAUNCH_FAILED = 2, 719
SHORT = 4096  # As a transfer's result: it moves this much and no more.
FAULTS = [
    *(("call", -code) for code in (errno.ENOMEM, errno.EIO, errno.ENOSPC)),
    *(("transfer", -code) for code in (errno.EIO, errno.ENOSPC, errno.ENOMEM)),
    *(("transfer", code) for code in (-errno.EINTR, -errno.EAGAIN, SHORT)),
    ("cuda", CUDA_OUT_OF_MEMORY),
    ("cuda", CUDA_LAUNCH_FAILED),
]
# A placement that each can work in, and the kinds of call that it makes there.
FEATURES = {
    "spill": ("ram", ["call", "cuda"]),
    "early": ("all-swap", ["transfer", "cuda"]),
}
FEATURE_KINDS = [(name, kind) for name, (_, kinds) in FEATURES.items() for kind in kinds]


@pytest.fixture
def controls(monkeypatch):
    """The engine runs on the faulty extension, and copies through the mock driver."""
    module, controls = faulty_core.load()
    gc.collect()
    for name in (name for name in vars(module) if not name.startswith("__")):
        monkeypatch.setattr(_native, name, getattr(module, name))
    monkeypatch.setattr(allocate, "_HOST_DEVICE", 0)
    monkeypatch.setattr(errors, "_reported", set())
    yield controls
    heal(controls)
    gc.collect()


def heal(controls):
    controls.fake_os_heal()
    controls.mock_cuda_fail(b"", 0, 0)


def arm(controls, kind, code, nth, persistent):
    """Returns what tells whether it has fired."""
    if kind == "cuda":
        controls.mock_cuda_fail(b"", nth, code)
    else:
        getattr(controls, f"fake_os_fail_{kind}")(nth, code)
    library = "mock_cuda" if kind == "cuda" else "fake_os"
    if persistent:
        getattr(controls, f"{library}_persist")()
    return getattr(controls, f"{library}_fault_fired")


class Run:
    """Two steps, each saved, and a third in a new engine that resumes."""

    def __init__(self, folder, placement, backend, loop=None, **settings):
        self.checkpoint = folder / "checkpoint"
        self.loop = loop or {"accumulate": 2}
        settings |= {"io_backend": backend, "swap_queue_depth": 2, "threads": 1}
        self.config = budget(placement, START, CPU, folder / "swap", torch.bfloat16, **settings)
        self.engine = None
        self.saved_steps = 0

    def start(self, config=None):
        self.engine = None
        model = copy.deepcopy(START)
        self.engine = fastoffload.prepare(
            model, adamw(model), config or self.config, dtype=torch.bfloat16, device=CPU
        )

    def step(self, index):
        train(*self.engine, DATA[2 * index :][: self.loop["accumulate"]], **self.loop)

    def whole(self):
        self.start()
        for index in range(2):
            self.step(index)
            fastoffload.save_checkpoint(self.checkpoint, *self.engine)
            self.saved_steps += 1
        self.start()
        fastoffload.load_checkpoint(self.checkpoint, *self.engine)
        self.step(2)
        return whole_state(*self.engine)

    def read(self, checkpoint):
        self.start(budget("ram", START, CPU, None, torch.bfloat16, threads=1))
        fastoffload.load_checkpoint(checkpoint, *self.engine)
        return whole_state(*self.engine)


def steps_in(state):
    return int(max((value for key, value in state.items() if key.endswith("/step")), default=0))


def unbroken_states(folder, loop=None):
    run = Run(folder, "ram", "auto", loop)
    run.start()
    states = [whole_state(*run.engine)]
    for index in range(3):
        run.step(index)
        states.append(whole_state(*run.engine))
    return states


def save_if_allowed(run, directory):
    """As a script does that catches the error."""
    try:
        fastoffload.save_checkpoint(directory, *run.engine)
    except fastoffload.EngineError:
        assert not directory.exists()
        return False
    return True


def descriptors_and_threads():
    """Python's threads. The core's count among its live resources."""
    # After an error in backward, autograd keeps the rest of that graph queued until it next runs.
    (torch.ones((), requires_grad=True) * 2).exp().backward()
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "fo-trim":  # It ends by itself, when it next wakes.
            thread.join(30)
    return len(os.listdir("/proc/self/fd")), threading.active_count()


def try_one(controls, run, expected, fault):
    """How it ended, or None if the run had too few calls for the fault."""
    kind, code, _, persistent = fault
    errors._reported.clear()
    has_fired, message = arm(controls, *fault), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            final = run.whole()
        except fastoffload.FastOffloadError as error:
            message = str(error)
    fired = has_fired()
    if kind == "cuda" and persistent:
        run.engine = None  # A context that has failed never works again.
        gc.collect()
    heal(controls)
    told = Counter(str(warning.message) for warning in caught)
    assert max(told.values(), default=1) == 1

    retried = kind == "transfer" and code in (-errno.EINTR, -errno.EAGAIN, SHORT)
    if message is None:
        assert_same_bits(final, expected[3])
        assert retried or not fired or told
        return "went on" if fired else None
    assert fired and (persistent or not retried) and code != SHORT, message
    assert "; " in message or ". " in message, f"no remedy in: {message}"
    late = run.checkpoint.with_name("late")
    if run.engine and save_if_allowed(run, late):
        saved = run.read(late)
        assert_same_bits(saved, expected[steps_in(saved)])
    if run.saved_steps:
        assert_same_bits(run.read(run.checkpoint), expected[run.saved_steps])
    return "stopped"


def sweep(controls, tmp_path, placement, backend, faults, expected=None, **settings):
    """Each of `faults` is a kind, a code, which call and whether it persists."""
    expected = expected or unbroken_states(tmp_path)
    before, endings = descriptors_and_threads(), Counter()
    for index, fault in enumerate(faults):
        (folder := tmp_path / str(index)).mkdir()
        try:
            ending = try_one(controls, Run(folder, placement, backend, **settings), expected, fault)
            assert descriptors_and_threads() == before
            assert controls.fake_os_live_resources() == controls.mock_cuda_live_resources() == 0
            assert set(os.listdir(folder)) <= {"swap", "checkpoint", "late"}
            assert list(folder.glob("swap/*")) == []
        except BaseException:
            print(f"under the fault {fault}")
            raise
        if ending is None:
            break
        endings[ending] += 1
    return endings


def sample(kind, stride):
    codes = itertools.cycle(code for each, code in FAULTS if each == kind)
    return ((kind, next(codes), 1 + turn * stride, turn % 4 > 1) for turn in itertools.count())


@pytest.mark.parametrize(("kind", "stride"), [("call", 9), ("transfer", 17), ("cuda", 41)])
def test_a_sample_of_faults(kind, stride, controls, tmp_path):
    assert sweep(controls, tmp_path, "part-swap", "auto", sample(kind, stride))["stopped"] > 2


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("feature", "kind", "stride"),
    [
        ("spill", "call", 13),
        ("spill", "cuda", 97),
        ("early", "transfer", 37),
        *(pytest.param(*each, 1, marks=pytest.mark.slow) for each in FEATURE_KINDS),
    ],
)
def test_faults_in_other_ways_of_training(feature, kind, stride, controls, tmp_path, monkeypatch):
    """The bits to expect come from the usual way."""
    loop = {"accumulate": 1, "clip": math.inf if feature == "early" else 0.5}
    expected, moves = unbroken_states(tmp_path, loop), Counter()

    def start_copy(*args, real=_native.start_copy):
        moves["in"] += 1
        return real(*args)

    monkeypatch.setattr(_native, "start_copy", start_copy)
    if feature == "spill":
        spill_activations(monkeypatch)
    settings = {"loop": loop, "update_in_backward": feature == "early"}
    placement, faults = FEATURES[feature][0], sample(kind, stride)
    endings = sweep(controls, tmp_path, placement, "auto", faults, expected, **settings)
    print(dict(endings))
    assert endings["stopped"] > 2
    assert bool(moves) == (feature != "early")


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("persistent", [False, True], ids=["once", "persistent"])
@pytest.mark.parametrize(("kind", "code"), FAULTS)
def test_every_fault(kind, code, persistent, controls, tmp_path):
    """Each kind meets both placements and both back ends, under one of its codes or another."""
    turn = FAULTS.index((kind, code))
    placement, backend = ("all-swap", "part-swap")[turn % 2], ("auto", "threads")[persistent]
    faults = ((kind, code, nth, persistent) for nth in itertools.count(1))
    endings = sweep(controls, tmp_path, placement, backend, faults)
    print(dict(endings))
    assert endings.total() > 40


def test_when_every_pin_fails_training_gives_the_same_bits_and_one_warning(controls, tmp_path):
    expected = unbroken_states(tmp_path)
    controls.mock_cuda_fail(b"cuMemHostRegister", 1, CUDA_OUT_OF_MEMORY)
    controls.mock_cuda_persist()
    with pytest.warns(fastoffload.FallbackWarning) as caught:
        assert_same_bits(Run(tmp_path, "part-swap", "auto").whole(), expected[3])
    assert sum("not pinned" in str(warning.message) for warning in caught) == 1
