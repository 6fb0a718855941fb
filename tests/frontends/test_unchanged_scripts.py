"""Scripts that know nothing of fastoffload, under `fastoffload run`, with people's DeepSpeed files.

Those files are under their authors' licences, so they are not here. DS_CONFIGS names their folder.
"""

import importlib.util
import json
import math
import os
import re
from pathlib import Path

import pytest
import torch
import transformers

from support import examples, tiny_gpt2, weights_of
from support.commands import FASTOFFLOAD, succeed
from support.paths import ROOT

FILES = Path(os.environ.get("DS_CONFIGS", ROOT.parent / "shared" / "ds_configs")).absolute()

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FILES.is_dir(), reason="DS_CONFIGS names no folder of DeepSpeed files"),
    pytest.mark.skipif(bool(importlib.util.find_spec("deepspeed")), reason="DeepSpeed is here"),
]

TRAIN = """
import transformers

parser = transformers.HfArgumentParser(transformers.TrainingArguments)
(args,) = parser.parse_args_into_dataclasses()
model = transformers.AutoModelForCausalLM.from_pretrained("model")
rows = [{"input_ids": list(range(16)), "labels": [-100, *range(1, 16)]}]
transformers.Trainer(model, args, train_dataset=rows).train()
"""


def train(directory, source, file, steps, flags, options=""):
    """Runs the script, and returns the rows that it logged."""
    assert "fastoffload" not in source
    (directory / "train.py").write_text(source)
    flags = f"{flags} --output_dir out --use_cpu --disable_tqdm true --max_steps {steps}"
    flags += f" --logging_steps 1 --save_strategy steps --save_steps {steps}"
    command = [*FASTOFFLOAD, "run", *options.split(), "train.py", "--deepspeed", file]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = succeed(*command, *flags.split(), cwd=directory, env=env)
    assert done.stderr.count(f"fastoffload: following {file}, without DeepSpeed.") == 1
    state = directory / "out" / f"checkpoint-{steps}" / "trainer_state.json"
    rows = json.loads(state.read_text())["log_history"]
    assert sum("offload/step_seconds" in row for row in rows) == steps
    return rows


def column(rows, key):
    return [float(row[key]) for row in rows if key in row]


def parse(file):
    return json.loads(re.sub("[\u201c\u201d]", '"', file.read_text(encoding="utf-8")))


def expected_rates(config, peak, warmup, rows):
    """By DeepSpeed's definitions, or Trainer's own line. A step that overflowed moves neither."""
    taken = [math.isfinite(norm) for norm in column(rows, "grad_norm")]
    steps, block = len(taken), config.get("scheduler")

    def share(done):
        if not block:
            return done / warmup if done < warmup else (steps - done) / (steps - warmup)
        step, length = max(done - 1, 0), max(warmup, 2)
        if step < length:
            is_linear = block["params"].get("warmup_type") == "linear"
            return step / length if is_linear else math.log(step + 1, length)
        return 1 if block["type"] == "WarmupLR" else (steps - step) / (steps - length)

    return [peak * share(sum(taken[:step])) for step in range(steps)]


def translation(directory):
    model = examples.random_model(directory / "model", "flan_t5-tiny")
    return f"{examples.translation(directory)} --model_name_or_path {model} --fp16"


@pytest.mark.parametrize(
    ("job", "ranks", "file", "flags", "peak", "warmup", "metric"),
    [
        (examples.opt, 2, "job_opt_13b", "", 1e-5, 0, "eval_loss"),
        # A value in the file must equal the argument, as it must under DeepSpeed.
        (
            examples.whisper,
            2,
            "job_whisper_large",
            "--weight_decay 0.01 --warmup_steps 500",
            1e-5,
            500,
            "eval_wer",
        ),
        (examples.glm, 1, "job_glm", "", 5e-6, 0, "eval_loss"),
        # Its file was the usual one for ZeRO-2, as the OPT job's is.
        (translation, 4, "job_opt_13b", "--eval_strategy epoch", 5e-5, 0, "eval_loss"),
        (examples.flan_t5, 4, "job_flan_t5_xxl", "", 1e-4, 0, "eval_exact_match"),
    ],
    ids=["opt", "whisper", "glm", "translation", "flan_t5"],
)
def test_a_job_needs_only_the_launcher(job, ranks, file, flags, peak, warmup, metric, tmp_path):
    script = (ROOT / "examples" / f"{job.__name__}.py").read_text()
    source = re.sub(r"(?m)^.*fastoffload.*\n", "", script)
    file = FILES / f"{file}.json"
    rows = train(tmp_path, source, file, 8, f"{job(tmp_path)} {flags}", f"--num_gpus {ranks}")

    rates = expected_rates(parse(file), peak, warmup, rows)
    assert column(rows, "learning_rate") == pytest.approx(rates)
    assert any(rates)
    assert column(rows, metric)
    assert all(map(math.isfinite, column(rows, "loss") + column(rows, metric)))
    assert len(list(tmp_path.glob("out/checkpoint-8/rng_state*"))) == ranks

    (name,) = transformers.AutoConfig.from_pretrained(tmp_path / "out").architectures
    load = getattr(transformers, name).from_pretrained
    dtype = torch.bfloat16 if job is examples.flan_t5 else torch.float16
    before, after = (weights_of(load(tmp_path / each, dtype=dtype)) for each in ("model", "out"))
    torch.testing.assert_close(after, before, rtol=2**-7, atol=2 * sum(rates))
    assert sum(not torch.equal(after[key], before[key]) for key in before) > len(before) / 2


@pytest.mark.parametrize("file", sorted(FILES.glob("*.json")), ids=lambda file: file.stem)
def test_a_file_trains_as_plain_torch_would(file, tmp_path):
    config, model = parse(file), tiny_gpt2(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model.save_pretrained(tmp_path / "model")

    def stated(block, key, default):
        value = config.get(block, {}).get("params", {}).get(key, "auto")
        return default if value == "auto" else value

    peak, decay = stated("optimizer", "lr", 1e-3), stated("optimizer", "weight_decay", 0.0)
    warmup = stated("scheduler", "warmup_num_steps", 4)
    precision = "fp16" if config.get("fp16", {}).get("enabled") else "bf16"
    flags = f"--{precision} --learning_rate {peak} --weight_decay {decay} --warmup_steps {warmup}"
    flags += " --per_device_train_batch_size 1 --report_to none"
    # A file's nvme_path may exist here, and belong to someone else.
    options = "--swap-dir ." if "nvme_path" in json.dumps(config) else ""
    rows = train(tmp_path, TRAIN, file, 16, flags, options)

    rates = expected_rates(config, peak, warmup, rows)
    assert column(rows, "learning_rate") == pytest.approx(rates)
    adam = torch.optim.AdamW(model.parameters(), weight_decay=decay)
    tokens, expected = torch.arange(16)[None], []
    for rate, norm in zip(rates, column(rows, "grad_norm"), strict=True):
        loss = model(tokens, labels=tokens).loss
        expected.append(loss.item())
        if math.isfinite(norm):
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.param_groups[0]["lr"] = rate
            adam.step()
            adam.zero_grad()
    fall = expected[0] - expected[-1]
    assert fall > 0.01
    assert column(rows, "loss") == pytest.approx(expected, abs=max(fall / 100, 2e-3))
