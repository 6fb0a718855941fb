"""The README and the docs, followed as a reader would, with a tiny model for each large one."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import fastoffload
from fastoffload import _cli as cli
from fastoffload._cli.run import command as launcher
from fastoffload._engine.prepare import engines_of
from fastoffload._sizes import GIB
from support import arguments, token_dataset, weights_of
from support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LARGE_MODEL = re.compile(r"facebook/opt-13b|meta-llama/Llama-3\.1-8B|docs/models/\S+\.json")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# These need other machines or packages, real data or hours. Other tests run them at a small size.
ELSEWHERE = re.compile(r"torchrun |python -m bench\.|python examples/|fastoffload run trl ")
INSTALLING = ("scripts/install_system_packages.sh", "pip install .")


def blocks(page, language):
    return [body for kind, body in FENCED.findall(page.read_text()) if kind == language]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [" ".join(words) for line in lines if (words := line.partition("#")[0].split())]


def succeed(command, cwd, **env):
    result = subprocess.run(
        command,
        check=False,
        shell=True,
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder with an untrained OPT and a tokenizer that knows one word."""
    folder = tmp_path_factory.mktemp("tiny")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "word": 5}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    shape = {"hidden_size": 16, "ffn_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = transformers.OPTConfig(**shape, vocab_size=300, dropout=0.0)
    transformers.OPTForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def localise(tiny, tmp_path, monkeypatch):
    """Enters a folder with the files that the pages name, and rewrites an example for it."""

    def localise(text):
        text = LARGE_MODEL.sub(str(tiny), text).replace("/nvme/swap", str(tmp_path))
        return text.replace("bf16=True", "bf16=True, use_cpu=True")

    monkeypatch.chdir(tmp_path)
    (script,) = blocks(ROOT / "docs/getting-started.md", "python")
    Path("package").mkdir()
    for name in ("train.py", "package/train.py"):
        Path(name).write_text(localise(script))
    Path("train.txt").write_text("word " * 2048)
    Path("ds_config.json").write_text('{"zero_optimization": {"stage": 3}}')
    Path("rates.json").write_text(
        '{"results": [{"benchmark": "swap", "pattern": "mixed", "gb_per_s": 3}]}'
    )
    return localise


def as_assumed(tiny):
    """The names that a fragment takes for granted, in an ordinary script."""
    model, data = transformers.AutoModelForCausalLM.from_pretrained(tiny), token_dataset(rows=8)
    tokens = torch.stack([row["input_ids"] for row in data]).to(DEVICE)
    return {
        "fastoffload": fastoffload,
        "torch": torch,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "model": model,
        "data": data,
        "args": arguments("out", DEVICE, max_steps=1, save_strategy="steps"),
        "config": fastoffload.Config(initial_loss_scale=128),
        "batches": [{"input_ids": tokens, "labels": tokens}] * 2,
    }


def assert_trained_on_the_engine(model, tiny):
    assert None not in engines_of(model)
    before = weights_of(transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=model.dtype))
    after = weights_of(model)
    assert all(weight.isfinite().all() for weight in after.values())
    assert any(not weight.equal(before[name]) for name, weight in after.items())


def test_the_readmes_example_trains_and_nothing_in_it_is_deprecated(localise, tiny, recwarn, capfd):
    (example,) = blocks(ROOT / "README.md", "python")
    names = {"data": token_dataset(rows=4)}
    exec(localise(example), names)
    assert_trained_on_the_engine(names["model"], tiny)
    said = [*capfd.readouterr(), *(f"{each.category} {each.message}" for each in recwarn)]
    assert not [text for text in said if re.search("(?i)deprecat|FutureWarning", text)]


def test_the_examples_of_the_api_train(localise, tiny):
    enabling, *trainings = blocks(ROOT / "docs/usage.md", "python")[:3]
    exec(localise(enabling), {})
    fastoffload.disable()
    for example in trainings:
        exec(localise(example), names := as_assumed(tiny))
        assert_trained_on_the_engine(names["model"], tiny)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_the_examples_of_mixed_optimizers_train(localise, tiny):
    preparing, training = blocks(ROOT / "docs/usage.md", "python")[3:]
    exec(preparing, names := as_assumed(tiny))
    exec(f"{training}trainer.train()", names)
    assert_trained_on_the_engine(names["model"], tiny)


def test_the_examples_of_checkpoints_keep_the_weights(localise, tiny):
    saving, exporting = blocks(ROOT / "docs/checkpoints.md", "python")
    names = as_assumed(tiny)
    model = names["model"]
    trainer = fastoffload.Trainer(model, names["args"], train_dataset=names["data"])
    trainer.train()
    trained = weights_of(model)
    names |= {"trainer": trainer, "optimizer": trainer.optimizer, "schedule": trainer.lr_scheduler}
    exec(saving + exporting.replace("checkpoint-500", "checkpoint-1"), names)
    for folder in ("run/latest", "exported"):
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(weights_of(saved), trained, rtol=0, atol=0)


