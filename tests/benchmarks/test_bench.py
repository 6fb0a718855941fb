"""The standalone benchmarks, through the command line. Nothing here depends on speed."""

import json
import os
import shutil
import sys

import pytest

from fastoffload import _cli as cli
from support.commands import FASTOFFLOAD, run
from support.paths import ROOT

QUICK = ["--size", "2MiB", "--seconds", "0.01"]


def bench(*args, **options):
    return run(*FASTOFFLOAD, "bench", *args, **options)


def report_of(*args):
    done = bench(*QUICK, "--json", *args)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def rows_of(report, benchmark):
    return [row for row in report["results"] if row["benchmark"] == benchmark]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return report_of("all", tmp_path_factory.mktemp("swap"), "--threads", "3")


def test_json_is_one_object_that_names_the_machine(report):
    assert set(report) == {"machine", "results", "fallbacks"}
    assert report["machine"]["cpu"]
    assert report["machine"]["threads"] == 3
    assert all(row["gb_per_s"] > 0 for row in report["results"])
    assert len(set(report["fallbacks"])) == len(report["fallbacks"])


def test_ram_has_three_patterns_for_each_node(report):
    rows = rows_of(report, "ram")
    nodes = sorted({row["node"] for row in rows})
    assert nodes
    assert [(row["node"], row["pattern"]) for row in rows] == [
        (node, pattern) for node in nodes for pattern in ("read", "write", "read-modify-write")
    ]


def test_link_has_each_direction_and_both(report):
    assert [row["direction"] for row in rows_of(report, "link")] == ["h2d", "d2h", "both"]


def test_swap_has_three_patterns(report):
    rows = rows_of(report, "swap")
    assert [row["pattern"] for row in rows] == ["read", "write", "mixed"]
    assert {row["backend"] for row in rows} <= {"io_uring", "threads"}


def test_adam_covers_every_dtype_on_every_supported_isa(report):
    isas = ["portable", "avx2", "avx512"]
    supported = isas[: isas.index(report["machine"]["isa"]) + 1]
    assert [(row["dtype"], row["isa"]) for row in rows_of(report, "adam")] == [
        (dtype, isa) for dtype in ("fp32", "fp16", "bf16") for isa in supported
    ]


def test_adam_counts_the_bytes_it_moves_against_the_ceiling(report):
    for row in rows_of(report, "adam"):
        nbytes = 28 if row["dtype"] == "fp32" else 26
        assert row["gb_per_s"] == pytest.approx(row["gparam_per_s"] * nbytes, rel=1e-4)
        share = row["gb_per_s"] / row["ceiling_gb_per_s"]
        assert row["percent_of_ceiling"] == pytest.approx(100 * share, rel=1e-4)


def test_adam_can_be_narrowed():
    report = report_of("adam", "--isa=portable", "--dtype", "bf16", "--dtype", "fp32")
    assert [(row["isa"], row["dtype"]) for row in report["results"]] == [
        ("portable", "fp32"),
        ("portable", "bf16"),
    ]


def test_the_default_runs_everything_but_swap():
    assert {row["benchmark"] for row in report_of()["results"]} == {"ram", "link", "adam"}


def test_swap_stripes_with_the_given_settings_and_leaves_nothing(tmp_path):
    dirs = [tmp_path / "a", tmp_path / "b"]
    for directory in dirs:
        directory.mkdir()
    report = report_of("swap", *dirs, "--backend=threads", "--block-size=12KiB", "--queue-depth=3")
    assert {
        (row["backend"], row["block_nbytes"], row["queue_depth"]) for row in report["results"]
    } == {("threads", 12288, 3)}
    assert sorted(tmp_path.rglob("*")) == dirs


def test_any_directory_name_survives_json(tmp_path):
    name = 'a"b\\c\td\u00e9\U0001f600'
    directory = tmp_path / os.fsdecode(name.encode() + b"\xff")
    directory.mkdir()
    assert name + "\ufffd" in report_of("swap", directory)["results"][0]["disks"]


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("1.5MiB", 3 << 19), ("2 mib", 2 << 20), ("2M", 2 << 20), ("4.096MB", 4096000)],
)
def test_sizes_take_binary_and_decimal_units(text, nbytes):
    assert report_of("ram", "--size", text)["results"][0]["nbytes"] == nbytes


def test_the_gpus_kernels_are_rated_by_the_bytes_that_they_move():
    rows = report_of("gpu", "--dtype", "bf16")["results"]
    moved = {row["kernel"]: row["gb_per_s"] / row["gparam_per_s"] for row in rows}
    assert moved == pytest.approx(
        {
            "adam": 26,
            "adam_8bit": 14.125,
            "adam_4bit": 13.125,
            "adam_4bit_no_low": 9.125,
            "sum": 6,
        },
        rel=1e-2,
    )
    assert all(("percent_of_peak" in row) != row["stand_in"] for row in rows)


