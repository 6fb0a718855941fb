"""DeepSpeed's files, however they were saved, and what their keys mean."""

import base64
import copy
import json
import re
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastoffload import Config, ConfigError, EngineError, FastOffloadError, UnsupportedError
from fastoffload._cli import main
from fastoffload._frontends.deepspeed import meaning
from fastoffload._frontends.deepspeed.reading import read
from fastoffload._optim.loss_scale import Hysteresis, LossScale
from fastoffload._sizes import format_size, parse_size
from fastoffload.config import _from_keywords
from support import tiny_gpt2

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

CLEAN = {
    "fp16": {"enabled": True, "loss_scale_window": 200},
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-05, "betas": [0.8, 0.95], "eps": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_type": "linear"}},
    "zero_optimization": {"overlap_comm": False, "stage": 3, "reduce_bucket_size": 1000},
    "gradient_accumulation_steps": 4,
}
VALUES = {
    "fp16.enabled": True,
    "fp16.loss_scale_window": 200,
    "gradient_accumulation_steps": 4,
    "optimizer.params.betas": (0.8, 0.95),
    "optimizer.params.eps": "auto",
    "optimizer.params.lr": 3e-5,
    "optimizer.type": "AdamW",
    "scheduler.params.warmup_type": "linear",
    "scheduler.type": "WarmupLR",
    "zero_optimization.stage": 3,
}
TEXT = json.dumps(CLEAN, indent=2)


def curly(text):
    return re.sub(r'"([^"]*)"', "\u201c\\1\u201d", text)


RESAVED = {
    "clean": TEXT,
    "comments": "# mine\n/* a\nb */" + TEXT.replace(",\n", ', // it\'s "so"\n'),
    "comment-keys": TEXT.replace("{", '{"_why": "the \u201cbest\u201d, I hope", "_why": 1,'),
    "trailing-commas": re.sub(r"(\n *[}\]])", r",\1", TEXT),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be-no-bom": TEXT.encode("utf-16-be"),
    "forum": curly(json.dumps(CLEAN)).replace(" ", "\u00a0"),
    "forum-in-notepad": curly(TEXT).replace(" ", "\u00a0").encode("cp1252"),
    "blog": re.sub(r"(?<=\d)\u201d", "\u2033", curly(TEXT)),
    "curly-openings": curly(TEXT).replace("\u201d", '"'),
    "curly-closings": curly(TEXT).replace("\u201c", '"'),
    "fenced": f"```json\n{TEXT}\n```\n",
    "zero-width": TEXT.replace("\n", "\n\u200b"),
    "quoted-values": TEXT.replace("true", '"True"').replace("200", '"200"'),
    "exponents": TEXT.replace("200", "2e2").replace(": 4", ": 4.0").replace("0.8", ".8"),
    "letter-case": TEXT.replace("AdamW", "adamw").replace("pLR", "plr").replace("lin", "Lin"),
    "python-dict": repr(CLEAN),
    "no-quotes": TEXT.replace('"', ""),
    "no-outer-braces": TEXT[1:-1],
}


@pytest.fixture(scope="module")
def read_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("deepspeed") / "ds.json"

    def save_and_read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path)

    return save_and_read


@pytest.mark.parametrize("how", RESAVED)
def test_a_resaved_file_gives_the_clean_files_values(read_file, how):
    reading = read_file(RESAVED[how])
    assert reading.values == VALUES
    assert reading.not_needed == [
        "zero_optimization.overlap_comm",
        "zero_optimization.reduce_bucket_size",
    ]
    assert reading.unknown == []


