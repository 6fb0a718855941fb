"""Every file-system call of a save and of a load fails in turn."""

import errno
import gc
import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import fastoffload
from fastoffload._files import files, staging
from support import (
    CPU,
    assert_same_bits,
    offload,
    tiny_gpt2,
    train,
)
from support.checkpoints import make_trainer, state_of, whole_state
from support.faulty_files import SHORT, STUCK, held_under, sweep

ERRNOS = (errno.EIO, errno.ENOSPC, errno.ENOMEM, errno.EINTR, errno.EAGAIN)
LASTS = ("once", "call", "all")
SWEEPS = [
    pytest.param(ERRNOS, "once", id="in-rotation-once"),
    pytest.param([SHORT], "all", id="short-all"),
    pytest.param([STUCK], "all", id="stuck-all"),
    pytest.param([STUCK], "once", id="stuck-once", marks=pytest.mark.slow),
    *(
        pytest.param([kind], lasts, id=f"{errno.errorcode[kind]}-{lasts}", marks=pytest.mark.slow)
        for kind in ERRNOS
        for lasts in LASTS
    ),
]


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(files, "_RETRY_SECONDS", 0)


class Job:
    """A model with a buffer, in swap, and the two checkpoints that it has saved."""

    def __init__(self, folder):
        torch.manual_seed(0)
        model = nn.Linear(70, 70)
        model.register_buffer("seen", torch.zeros(1))
        self.pair = offload(model, CPU, folder / "swap", "all-swap", dtype=torch.bfloat16)
        self.states = {}
        for name in ("old", "new"):
            batch = torch.randn(2, 70).bfloat16()
            train(*self.pair, [batch], loss_of=lambda model, x: model(x).sum())
            model = self.pair[0]
            model.seen += 1
            self.states[name] = self.state()
            # Only the old one has an extra, which must not outlive it.
            extra = {"name": name} if name == "old" else None
            fastoffload.save_checkpoint(folder / name, *self.pair, extra=extra)

    def state(self):
        return whole_state(*self.pair) | {"seen": self.pair[0].seen.clone()}

    def load(self, path):
        """Which of the two it is."""
        name = fastoffload.load_checkpoint(path, *self.pair).get("name", "new")
        assert_same_bits(self.state(), self.states[name])
        return name


def outcome(fault, call, folder):
    """None if it went through. Otherwise the error must be ours, and say what to do."""
    message = None
    try:
        with warnings.catch_warnings(), fault.armed():
            warnings.simplefilter("ignore", fastoffload.FallbackWarning)
            call()
    except fastoffload.FastOffloadError as error:
        assert not isinstance(error, fastoffload.ConfigError), fault  # That promises no change.
        message = str(error)
    if message:
        assert fault.struck, message
        assert str(folder) in message or "ulimit -u" in message, (fault, message)
        assert any(word in message for word in ("Free", "Check", "Raise", "Delete")), message
    if held_under(folder):
        gc.collect()  # An error and its frames are a cycle.
    assert held_under(folder) == [], fault
    return message


def contents(directory):
    found = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in found}


@pytest.mark.parametrize(
    ("kinds", "lasts"), [*SWEEPS, pytest.param(ERRNOS[::-1], "all", id="in-rotation-all")]
)
@pytest.mark.parametrize(
    "renames",
    ["exchange", *(pytest.param(each, marks=pytest.mark.slow) for each in ("two", "new"))],
)
def test_a_save_that_fails_anywhere_leaves_a_whole_checkpoint(
    renames, kinds, lasts, tmp_path, monkeypatch
):
    if renames == "two":  # As on NFS.
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    job, run = Job(tmp_path), tmp_path / "run"
    latest = run / "latest"
    (tmp_path / "old" / "notes").write_text("mine")
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")
    if renames == "new":
        old = {}
    else:
        new["notes"] = b"mine"

    def save():
        fastoffload.save_checkpoint(latest, *job.pair)

    for fault in sweep(kinds, lasts):
        shutil.rmtree(run, ignore_errors=True)
        # What a killed save left, which must not get into this one.
        (run / "_incomplete-latest" / "latest").mkdir(parents=True)
        (run / "_incomplete-latest" / "latest" / "stale").touch()
        if old:
            shutil.copytree(tmp_path / "old", latest, copy_function=os.link)
        failure = outcome(fault, save, run)
        if lasts != "once":
            staging.recover(latest)  # As a load does first.
        assert contents(latest) in ([old, new] if failure else [new]), fault
        assert not (failure and (fault.kind == SHORT or (fault.kind, lasts) == (STUCK, "once")))
        if set(os.listdir(run)) - {"latest"}:  # The fault struck the clearing up.
            save()
            assert (os.listdir(run), contents(latest)) == (["latest"], new), fault
    assert_same_bits(job.state(), job.states["new"])
    assert [job.load(tmp_path / "old"), job.load(latest)] == ["old", "new"]


