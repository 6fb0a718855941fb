"""Groups of micro-batches that turn themselves on."""

import functools
import json
from contextlib import nullcontext

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import fastoffload
from fastoffload._budget import group_size as group_choice
from fastoffload._compute import microbatch_threads
from fastoffload._engine.engine import Engine
from fastoffload._frontends.trainer import group_size
from fastoffload._planning import hardware, planner
from support import (
    arguments,
    assert_close_weights,
    assert_same_bits,
    logged,
    tiny_gpt2,
    token_dataset,
)
from support.checkpoints import state_of
from support.launch import launch
from support.mishaps import run_out_of_memory
from support.models import without_dropout
from support.small_gpu import SmallGpu

SLOW_LINK = hardware.Card(0, 1000, 1000, 1000, link_rate=0.001)
on_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.fixture
def groups(monkeypatch):
    """The sizes of those that have run."""
    sizes, run_group = [], Engine.run_microbatches

    def recorded(engine, steps, model):
        sizes.append(len(steps))
        return run_group(engine, steps, model)

    monkeypatch.setattr(Engine, "run_microbatches", recorded)
    return sizes


@pytest.fixture
def make(device, tmp_path, monkeypatch):
    return maker(device, tmp_path, monkeypatch)


def trust_this_file(monkeypatch):
    monkeypatch.setattr(group_size, "_KNOWN_PACKAGES", {__name__, *group_size._KNOWN_PACKAGES})


def maker(device, tmp_path, monkeypatch):
    """Of a Trainer whose gradients must cross a link that is slow beside its compute."""
    shape = {"n_layer": 12, "n_embd": 1024} if device.type == "cuda" else {"n_layer": 12}
    total = 12 * sum(param.numel() for param in tiny_gpt2(**shape).parameters())
    gpu = SmallGpu(device, monkeypatch, total)
    monkeypatch.setattr(group_choice, "card_of", lambda _: SLOW_LINK)
    monkeypatch.setattr(planner, "_FILLINGS", [()])  # Or the GPU would keep them all.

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
    size = json.loads((first / "fastoffload_settings.json").read_text())["micro_batch_group"]
    assert groups == {4: [4], 2: [2, 2]}[size]  # On a GPU, cuBLAS's workspaces may leave less room.
    assert f"{size} micro-batches pass each layer together" in capsys.readouterr().err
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
    monkeypatch.setattr(group_choice, "card_of", lambda _: hardware.Card(0, 1, 1, 1, link_rate=500))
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
    "foreign",
    ["loss", "batches", "module hook", "parameter hook", "callback", "saving", "global", "wraps"],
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
    elif foreign == "wraps":
        mlp = trainer.model.transformer.h[1].mlp
        forward = mlp.forward
        mlp.forward = functools.wraps(forward)(lambda hidden: 2 * forward(hidden))
    around = {
        "saving": torch.autograd.graph.save_on_cpu,
        "global": lambda: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
    }
    with around.get(foreign, nullcontext)():
        trainer.train()
    assert groups == []


class HookForEachStep(transformers.TrainerCallback):
    def on_step_begin(self, *args, model, **kwargs):
        self.hook = model.transformer.h[1].register_forward_hook(lambda *_: None)

    def on_step_end(self, *args, **kwargs):
        self.hook.remove()


@on_cpu
def test_they_stop_for_code_that_comes_after_the_choice(make, groups):
    trainer = make()
    trainer.add_callback(HookForEachStep())
    with pytest.warns(UserWarning, match="one at a time from here on. The step now runs code"):
        trainer.train()
    assert set(groups) == {1}


@pytest.mark.parametrize("kind", ["opt", "llama"])
@on_cpu
def test_transformers_own_wrappers_are_known(device, tmp_path, kind):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 300}
    config = transformers.AutoConfig.for_model(kind, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config)
    args = arguments(tmp_path, device, max_steps=1, bf16=True, gradient_checkpointing=True)
    trainer = fastoffload.Trainer(model, args, train_dataset=token_dataset())
    trainer.train()
    assert group_size.is_safe(trainer, trainer.training_step)


@on_cpu
def test_longer_batches_form_smaller_groups(make, groups):
    data = token_dataset(8, length=8) + token_dataset(8, length=16) + token_dataset(8, length=32)
    trainer = make(data=data)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
    trainer.train()
    assert groups == [2, 2]


