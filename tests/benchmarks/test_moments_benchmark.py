"""The comparison of state formats: its pairing, its text, and a tiny run of the whole."""

import subprocess
import sys

import pytest
from bench.moments import curves, source_text

from support.paths import ROOT


def test_runs_are_paired_by_seed_and_a_spike_is_reported():
    def curve(seed, moments, train, final):
        return curves.Curve(
            rate=1e-5, dtype="bf16", format=moments, seed=seed, train=train, held_out=[4.0, final]
        )

    runs = [
        curve(1, "8bit", [4.0, 3.0], 2.02),
        curve(0, "fp32", [1.0, 1.0], 1.0),
        curve(1, "fp32", [4.0, 2.0], 2.0),
    ]
    assert curves.pairs(runs) == [(runs[2], runs[0])]
    assert "99.00% of the fall; the worst step's loss is +50.00%" in curves.compare(runs)


def test_held_out_text_comes_from_other_files_and_too_little_text_is_refused(monkeypatch):
    monkeypatch.setattr(source_text, "_texts", lambda: (letter * 40 for letter in "abcd"))
    monkeypatch.setattr(source_text, "_FILES_AT_ONCE", 1)
    tokenizer = source_text.new_tokenizer(256)
    train, held_out = source_text.sequences(8, 1, 10, tokenizer)
    assert (len(train.unique()), len(held_out.unique())) == (2, 1)
    assert held_out[0, 0] not in train
    with pytest.raises(SystemExit, match="--steps"):
        source_text.sequences(13, 1, 10, tokenizer)


@pytest.mark.slow
def test_a_pair_starts_alike_and_learns(tmp_path):
    path = tmp_path / "curves.json"
    arguments = [
        *("scratch", "--seeds=1", "--steps=20", "--every=10", "--batch=4", "--sequence=16"),
        *("--width=64", "--layers=1", "--vocabulary=300", "--held-out=8", f"--json={path}"),
        *("--dtypes=bf16", "--rates=1e-3", "--processes=1"),
    ]
    subprocess.run([sys.executable, "-m", "bench.moments", *arguments], cwd=ROOT, check=True)
    ((exact, small),) = curves.pairs(curves.read(path)[1])
    assert exact.held_out_steps == small.held_out_steps == [0, 10, 20]
    assert exact.train[0] == pytest.approx(small.train[0], abs=1e-3)  # Ties round differently.
    assert exact.train != small.train
    assert small.held_out[-1] < small.held_out[0]