@pytest.mark.parametrize(("kinds", "lasts"), SWEEPS)
def test_a_load_that_fails_anywhere_can_be_made_again(kinds, lasts, tmp_path):
    job, old = Job(tmp_path), tmp_path / "old"
    before, extras = contents(old), []

    def load():
        extras.append(fastoffload.load_checkpoint(old, *job.pair))

    for fault in sweep(kinds, lasts):
        if outcome(fault, load, old):
            assert fault.kind != SHORT
        else:
            assert extras.pop() == {"name": "old"}, fault
            assert_same_bits(job.state(), job.states["old"])
        assert job.load(tmp_path / "new") == "new"
    assert contents(old) == before


def test_no_fault_lets_a_damaged_file_past_its_checksum(tmp_path):
    job, old = Job(tmp_path), tmp_path / "old"
    data = bytearray((old / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (old / "model.safetensors").write_bytes(data)
    for fault in sweep([errno.EIO], "once"):
        with pytest.raises(fastoffload.FastOffloadError), warnings.catch_warnings(), fault.armed():
            warnings.simplefilter("ignore", fastoffload.FallbackWarning)
            fastoffload.load_checkpoint(old, job.pair[0])
    assert_same_bits(job.state(), job.states["new"])


def test_a_file_system_that_takes_the_flag_and_refuses_direct_transfers(tmp_path, monkeypatch):
    job = Job(tmp_path)

    def only_through_the_cache(call):
        def wrapped(descriptor, *rest):
            if files.fcntl.fcntl(descriptor, files.fcntl.F_GETFL) & os.O_DIRECT:
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            return call(descriptor, *rest)

        return wrapped

    monkeypatch.setattr(fastoffload.errors, "_reported", set())
    for name in ("pwrite", "preadv"):
        monkeypatch.setattr(os, name, only_through_the_cache(getattr(os, name)))
    with pytest.warns(fastoffload.FallbackWarning, match="refuses O_DIRECT") as caught:
        fastoffload.save_checkpoint(tmp_path / "again", *job.pair)
        assert [job.load(tmp_path / "old"), job.load(tmp_path / "again")] == ["old", "new"]
    assert len(caught) == 1


@pytest.mark.slow
@pytest.mark.parametrize("lasts", ["once", "all"])
def test_trainers_save_fails_anywhere_and_the_last_checkpoint_resumes(lasts, tmp_path):
    trainer = make_trainer(tiny_gpt2(n_layer=1), tmp_path, bf16=True, max_steps=2)
    trainer.train()
    out, expected = tmp_path / "out", state_of(trainer)
    last = contents(out / "checkpoint-2")
    trainer.state.global_step = 3
    trainer._save_checkpoint(trainer.model, None)
    names = contents(out / "checkpoint-3").keys()
    for fault in sweep(ERRNOS, lasts):
        shutil.rmtree(out / "checkpoint-3", ignore_errors=True)
        failure = outcome(fault, lambda: trainer._save_checkpoint(trainer.model, None), out)
        assert contents(out / "checkpoint-2") == last
        if not failure or (out / "checkpoint-3").exists():
            assert contents(out / "checkpoint-3").keys() == names, fault
            fastoffload.load_checkpoint(out / "checkpoint-3", trainer.model, trainer.optimizer)
            assert_same_bits(state_of(trainer), expected)


def test_a_replacement_that_stops_between_its_renames_loses_nothing(tmp_path, monkeypatch):
    job, rename = Job(tmp_path), Path.rename

    def stop_at_the_second(source, target):
        if "_incomplete" in str(source):
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    monkeypatch.setattr(Path, "rename", stop_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        fastoffload.save_checkpoint(tmp_path / "old", *job.pair)
    assert job.load(tmp_path / "old") == "old"
