"""A job that is refused at its start is told what `fastoffload plan` would tell it."""

import re

import peft
import pytest
import torch
import transformers

import fastoffload
from fastoffload import _cli as cli
from fastoffload._forecast import running
from fastoffload._frontends import refusal
from support import CPU, Net, adamw, arguments, tiny_gpt2, token_dataset, train
from support.launch import launch
from support.mishaps import run_out_of_memory
from support.small_gpu import Gpu

KIB = 1024


def remedies_in(text):
    """Each one's lines of code, by its flags."""
    blocks = re.findall(r"^  (--.*)\n((?:      .*\n?)+)", text, re.MULTILINE)
    return {flags: [line.strip() for line in lines.splitlines()[2:]] for flags, lines in blocks}


def run_trainer(tmp_path, model=None, **options):
    args = arguments(tmp_path, CPU, max_steps=1, **options)
    transformers.Trainer(model or tiny_gpt2(), args, train_dataset=token_dataset()).train()


def refusal_of(function, *args, **options):
    with pytest.raises(fastoffload.BudgetError) as caught:
        function(*args, **options)
    return str(caught.value)


def test_trainers_remedies_are_plans_and_each_trains_as_pasted(tmp_path, capsys, monkeypatch):
    model = tiny_gpt2().bfloat16()
    fastoffload.enable(host_memory=2400 * KIB, threads=1)
    text = refusal_of(run_trainer, tmp_path, model, bf16=True)
    fastoffload.disable()
    assert "micro-batches of 2 x 16 tokens" in text
    remedies = remedies_in(text)
    assert {"--swap-dir DIR", "--host-memory 1GiB"} < remedies.keys()
    assert "Not exact: it rounds" in text

    model.config.save_pretrained(tmp_path)
    flags = f"--host-memory {2400 * KIB} --threads 1 --gpu none --dtype bf16 --batch 2 --seq-len 16"
    assert cli.main(["plan", str(tmp_path), *flags.split()]) == 1
    assert remedies_in(capsys.readouterr().out) == remedies

    monkeypatch.chdir(tmp_path)
    for lines in remedies.values():
        options = {"bf16": True}
        names = {"TrainingArguments": lambda _, to=options, **job: to.update(job)}
        exec("\n".join(lines), {"fastoffload": fastoffload, **names})
        run_trainer(tmp_path, tiny_gpt2().bfloat16(), **options)


def test_a_long_sequence_that_runs_out_of_memory_is_told_what_would_fit(tmp_path, monkeypatch):
    card, gpus = {"gpu": "t4", "card_nbytes": 2 << 30}, running._gpus
    monkeypatch.setattr(running, "_gpus", lambda *args: gpus(*args) | card)
    model = tiny_gpt2(n_layer=1, n_positions=4096)
    model.transformer.wte.register_forward_hook(run_out_of_memory)
    args, data = arguments(tmp_path, CPU), token_dataset(2, 4096)
    with pytest.raises(torch.OutOfMemoryError, match=r"fits has [123],\d{3} tokens.*GPU memory"):
        fastoffload.Trainer(model, args, train_dataset=data).train()


def test_the_remedies_know_the_adapters_and_the_optimizer():
    adapter = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(tiny_gpt2(), adapter)
    config = fastoffload.Config(host_memory=600 * KIB)
    optimizer = torch.optim.Adafactor(model.parameters())
    text = refusal_of(fastoffload.prepare, model, optimizer, config, device=CPU)
    assert remedies_in(text)["--host-memory 1GiB"] == [
        'config = fastoffload.Config(host_memory="1GiB")'
    ]
    assert "--moments" not in text
    assert "Activations are" not in text, "the model with its adapters was not traced"


def test_any_module_gets_remedies_and_is_told_what_they_leave_out():
    model, config = Net(), fastoffload.Config(host_memory=500 * KIB)
    text = refusal_of(fastoffload.prepare, model, adamw(model), config, device=CPU)
    assert "--swap-dir DIR" in remedies_in(text)
    assert "checkpointing" not in text
    assert "Activations are not counted" in text


def test_a_refusal_at_the_first_step_is_explained_too(device, monkeypatch):
    gpu = Gpu(device, monkeypatch)
    pair = gpu.prepare(host_memory=gpu.state // 8)
    text = refusal_of(train, *pair, gpu.data((4, 36)))  # The pass itself has room to spare.
    assert "of the GPU for activations" in text
    assert "micro-batches of 1 x 1,024 tokens" in text


def test_a_search_that_fails_does_not_hide_the_refusal(monkeypatch):
    monkeypatch.setattr(refusal, "dry_run", lambda *_: 1 // 0)
    model, config = Net(), fastoffload.Config(host_memory=500 * KIB)
    text = refusal_of(fastoffload.prepare, model, adamw(model), config, device=CPU)
    assert re.search(r"(?s)needs .* of RAM .*search for other remedies failed: ZeroDivision", text)


def refused_on_each_rank(tmp_path):
    fastoffload.enable(host_memory=2400 * KIB, threads=1)
    return refusal_of(run_trainer, tmp_path)


@pytest.mark.slow
def test_every_rank_gives_the_remedies(tmp_path):
    first, second = map(remedies_in, launch(refused_on_each_rank, 2, tmp_path))
    assert "--host-memory 1GiB" in first
    assert first == second