def test_the_examples_of_frameworks_reach_the_engine(localise, tiny):
    trl, lightning = pytest.importorskip("trl"), pytest.importorskip("lightning")
    names = as_assumed(tiny)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss / 1024  # So that the first step does not overflow.

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def train_dataloader(self):
            return torch.utils.data.DataLoader(names["data"], batch_size=8)

        def on_train_epoch_end(self):
            self.trainer.should_stop = True

    module = Module()
    module.model = names["model"].train()
    names |= {"trl": trl, "lightning": lightning, "module": module}
    examples = "".join(blocks(ROOT / "docs/frameworks.md", "python"))
    exec(localise(examples).replace("strategy=strategy", "strategy=strategy, devices=1"), names)
    assert issubclass(names["DPO"], trl.DPOTrainer)
    assert_trained_on_the_engine(module.model, tiny)


def test_no_page_has_an_example_that_is_not_run():
    with_python = {page.stem for page in PAGES if blocks(page, "python")}
    run = {"README", "getting-started", "usage", "checkpoints", "frameworks"}
    assert with_python == run


def each_command():
    for command in dict.fromkeys(command for page in PAGES for command in commands(page)):
        if command not in INSTALLING and not ELSEWHERE.search(command):
            is_slow = re.search(
                r"fastoffload (doctor|run(?! --nnodes| train.py$))|python ", command
            )
            yield pytest.param(command, id=command, marks=[pytest.mark.slow] * bool(is_slow))


@pytest.mark.parametrize("command", list(each_command()))
def test_a_command_works(command, localise, capfd):
    command = localise(command)
    program, *words = shlex.split(command.partition(">")[0])
    if "make" in (program, *words):  # test_demo.py runs the demo, and this is `make test`.
        succeed(command.replace("make ", "make --dry-run ", 1), ROOT)
    elif words[0] == "plan":
        assert cli.main(words) == 0
        assert "A step takes about" in capfd.readouterr().out
    elif words[0] == "bench":
        assert cli.main([*words, "--size", "8MiB", "--seconds", "0.01"]) == 0
    elif "--nnodes" in words:  # The other machine is missing.
        assert launcher._machine_flags(launcher._make_parser().parse_args(words[1:]))
    else:
        command = re.sub("^fastoffload", "python -m fastoffload", command)
        command = command.replace("python ", f"{sys.executable} ", 1)
        output = succeed(command, ".", CUDA_VISIBLE_DEVICES="")
        if "doctor" in words:
            assert "Nothing blocks training" in output
        else:
            assert "of them trained" in output
            transformers.AutoModelForCausalLM.from_pretrained("out")


@pytest.mark.slow
def test_the_readmes_install_passes_the_doctor(tmp_path):
    """In a new environment, which sees this one's torch so that none is downloaded."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info")
    source, environment = (
        shutil.copytree(ROOT, tmp_path / "source", ignore=ignored),
        tmp_path / "venv",
    )
    venv.create(environment, with_pip=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
    script = f"set -e\n{blocks(ROOT / 'README.md', 'sh')[0]}"
    path = f"{environment}/bin:{os.environ['PATH']}"
    output = succeed(script, source, PATH=path, PYTHONPATH="", INSTALL_SYSTEM_PACKAGES="no")
    assert "Nothing blocks training" in output
    assert (packages / "fastoffload/_native.abi3.so").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["getting-started", "planning"])
def test_a_page_shows_what_plan_prints(name, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    page = ROOT / f"docs/{name}.md"
    cli.main(next(line for line in commands(page) if "docs/models" in line).split()[1:])
    printed = capsys.readouterr().out.splitlines()
    assert set(blocks(page, "text")[0].splitlines()) - set(printed) <= {"  ..."}


def projections():
    """Each row of the README's table, as the flags of `plan` and the last two cells."""
    cards = {"T4": "t4", "RTX 4090": "rtx4090", "V100": "v100", "H100": "h100"}
    row = rf"^\| (\S+) \| (One|Two) ({'|'.join(cards)}).*? \| (\d+) \| (\S+) \| (\S+) \| ([\d.]+)"
    moments = {"14": "fp32", "8.1": "8bit", "5.6": "4bit --master-weights false"}
    for model, count, card, ram, nbytes, swap, seconds in re.findall(
        row, (ROOT / "README.md").read_text(), re.MULTILINE
    ):
        flags = f"docs/models/{model.lower()}.json --gpu {cards[card]} --ram {ram}GiB"
        flags += f" --gpus {1 + (count == 'Two')} --moments {moments[nbytes]}"
        yield flags, float(swap.replace("none", "0")), float(seconds)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "swap", "seconds"), list(projections()))
def test_the_readmes_projections_are_the_plans(flags, swap, seconds, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    flags += " --threads 7 --gradient-checkpointing --json" + " --swap-dir /nvme/swap" * bool(swap)
    assert cli.main(["plan", *flags.split()]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert round(answer["tiers"]["swap"]["total_bytes"] / GIB) == swap
    assert answer["step"]["seconds"] == pytest.approx(seconds, rel=0.05)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCED.sub("", page.read_text())):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    for source in [*ROOT.glob("python/**/*.py"), *ROOT.glob("bench/**/*.py")]:
        named = re.findall(r"docs/[\w-]+\.md", source.read_text())
        broken += [(source.name, name) for name in named if not (ROOT / name).exists()]
    assert not broken


def test_every_public_name_setting_and_command_is_described():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in fastoffload.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []
    assert [name for name in cli.COMMANDS if f"fastoffload {name}" not in manual] == []
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert set(listed) == {field.name for field in dataclasses.fields(fastoffload.Config)}
