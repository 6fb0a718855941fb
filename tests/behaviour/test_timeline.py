"""The trace that the `timeline` setting writes, and its summary."""

import gc
import json
from collections import defaultdict
from itertools import pairwise

import pytest

import fastoffload
from fastoffload._engine import timeline
from fastoffload._planning import trace
from fastoffload._planning.trace import Span
from support import CPU, Net, assert_same_bits, batches, offload, train, weights_of

MS = 1_000_000


def tracks_in(path):
    events = json.loads(path.read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[names[event["tid"]]].append(event)
    return tracks


def test_the_first_steps_are_traced_by_block_and_no_bit_changes(device, tmp_path, capsys):
    path, data = tmp_path / "trace.json", batches(timeline.STEP_COUNT + 2, device)
    plain, traced = (
        offload(Net(), device, tmp_path, "all-swap", timeline=each) for each in (None, path)
    )
    for model, optimizer in (plain, traced):
        train(model, optimizer, data)
    assert_same_bits(weights_of(traced[0]), weights_of(plain[0]))

    tracks = tracks_in(path)
    assert len(tracks["steps"]) == timeline.STEP_COUNT
    for events in tracks.values():
        assert all(event["dur"] >= 0 for event in events)
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in pairwise(events))
    step = tracks["steps"][3]

    def in_step(name):
        return [e["name"] for e in tracks[name] if 0 <= e["ts"] - step["ts"] < step["dur"]]

    layers = [label.split(".")[:2] for label in in_step("compute") if "layers" in label]
    assert list(dict.fromkeys(map(tuple, layers))) == [
        *(("forward layers", index) for index in "0123"),
        *(("backward layers", index) for index in "3210"),
    ]
    for name in set(trace.ACTIVITIES) - {"GPU kernels", "D2D"}:  # Nothing lives there.
        assert any(label.startswith("layers.2") for label in in_step(name)), name
    said = capsys.readouterr().err
    assert said.count(str(path)) == 1
    assert "Steps 3 to 6 took" in said


@pytest.mark.parametrize("end", [fastoffload.release, lambda _: None], ids=["released", "dropped"])
def test_a_shorter_run_is_written_when_it_ends(end, tmp_path):
    model, optimizer = offload(Net(), CPU, tmp_path, timeline=tmp_path / "trace.json")
    train(model, optimizer, batches(2, CPU))
    end(model)
    del model, optimizer
    gc.collect()
    assert len(tracks_in(tmp_path / "trace.json")["steps"]) == 2


@pytest.mark.parametrize(
    ("wait", "work", "words"),
    [
        (("weights", 10, 70), "swap read", "for the disk. Raise host_memory"),
        (("weights", 10, 70), "Adam", "for the workers. Set moments='8bit'"),
        (("gradients", 10, 70), "D2H", "for PCIe"),
        (("reduction", 10, 70), "swap write", "for reduction. Raise micro_batch_group"),
        (("weights", 10, 12), "Adam", "hardly waits"),
    ],
)
def test_the_summary_blames_what_was_at_work_during_the_waits(wait, work, words):
    cause, start, end = wait
    spans = [
        Span(trace.WAITS, cause, start * MS, end * MS),
        Span(work, "a", 5 * MS, 40 * MS),
        Span(work, "b", 30 * MS, 65 * MS),
        Span("H2D", "busy for longer, but not then", -500 * MS, 9 * MS),
    ]
    duration, waited, busy, verdict = trace.summarise(spans, [-900 * MS, 0, 100 * MS])
    assert duration == "Steps 3 to 3 took 0.1 s each."
    assert waited == f"Waiting for: {cause} {end - start}%."
    assert ("PCIe 65%" if work == "D2H" else "60%") in busy
    assert words in verdict