def test_a_dict_text_and_base64_are_read_alike():
    for source in (CLEAN, TEXT, base64.urlsafe_b64encode(TEXT.encode()).decode()):
        assert read(source).values == VALUES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace('"stage"', '"stgae"'), r"line 25: .*stgae.* Did you mean 'stage'"),
        (TEXT.replace("n_steps", "n_step"), "Did you mean 'gradient_accumulation_steps'"),
        (TEXT.replace('"fp16"', '"FP16"'), "line 2: .* Did you mean 'fp16'"),
        (TEXT.replace("200", '200,\n"enabled": false'), "line 5: 'enabled' .* on line 3"),
        (TEXT.replace('"stage":', '"stage"'), "line 25: Expecting ':'"),
        ('{\n"steps_per_print": 5 "gradient_clipping": 2\n}', "line 2: a comma or a quote"),
        (TEXT.replace("3e-05", "0,00003"), "line 9: "),
        (TEXT[:-1], "line 29: the text ends"),
        (TEXT + "\n}", "line 30: Extra data"),
        (TEXT + "/* open", "line 29: the text ends inside"),
        (TEXT.replace(": 4", ": 2.5"), "line 28: gradient_accumulation_steps=2.5 .* whole"),
        (TEXT.replace("3e-05", "1e999"), "lr=inf"),
        (TEXT.replace("true", '"maybe"'), "true or false"),
        (TEXT.replace("linear", "cubic"), "'log' or 'linear'"),
        ('{"fp16": true}', "not a block"),
        ('{"fp16": {"enabled": true}, "bfloat16": {"enabled": true}}', "both fp16 and bf16"),
        ('{"optimizer": {"params": {"lr": 1}}}', "optimizer has no type"),
        ('{"scheduler": {"type": "WarmupCosineLR", "params": {"warmup_max_lr": 1}}}', "takes no"),
        ('{"hidden_size": 8}', "none of DeepSpeed's keys"),
        ("", "holds no settings"),
        ("[1]", "holds no settings"),
        (TEXT.encode("utf-16")[:-1], "not text"),
        (TEXT + " " * 2**20, "larger than 1 MiB"),
        ('{"timers":' + "[" * 32 + "]" * 32 + "}", "more than 32 levels"),
        ('{"a":' * 100_000, "more than 32 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) and 0 < len(value) < 45 else "file",
)
def test_a_mistake_is_named(read_file, content, message):
    with pytest.raises(ConfigError, match=message):
        read_file(content)


def test_the_limits_are_inclusive(read_file):
    assert read_file(TEXT.ljust(2**20)).values == VALUES
    assert read_file('{"timers":' + "[" * 31 + "]" * 31 + "}").not_needed == ["timers"]


def test_what_is_no_configuration_is_refused(tmp_path):
    endless = {}
    endless["timers"] = endless
    cases = [(tmp_path / "no.json", "No such"), (tmp_path, "Is a dir"), (3, "a path or a dict")]
    for source, message in [*cases, (endless, "32 levels")]:
        with pytest.raises(ConfigError, match=message):
            read(source)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"optimizer": {"params": {"freeze_step": 9}, "type": "OneBitAdam"}}, "OneBitAdam"),
        ({"optimizer": {"type": "Adam", "params": {"amsgrad": True}}}, "amsgrad"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "bias_correction"),
        ({"scheduler": {"type": "OneCycle"}}, "OneCycle"),
        ({"scheduler": {"type": "WarmupLR", "params": {"last_batch_iteration": 7}}}, "last_batch"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights"),
        ({"amp": {"enabled": True}}, "amp"),
        ({"compression_training": {"pruning": {"shared": {"enabled": True}}}}, "compression"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
        ({"next_years_feature": {"enabled": True}}, "next_years_feature"),
    ],
)
def test_a_key_that_would_change_the_result_is_refused(config, name):
    with pytest.raises(UnsupportedError, match=name):
        read(config)


def test_legacy_keys_and_features_that_are_off_are_accepted():
    reading = read(
        {
            "bfloat16": {"enabled": "auto", "initial_scale_power": 300},
            "fp16": {"opt_level": "O2", "hysteresis": "auto"},
            "zero_optimization": {"cpu_offload_params": True, "max_live_parameters": 0},
            "amp": {"enabled": "auto", "opt_level": "auto"},
            "tensor_parallel": {"autotp_size": 1},
            "seed": 3,
        }
    )
    assert (reading.values, reading.unknown) == ({"bf16.enabled": "auto"}, ["seed"])
    assert read({"zero_optimization": True}).values == {"zero_optimization.stage": 1}
    both = {"bfloat16": {"enabled": True}, "bf16": {"enabled": False}}
    assert read(both).values == {"bf16.enabled": False}


