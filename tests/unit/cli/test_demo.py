import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from fastoffload import ConfigError
from fastoffload import _cli as cli
from fastoffload._cli.demo import command as demo
from fastoffload._cli.demo import corpus, finetune

SHORT = ["--steps", "4", "--sequence-length", "16"]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """A folder with an untrained GPT-2 that reads bytes."""
    folder = tmp_path_factory.mktemp("tiny")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=256, n_positions=32, n_embd=64, n_layer=4, n_head=2)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verbosity = transformers.logging.get_verbosity()  # The demo lowers it.
    yield
    transformers.logging.set_verbosity(verbosity)


@pytest.fixture
def run_demo(tiny_model, tmp_path, capsys, in_tmp):
    """Run the demo on the tiny model, and return its exit code, output and errors."""
    text = tmp_path / "text.txt"
    text.write_text(
        "Où est la bibliothèque? The quick brown fox jumps. " * 40, encoding="utf-8-sig"
    )

    def run(*args):
        capsys.readouterr()
        defaults = ["--model", tiny_model, "--data", text, "--swap-dir", tmp_path, *SHORT]
        return cli.main(["demo", *map(str, [*defaults, *args])]), *capsys.readouterr()

    return run


def held_out_losses(output):
    return tuple(map(float, re.search(r"(\S+) before, (\S+) after", output).groups()))


def test_the_default_demo_learns_through_swap_and_leaves_nothing_behind(tmp_path, capsys, in_tmp):
    (swap := tmp_path / "swap").mkdir()
    flags = "--steps 3 --batch-size 1 --sequence-length 32 --swap-dir swap"
    assert cli.main(["demo", *flags.split()]) == 0

    output, errors = capsys.readouterr()
    before, after = held_out_losses(output)
    assert after < before < 6  # An untrained model would start at 10.8.
    assert re.search(r"Swap held [\d.]+ MiB: [\d.]+ GiB read, [\d.]+ GiB written", output)
    assert "3/3" in errors
    assert list(tmp_path.rglob("*")) == [swap]


def test_a_users_model_and_text_are_forced_through_swap_too(run_demo):
    code, output, errors = run_demo("--learning-rate", "1e-3")
    before, after = held_out_losses(output)
    assert code == 0
    assert after < before
    assert "Swap held 0 B" not in output
    assert errors.count("of them trained") == 1


def test_a_budget_from_a_flag_or_a_variable_wins_and_changes_no_result(run_demo, monkeypatch):
    _, swapped, _ = run_demo()
    _, by_flag, _ = run_demo("--host-memory", "256MiB")
    monkeypatch.setenv("FASTOFFLOAD_HOST_MEMORY", "256MiB")
    _, by_variable, _ = run_demo()
    for output in (by_flag, by_variable):
        assert "Swap held 0 B" in output
        assert held_out_losses(output) == held_out_losses(swapped)


def test_a_run_that_learns_nothing_says_so(run_demo):
    assert "It did not fall" in run_demo("--learning-rate", "10")[1]