@pytest.mark.parametrize("cause", ["sets 'last_mean'", "out of memory"])
def test_a_chosen_group_that_cannot_run_is_redone_one_at_a_time(make, groups, monkeypatch, cause):
    trust_this_file(monkeypatch)

    def run(group):
        trainer = make(group=group)
        without_dropout(trainer.model)

        def keep(module, _, output):
            if cause != "out of memory":
                module.last_mean = output.mean().item()
            elif microbatch_threads.current() and microbatch_threads.current().index == 1:
                run_out_of_memory()

        trainer.model.transformer.h[1].mlp.register_forward_hook(keep)
        trainer.train()
        fastoffload.release(trainer.model)
        return logged(trainer, "loss"), logged(trainer, "grad_norm")

    with pytest.warns(UserWarning, match=f"one at a time from here on.*{cause}"):
        actual = run(None)
    assert sum(size > 1 for size in groups) == 1
    assert actual == run(1)


def hooking_adapter(kind):
    """PEFT hands each batch's offsets or tasks to the layers in hooks that it sets in forward."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=12, vocab_size=300, **shape)
    common = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "up_proj"]}
    if kind == "alora":
        adapter = peft.LoraConfig(**common, alora_invocation_tokens=[7], init_lora_weights=False)
    else:
        adapter = peft.PolyConfig(**common, n_tasks=4, n_skills=2, init_weights=False)
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter)


@pytest.mark.parametrize("kind", ["alora", "poly"])
def test_an_adapter_that_hooks_each_batch_follows_stock(kind, groups, tmp_path, monkeypatch):
    data = []
    for index, row in enumerate(token_dataset()):
        tokens = row["input_ids"].clamp(min=8)
        tokens[1 + index * 5 % 12] = 7
        task = {"task_ids": torch.tensor(index % 4)} if kind == "poly" else {}
        data.append({"input_ids": tokens, "labels": tokens} | task)
    cpu, model = torch.device("cpu"), hooking_adapter(kind)
    monkeypatch.setattr("peft.tuners.poly.router.RelaxedBernoulli.rsample", lambda self: self.probs)
    settings = {"gradient_accumulation_steps": 4, "max_steps": 3, "adam_epsilon": 1e-5}
    settings |= {"gradient_checkpointing": kind == "alora", "remove_unused_columns": False}
    args = arguments(tmp_path / "out", cpu, **settings)
    reference = transformers.Trainer(hooking_adapter(kind), args, train_dataset=data)
    reference.train()
    gpu = SmallGpu(cpu, monkeypatch, 3 * sum(param.numel() for param in model.parameters()))
    monkeypatch.setattr(group_choice, "card_of", lambda _: SLOW_LINK)
    trainer = fastoffload.Trainer(model, args, train_dataset=data, offload=gpu.config(model))
    redone = pytest.warns(UserWarning, match="one at a time from here on.*sets a hook")
    with redone if kind == "poly" else nullcontext():
        trainer.train()
    assert bool(groups) == (kind == "poly")
    assert_close_weights(model, reference.model)


def fail_a_group_in_backward_of(module):
    def fail(_):
        if microbatch_threads.current():
            run_out_of_memory()

    def arm(_, inputs, output):
        output.register_hook(fail)

    module.register_forward_hook(arm)


@on_cpu
def test_one_that_cannot_be_redone_names_the_setting(make, monkeypatch):
    trust_this_file(monkeypatch)
    trainer = make()
    fail_a_group_in_backward_of(trainer.model.transformer.h[1].mlp)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)^CUDA out.*Set micro_batch_group=1"):
        trainer.train()


def one_rank_gives_up(folder):
    monkeypatch = pytest.MonkeyPatch()
    trust_this_file(monkeypatch)
    make, norms = maker(torch.device("cpu"), folder, monkeypatch), []
    for group in (1, None):
        trainer = make(group=group, save_strategy="steps", save_steps=1)
        without_dropout(trainer.model)
        if dist.get_rank() == 1:
            fail_a_group_in_backward_of(trainer.model.transformer.ln_f)
        trainer.train()
        norms.append(logged(trainer, "grad_norm"))
        fastoffload.release(trainer.model)
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)


@pytest.mark.slow
def test_one_rank_may_give_up_alone_and_the_next_checkpoint_knows(tmp_path):
    launch(one_rank_gives_up, 2, tmp_path)
    saved = tmp_path.glob("out/*/fastoffload_settings.json")
    assert [path.parent.name for path in saved] == ["checkpoint-1"]
