import argparse
import dataclasses
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastoffload
from fastoffload import Config, ConfigError
from fastoffload._sizes import format_size, parse_size, resolve_size
from fastoffload.config import _add_flags, _from_flags


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        (123, 123),
        (2e9, 2_000_000_000),
        ("1_000", 1000),
        ("64GiB", 64 << 30),
        (" 64 gb ", 64_000_000_000),
        ("64G", 64 << 30),
        ("64Gi", 64 << 30),
        ("1.5 MiB", 3 << 19),
        ("2e8", 200_000_000),
        ("80%", 800),
        ("auto", None),
    ],
)
def test_sizes_as_people_write_them(text, nbytes):
    assert resolve_size("host_memory", text, whole=1000) == nbytes


@given(st.integers(0, 1 << 50))
def test_a_size_offered_as_a_remedy_is_enough(nbytes):
    assert nbytes <= parse_size("size", format_size(nbytes, round_up=True)) <= nbytes * 1.1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("host_memory", "lots"),
        ("host_memory", -1),
        ("host_memory", True),
        ("host_memory", 0.8),
        ("host_memory", 64),
        ("host_memory", None),
        ("gpu_memory", "120%"),
        ("gpu_memory", "1,5GB"),
        ("moments", "2bit"),
        ("master_weights", "sometimes"),
        ("threads", 0),
        ("threads", 1.5),
        ("isa", "sse"),
        ("io_backend", "libaio"),
        ("swap_block_size", 1000),
        ("swap_queue_depth", "deep"),
        ("initial_loss_scale", float("nan")),
        ("verbose", "maybe"),
        ("swap_dir", "/no/such/directory"),
        ("swap_dir", ""),
        ("swap_dir", 7),
        ("timeline", "/no/such/directory/trace.json"),
        ("timeline", "."),
        ("timeline", True),
        ("micro_batch_group", 0),
    ],
)
def test_a_bad_value_is_refused_with_its_name(name, value):
    with pytest.raises(ConfigError) as refusal:
        Config(**{name: value})
    assert f"{name}={value!r}" in str(refusal.value)


def test_a_misspelt_setting_gets_the_nearest_one():
    with pytest.raises(ConfigError, match=r"'swapdir'.*swap_dir"):
        fastoffload.enable(swapdir="/")


def test_arguments_win_over_variables_which_win_over_defaults(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTOFFLOAD_SWAP_DIR", f"{tmp_path}{os.pathsep}{tmp_path / 'a b'}")
    monkeypatch.setenv("FASTOFFLOAD_THREADS", "3")
    monkeypatch.setenv("FASTOFFLOAD_VERBOSE", "False")
    config = Config(threads=5)
    assert config.swap_dir == (tmp_path, tmp_path / "a b")
    assert (config.threads, config.verbose, config.swap_queue_depth) == (5, False, 32)
    assert Config(swap_dir=None).swap_dir is None

    monkeypatch.setenv("FASTOFFLOAD_THREADS", "many")
    with pytest.raises(ConfigError, match="FASTOFFLOAD_THREADS='many'"):
        Config()


def test_every_field_has_a_flag_that_reads_back(tmp_path):
    paths = {"swap_dir": tmp_path, "timeline": tmp_path / "trace.json"}
    config = Config(**paths, host_memory="50%", gpu_memory="2GiB", verbose=False)
    values = dataclasses.asdict(config) | paths
    parser = argparse.ArgumentParser()
    _add_flags(parser)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    assert Config(**_from_flags(parser.parse_args(flags))) == config
    assert dataclasses.replace(config) == config


def test_it_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().threads = 2
