"""Groups of micro-batches that turn themselves on."""

import json
from contextlib import nullcontext

import pytest
import torch
import transformers

import fastoffload
from checkpoint_support import state_of
from fastoffload._engine import group_choice, turns
from fastoffload._engine.engine import Engine
from fastoffload._planning import hardware
from mishaps import run_out_of_memory
from small_gpu import SmallGpu
from support import arguments, assert_same_bits, logged, tiny_gpt2, token_dataset

SLOW_LINK = hardware.Card(0, 1000, 1000, 1000, link_rate=0.001)
on_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.fixture
def groups(monkeypatch):
    """The sizes of those that have run."""
    sizes, run_group = [], Engine.run_group

    def recorded(engine, steps, model):
        sizes.append(len(steps))
        return run_group(engine, steps, model)

    monkeypatch.setattr(Engine, "run_group", recorded)
    return sizes


@pytest.fixture
def make(device, tmp_path, monkeypatch):
    """A Trainer whose gradients must cross a link that is slow beside its compute."""
    shape = {"n_layer": 12, "n_embd": 1024} if device.type == "cuda" else {"n_layer": 12}
    total = 12 * sum(param.numel() for param in tiny_gpt2(**shape).parameters())
    gpu = SmallGpu(device, monkeypatch, total)
    monkeypatch.setattr(group_choice, "_card", lambda _: SLOW_LINK)

    def make(cls=fastoffload.Trainer, data=None, group=None, **overrides):
        model = tiny_gpt2(**shape)
        settings = {"gradient_accumulation_steps": 4, "max_steps": 3} | overrides
        config = gpu.config(model, **({"micro_batch_group": group} if group else {}))
        args = arguments(tmp_path / "out", device, **settings)
        return cls(model, args, train_dataset=data or token_dataset(), offload=config)

    return make


def test_groups_start_after_one_step_and_a_resume_follows(make, groups, tmp_path, capsys):
    def run(**resume):
        trainer = make(save_strategy="steps", save_steps=1, max_steps=2)
        trainer.train(**resume)
        state = state_of(trainer)
        fastoffload.release(trainer.model)
        return state

    unbroken, first = run(), tmp_path / "out" / "checkpoint-1"
    assert groups == [4]
    assert "4 micro-batches pass each layer together" in capsys.readouterr().err
    assert json.loads((first / "fastoffload_settings.json").read_text())["micro_batch_group"] == 4
    assert_same_bits(run(resume_from_checkpoint=str(first)), unbroken)


@on_cpu
def test_a_checkpoint_without_groups_resumes_without(make, groups, tmp_path):
    trainer = make(group=1, save_strategy="steps", max_steps=1)
    trainer.train()
    fastoffload.release(trainer.model)
    make().train(resume_from_checkpoint=True)
    assert groups == []


@on_cpu
def test_they_stay_off_where_the_link_is_fast(make, groups, monkeypatch):
    monkeypatch.setattr(group_choice, "_card", lambda _: hardware.Card(0, 1, 1, 1, link_rate=500))
    make().train()
    assert groups == []


class OwnLoss(fastoffload.Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


class OwnBatches(fastoffload.Trainer):
    def get_batch_samples(self, *args, **kwargs):
        batches, count = super().get_batch_samples(*args, **kwargs)
        return [dict(batch) for batch in batches], count


class Watcher(transformers.TrainerCallback):
    def on_substep_end(self, *args, **kwargs):
        pass


@pytest.mark.parametrize(
    "foreign", ["loss", "batches", "module hook", "parameter hook", "callback", "saving"]
)
@on_cpu
def test_they_stay_off_beside_code_that_is_not_known(make, groups, foreign):
    cls = {"loss": OwnLoss, "batches": OwnBatches}.get(foreign, fastoffload.Trainer)
    trainer = make(cls, max_steps=2)
    if foreign == "module hook":
        trainer.model.transformer.h[1].register_forward_hook(lambda *_: None)
    elif foreign == "parameter hook":
        trainer.model.transformer.wpe.weight.register_hook(lambda _: None)
    elif foreign == "callback":
        trainer.add_callback(Watcher())
    with torch.autograd.graph.save_on_cpu() if foreign == "saving" else nullcontext():
        trainer.train()
    assert groups == []


@on_cpu
def test_longer_batches_form_smaller_groups(make, groups):
    data = token_dataset(8, length=8) + token_dataset(8, length=16) + token_dataset(8, length=32)
    trainer = make(data=data)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
    trainer.train()
    assert groups == [2, 2]


@pytest.mark.parametrize("cause", ["sets 'last_mean'", "out of memory"])
def test_a_chosen_group_that_cannot_run_is_redone_one_at_a_time(make, groups, cause):
    def run(group):
        trainer = make(group=group)
        for module in trainer.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0

        def keep(module, _, output):
            if cause != "out of memory":
                module.last_mean = output.mean().item()
            elif turns.current() and turns.current().index == 2:
                run_out_of_memory()

        keep.__module__ = "transformers.models.gpt2"
        trainer.model.transformer.h[1].mlp.register_forward_hook(keep)
        trainer.train()
        fastoffload.release(trainer.model)
        return logged(trainer, "loss"), logged(trainer, "grad_norm")

    with pytest.warns(UserWarning, match=f"one at a time from here on.*{cause}"):
        actual = run(None)
    assert [size for size in groups if size > 1] == [4]
    assert actual == run(1)
