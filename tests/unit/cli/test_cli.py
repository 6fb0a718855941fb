import signal
import subprocess
import sys
import time
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import fastoffload
from fastoffload import _cli as cli
from support.commands import FASTOFFLOAD, run


def test_the_console_script_is_the_same_program():
    (script,) = entry_points(group="console_scripts", name="fastoffload")
    assert script.load() is cli.main


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--version"], f"fastoffload {fastoffload.__version__}\n"),
        (["--help"], cli.demo.SUMMARY),
        (["demo", "--help"], "--swap-queue-depth"),
        (["bench", "--help"], "usage: fastoffload bench"),
        (["run", "--help"], "--num-gpus"),
        (["doctor", "--help"], "--json"),
        (["plan", "--help"], "--gradient-checkpointing"),
    ],
)
def test_help_and_version_do_not_import_torch(args, expected, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = run(*FASTOFFLOAD, *args)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert expected in result.stdout
    assert "fastoffload._cli" in imported
    assert not imported & {"torch", "transformers", "numpy"}


def test_importing_the_package_imports_neither_torch_nor_transformers():
    code = "import sys, fastoffload; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "fastoffload.config" in imported
    assert not imported & {"torch", "transformers", "accelerate", "numpy"}


@pytest.mark.parametrize("args", [[], ["trian"]])
def test_a_missing_or_unknown_command_lists_the_commands(args):
    result = run(*FASTOFFLOAD, *args)
    assert result.returncode == 2
    assert all(name in result.stderr for name in cli.COMMANDS)


def test_a_refusal_is_one_line_with_no_traceback():
    result = run(*FASTOFFLOAD, "demo", "--host-memory", "plenty")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert line.startswith("fastoffload demo: error: host_memory='plenty' is not a size")


def test_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(cli.demo, "main", lambda argv: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        cli.main(["demo"])


def test_an_interrupt_exits_as_a_shell_expects(monkeypatch, capsys):
    monkeypatch.setattr(cli.demo, "main", lambda argv: signal.default_int_handler(2, None))
    assert cli.main(["demo"]) == 130
    assert "interrupted" in capsys.readouterr().err


def test_bench_fails_with_the_benchmarks_own_message(capfd):
    handler = signal.getsignal(signal.SIGINT)
    assert cli.main(["bench", "--no-such-option"]) == 2
    assert "--no-such-option" in capfd.readouterr().err
    assert signal.getsignal(signal.SIGINT) is handler


def test_an_interrupt_stops_a_running_benchmark():
    args = ["bench", "ram", "--seconds", "60", "--size", "8MiB", "--threads", "1"]
    with subprocess.Popen([*FASTOFFLOAD, *args], stdout=subprocess.DEVNULL) as process:
        try:
            # A second thread is the benchmark's worker: the C code is running.
            threads = Path(f"/proc/{process.pid}/task")
            while process.poll() is None and len(list(threads.iterdir())) < 2:
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=20) == -signal.SIGINT
        finally:
            process.kill()