@seeded
@given(
    lr=st.floats(0, 1e3),
    steps=st.integers(1, 10**15),
    path=st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1).map("/{}".format),
    indent=st.sampled_from([None, 0, 4, "\t"]),
    escaped=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
)
def test_any_json_is_read_as_json_reads_it(read_file, lr, steps, path, indent, escaped, encoding):
    config = {
        "optimizer": {"type": "Adam", "params": {"lr": lr}},
        "zero_optimization": {"offload_param": {"nvme_path": path}},
        "train_batch_size": steps,
    }
    text = json.dumps(config, indent=indent, ensure_ascii=escaped)
    assert read_file(text.encode(encoding)).values == {
        "optimizer.params.lr": lr,
        "optimizer.type": "Adam",
        "train_batch_size": steps,
        "zero_optimization.offload_param.nvme_path": path,
    }


@seeded
@given(st.integers(0, len(TEXT)), st.integers(0, 9), st.text("{}[]\"',:/*#\\\n -e1\0", max_size=4))
def test_a_damaged_file_is_read_or_refused_by_its_name(read_file, start, length, inserted):
    try:
        said = read_file(TEXT[:start] + inserted + TEXT[start + length :]).label
    except FastOffloadError as error:
        said = str(error)
    assert "ds.json" in said


UNITS = {"": 1, "B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
UNITS |= {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "M": 2**20, "G": 2**30}


@seeded
@given(
    st.integers(0, 10**9),
    st.sampled_from(sorted(UNITS)),
    st.sampled_from(["", " ", "\u00a0"]),
    st.sampled_from([str, str.lower, str.upper]),
)
def test_a_size_is_its_number_times_its_unit(count, unit, gap, case):
    assert parse_size("size", case(f" {count}{gap}{unit}")) == count * UNITS[unit]
    if UNITS[unit] > 1:
        assert parse_size("size", f"{count}.5{unit}") == Fraction(2 * count + 1, 2) * UNITS[unit]


@seeded
@given(st.integers(0, 2**45))
def test_a_size_that_is_offered_is_enough(nbytes):
    assert nbytes <= parse_size("size", format_size(nbytes, round_up=True)) <= nbytes * 1.1


@seeded
@given(st.text("0123456789._e+-% kmgib,", max_size=8))
def test_any_text_is_a_size_or_a_config_error(text):
    try:
        assert parse_size("size", text) >= 0
    except ConfigError as error:
        assert repr(text) in str(error)


# The right values of this test and the next are from DeepSpeed's own classes.
@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("WarmupLR", {}, [0, 0, 0.5, 0.792481, 1, 1, 1]),
        ("WarmupLR", {"warmup_type": "linear"}, [0, 0, 0.25, 0.5, 0.75, 1, 1]),
        ("WarmupLR", {"warmup_num_steps": 1, "warmup_min_lr": 0.2}, [0.2, 0.2, 1, 1]),
        ("WarmupDecayLR", {}, [0, 0, 5e-4, 7.92481e-4, 1e-3, 1e-3, 5e-4, 0, 0]),
        (
            "WarmupDecayLR",
            {"warmup_min_lr": 0.5, "warmup_max_lr": 1},
            [0.5, 0.5, 0.75, 0.896241, 1, 1, 0.75, 0.5, 0.5],
        ),
        ("WarmupCosineLR", {}, [0, 0, 0.5, 0.792481, 1, 0.50005, 1e-4, 1e-4]),
        (
            "WarmupCosineLR",
            {"warmup_min_ratio": 0.5, "cos_min_ratio": 0.1},
            [0, 0.5, 0.75, 0.896241, 1, 0.55, 0.1, 0.1],
        ),
    ],
)
def test_schedules_give_deepspeeds_rates(kind, params, expected):
    reading = read({"scheduler": {"type": kind, "params": {"warmup_num_steps": "auto"} | params}})
    schedule = meaning.schedule(reading, 6, params.get("warmup_num_steps", 4))
    rates = [schedule.rate(1.0, updates) for updates in range(len(expected))]
    assert rates == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("steps", "changes", "expected"),
    [
        ("........", {}, [8, 8, 8, 16, 16, 16, 32, 32]),
        ("XXXX", {}, [8, 4, 2, 1]),
        ("X.X.X.", {}, [8, 8, 4, 4, 2, 2]),
        ("X.X.X.", {"is_consecutive": True}, [8] * 6),
        ("X....XX", {}, [8, 8, 8, 8, 16, 16, 8]),
        ("XX", {"patience": 1, "least": 3}, [4, 3]),
        ("XXX.....", {"is_fixed": True}, [8] * 8),
    ],
)
def test_the_scale_moves_as_deepspeeds(steps, changes, expected):
    usual = {"is_fixed": False, "window": 3, "patience": 2, "is_consecutive": False, "least": 1}
    rule, scale, seen = Hysteresis(**usual | changes), LossScale(8), []
    for step in steps:
        rule.record(scale, overflow=step == "X")
        seen.append(scale.value)
    assert seen == expected
    if scale.value == rule.least:
        with pytest.raises(EngineError, match=f"min_loss_scale={rule.least}"):
            rule.record(scale, overflow=True)