def test_without_a_gpu_the_link_is_labelled_a_stand_in():
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    assert "stand-in" in bench("link", *QUICK, env=no_gpu).stdout

    done = bench("link", *QUICK, "--json", env=no_gpu)
    report = json.loads(done.stdout)
    assert [row["stand_in"] for row in report["results"]] == [True] * 3
    assert any(line.startswith("no GPU") for line in report["fallbacks"])
    assert all(line in done.stderr for line in report["fallbacks"])


def test_tables_name_the_hardware_and_the_units(report, tmp_path):
    done = bench("all", tmp_path, *QUICK)
    assert done.returncode == 0, done.stderr
    titles = ["RAM:", "Link:", "Swap:", "Adam:"]
    for text in [report["machine"]["cpu"], str(tmp_path), *titles, "GB/s", "% of ceiling"]:
        assert text in done.stdout


def test_help_lists_the_commands():
    done = bench("swap", "--help")
    assert done.returncode == 0
    assert all(f"\n  {name} " in done.stdout for name in ("ram", "link", "swap", "adam", "all"))


@pytest.mark.parametrize(
    ("args", "value", "remedy"),
    [
        ("disk", "'disk'", "ram, link, swap, adam, gpu, all"),
        ("ram --fast", "'--fast'", "--help"),
        ("ram --size", "--size", "put one after it"),
        ("ram --size 4parsecs", "'4parsecs'", "4GiB"),
        ("ram --size -1GiB", "'-1GiB'", "4GiB"),
        ("ram --size 512", "'512'", "from 1 MiB"),
        ("ram --size 1e30", "'1e30'", "from 1 MiB"),
        ("ram --size 60000GiB", "58.59 TiB", "give less"),
        ("ram --seconds 0", "'0'", "above 0"),
        ("ram --seconds nan", "'nan'", "above 0"),
        ("ram --threads -1", "'-1'", "from 1"),
        ("ram --threads 1.5", "'1.5'", "whole number"),
        ("ram --isa portable", "--isa", "run adam"),
        ("ram .", "'.'", "remove it"),
        ("link --device 1000", "1000", "choose another"),
        ("adam --isa mmx", "'mmx'", "portable"),
        ("adam --dtype int8", "'int8'", "fp32, fp16, bf16"),
        ("swap", "no directory", "name one"),
        ("swap missing", "'missing'", "create it"),
        ("swap file", "'file' is not a directory", "name one"),
        ("swap . --backend aio", "'aio'", "auto, io_uring, threads"),
        ("swap . --block-size 1MB", "'1MB'", "1MiB"),
        ("swap . --block-size 4MiB --size 1MiB", "4 MiB", "raise --size"),
        ("swap . --queue-depth 0", "'0'", "from 1"),
        ("all --queue-depth 8", "--queue-depth", "run swap DIR"),
    ],
)
def test_bad_input_is_named_with_its_remedy(args, value, remedy, tmp_path, monkeypatch, capfd):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    assert cli.main(["bench", "--json", *args.split()]) == 2
    output, errors = capfd.readouterr()
    assert output == ""
    assert value in errors
    assert remedy in errors


def test_swap_refuses_more_than_the_drive_has_free(tmp_path):
    nbytes = 2 * shutil.disk_usage(tmp_path).total
    if not 0 < nbytes <= 1 << 46:
        pytest.skip("this file system reports no size that --size can exceed")
    done = bench("swap", tmp_path, "--size", str(nbytes))
    assert done.returncode == 2
    assert f"'{tmp_path}' leaves room for" in done.stderr


@pytest.mark.skipif(shutil.which("fio") is None, reason="fio is not installed")
def test_the_fio_comparison_gives_a_ratio_for_each_pattern(report, tmp_path):
    flags = "--mib=4", "--seconds=0.05", "--rounds=1"
    done = run(sys.executable, "-m", "bench.compare_fio", tmp_path, *flags, cwd=ROOT)
    if done.returncode != 0 and any("io_uring" in line for line in report["fallbacks"]):
        pytest.skip("io_uring is not available")
    if "does not support direct" in done.stderr:
        pytest.skip("this file system has no direct I/O")
    assert done.returncode == 0, done.stderr
    assert [line.split(":")[0] for line in done.stdout.splitlines()] == ["read", "write", "mixed"]
    assert list(tmp_path.iterdir()) == []


def test_the_fio_comparison_says_when_fio_is_missing(tmp_path):
    done = run(sys.executable, "-m", "bench.compare_fio", tmp_path, cwd=ROOT, env={"PATH": ""})
    assert done.returncode == 2
    assert "Install fio" in done.stderr