def test_a_gpu_is_left_too_little_room_to_make_swap_needless(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (30 << 30, 32 << 30))
    counts = [40_000_000] + [7_000_000] * 6
    budgets = finetune._tight_budgets(counts, {})
    for_engine = budgets["gpu_memory"] - budgets["activation_memory"]
    assert budgets["gpu_memory"] < 30 << 30
    assert for_engine > 2 * 4 * max(counts)
    assert for_engine + budgets["host_memory"] < 16 * sum(counts)
    assert set(finetune._tight_budgets(counts, {"gpu_memory": "4GiB"})) == {"host_memory"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is empty"),
        (b" \n\t\n", "is empty"),
        (b"too short", "take 32. Pass a longer --data file"),
        ("café".encode("latin-1") * 99, "is not UTF-8: it has the byte 0xe9"),
        (("text " * 99).encode("utf-16"), "is not UTF-8: it has the byte 0xff"),
        (("text " * 99).encode("utf-16-le"), "binary or UTF-16"),
    ],
    ids=["empty", "blank", "short", "latin-1", "utf-16", "utf-16-le"],
)
def test_text_that_cannot_be_used_is_refused(run_demo, tmp_path, content, expected):
    (tmp_path / "bad.txt").write_bytes(content)
    code, _, errors = run_demo("--data", tmp_path / "bad.txt")
    assert code == 2
    assert expected in errors


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--data", "{tmp}/absent.txt"], "absent.txt' cannot be read: No such file"),
        (["--data", "{tmp}"], "cannot be read: Is a directory"),
        (["--model", "{tmp}"], "--model '{tmp}' cannot be loaded"),
        (["--model", "{tmp}/absent"], "--model '{tmp}/absent' cannot be loaded"),
        (["--swap-dir", "{tmp}/unmounted/swap"], "'{tmp}/unmounted' does not exist"),
        (["--sequence-length", "33"], "Give 32 or less"),
        (["--host-memory", "1KiB"], "set host_memory="),
    ],
)
def test_an_argument_that_cannot_be_used_is_refused_in_one_line(run_demo, tmp_path, args, expected):
    code, _, errors = run_demo(*(arg.format(tmp=tmp_path) for arg in args))
    (line,) = errors.splitlines()
    assert code == 2
    assert expected.format(tmp=tmp_path) in line


def test_a_model_saved_without_its_tokenizer_is_refused(run_demo, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "bare", ignore=shutil.ignore_patterns("*token*"))
    code, _, errors = run_demo("--model", tmp_path / "bare")
    assert code == 2
    assert f"--model '{tmp_path}/bare'" in errors


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--steps", "0"),
        ("--batch-size", "two"),
        ("--sequence-length", "1"),
        ("--learning-rate", "nan"),
        ("--learning-rate", "fast"),
    ],
)
def test_a_bad_number_is_named(flag, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["demo", flag, value])
    assert f"{flag}: '{value}'" in capsys.readouterr().err


def test_without_transformers_the_demo_says_what_to_install(tmp_path):
    program = (
        "import sys; sys.modules['transformers'] = None; from fastoffload._cli import main; "
        f"sys.exit(main(['demo', '--swap-dir', {str(tmp_path)!r}]))"
    )
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "needs transformers" in result.stderr
    assert "pip install" in result.stderr


def test_only_the_start_of_a_large_file_is_read(tmp_path):
    (tmp_path / "large.txt").write_bytes(b"a" * 100_000 + b"\xff")
    assert corpus.read_text(tmp_path / "large.txt", 10) == "a" * 10


@pytest.mark.parametrize("count", [8, 11, 100, 10_000])
def test_no_token_is_both_trained_on_and_held_out(count):
    split = corpus.split_tokens(range(count), 4)
    assert 1 <= len(split.held_out) <= corpus.MOST_HELD_OUT_SEQUENCES
    assert {len(sequence) for sequence in split.train + split.held_out} == {4}
    assert split.train[-1][-1] < split.held_out[0][0]


def test_the_built_in_text_repeats_no_paragraph():
    paragraphs = corpus.python_reference().split("\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_swap_goes_to_the_cache_directory_unless_that_is_in_ram(tmp_path, monkeypatch):
    cache = tmp_path / ".cache"
    cache.mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(demo, "_file_system", lambda path: "ext4")
    assert demo.default_swap_dir() == cache
    monkeypatch.setattr(demo, "_file_system", lambda path: "tmpfs" if path == cache else "ext4")
    assert demo.default_swap_dir() == tmp_path
    monkeypatch.setattr(demo, "_file_system", lambda path: "tmpfs")
    with pytest.raises(ConfigError, match="Pass --swap-dir"):
        demo.default_swap_dir()


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="/dev/shm is not mounted")
def test_a_file_system_in_ram_is_recognised():
    assert demo._file_system(Path("/dev/shm")) in demo.RAM_FILE_SYSTEMS