@pytest.mark.parametrize(
    ("kind", "params", "decoupled", "decay"),
    [
        ("Adam", {}, True, 0),
        ("Adam", {"adam_w_mode": False}, False, 0),
        ("AdamW", {"adam_w_mode": False}, True, 0),
        ("AdamW", {"torch_adam": True}, True, 0.01),
    ],
)
def test_adam_has_deepspeeds_defaults(kind, params, decoupled, decay):
    expected = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": decay}
    reading = read({"optimizer": {"type": kind, "params": params}})
    assert meaning.adam(reading) == (decoupled, expected)


def test_a_keyword_beats_a_variable_beats_the_file(tmp_path, monkeypatch):
    reading = read(
        {
            "zero_optimization": {
                "offload_param": {"device": "nvme", "nvme_path": tmp_path},
                "offload_optimizer": {"device": "cpu", "nvme_path": tmp_path / "unused"},
            },
            "aio": {"block_size": 8192, "queue_depth": 4, "intra_op_parallelism": 2},
        }
    )

    def chosen(config):
        config = meaning.configure(reading, config)[0]
        return config.swap_dir, config.swap_block_size, config.swap_queue_depth

    assert chosen(Config()) == ((tmp_path,), 8192, 8)
    assert chosen(_from_keywords(Config(swap_dir=None), {"threads": 1})) == (None, 8192, 8)
    assert chosen(copy.copy(Config(swap_queue_depth=5))) == ((tmp_path,), 8192, 5)
    monkeypatch.setenv("FASTOFFLOAD_SWAP_QUEUE_DEPTH", "32")
    assert chosen(Config())[2] == 32
    assert chosen(Config(swap_queue_depth=6))[2] == 6


def test_a_path_after_a_half_curly_key_is_no_comment():
    text = '{"zero_optimization": {"offload_param": {"device": "nvme", "nvme_path\u201d: "/a"}}}'
    assert read(text).nvme_paths == ["/a"]


def test_plan_refuses_a_dtype_that_training_would(tmp_path, capsys):
    tiny_gpt2().config.save_pretrained(tmp_path)
    text = '{"data_types": {"grad_accum_dtype": "fp32"}}'
    command = ["plan", str(tmp_path), "--gpu", "a100", "--ram", "64GiB", "--deepspeed", text]
    assert main(command) == 2
    assert "grad_accum_dtype='fp32' is not supported" in capsys.readouterr().err
    assert main([*command, "--dtype", "fp32"]) == 0


def test_plan_shows_the_reading_and_plans_with_it(tmp_path, capsys):
    tiny_gpt2().config.save_pretrained(tmp_path)
    path, swap = tmp_path / "ds.json", tmp_path / "swap"
    zero = {"offload_param": {"device": "nvme", "nvme_path": str(swap)}, "sub_group_size": 1}
    path.write_text(json.dumps(CLEAN | {"zero_optimization": zero}))
    command = ["plan", str(tmp_path), "--gpu", "a100", "--ram", "64GiB", "--deepspeed", str(path)]
    assert main([*command, "--json", "--accumulate", "2"]) == 0
    answer = json.loads(capsys.readouterr().out)
    inputs = {name: answer["inputs"][name]["value"] for name in ("dtype", "accumulate", "swap_dir")}
    assert inputs == {"dtype": "fp16", "accumulate": 2, "swap_dir": [str(swap)]}
    assert answer["deepspeed"]["values"]["optimizer.params.lr"] == 3e-5
    assert not swap.exists()
    assert main(command) == 0
    text = capsys.readouterr().out
    assert "  gradient_accumulation_steps = 4\n" in text
    assert "Not needed: zero_optimization.sub_group_size." in text
    path.write_text('{"fp61": {}}')
    assert main(command) == 2
    assert "Did you mean 'fp16'" in capsys.readouterr().err
