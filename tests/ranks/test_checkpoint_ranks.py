"""Saving on one number of ranks and resuming on another."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model

import fastoffload
from support import CPU, Net, assert_same_bits, tiny_gpt2, tiny_mixtral, train, weights_of
from support import checkpoints as checkpoint_support
from support.checkpoints import Look, make_trainer, state_of, whole_state
from support.launch import launch
from support.ranks import my_batches, offload, shared_budget

FORMATS = {
    "fp32": {"moments": "fp32"},
    "8bit": {"moments": "8bit"},
    "smallest": {"moments": "4bit", "master_weights": False},
}


def merged(states):
    """Each rank has every weight, and the state of some."""
    whole = {}
    for state in states:
        for key, value in state.items():
            assert_same_bits(whole.setdefault(key, value), value)
    return whole


def run(folder, placement, moments, resume=None, seed=0, **settings):
    """The state at the start, at each save and at the end."""
    if dist.is_initialized():
        checkpoint_support.budget = shared_budget
    look = Look()
    trainer = make_trainer(
        tiny_mixtral(seed),
        folder,
        placement,
        **FORMATS[moments],
        bf16=True,
        callbacks=[look],
        **settings,
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return look.at | {"end": state_of(trainer)}


def stop_and_resume(folder, moments, from_one):
    unbroken = run(folder, "part-swap", moments)
    if dist.get_rank() == 0:
        shutil.rmtree(folder / "out" / "checkpoint-4")
    resumed = run(folder, "all-swap", moments, folder / "out" / "checkpoint-2", seed=1)
    loaded = run(folder / "other", "ram", moments, from_one, seed=1, max_steps=2)
    return unbroken[2], unbroken["end"], resumed["end"], loaded[2]


@pytest.mark.parametrize(
    ("moments", "machines"),
    [
        pytest.param("fp32", 1, marks=pytest.mark.slow),
        ("8bit", 2),
        pytest.param("smallest", 1, marks=pytest.mark.slow),
        pytest.param("smallest", 2, marks=pytest.mark.slow),
    ],
)
def test_two_ranks_resume_their_own_checkpoint_and_trade_with_one(moments, machines, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "one").mkdir()
    saved_on_one = run(tmp_path / "one", "all-swap", moments, max_steps=2)[2]
    from_one = tmp_path / "one" / "out" / "checkpoint-2"
    results = launch(stop_and_resume, 2, tmp_path, moments, from_one, machines=machines)
    saved_on_two, unbroken, resumed, loaded_on_two = map(merged, zip(*results, strict=True))
    assert_same_bits(resumed, unbroken)
    assert_same_bits(loaded_on_two, saved_on_one)
    assert sorted(os.listdir(tmp_path / "out")) == ["checkpoint-2", "checkpoint-4"]
    loaded_on_one = run(tmp_path, "ram", moments, tmp_path / "out" / "checkpoint-2", 1, max_steps=2)
    assert_same_bits(loaded_on_one[2], saved_on_two)


def reloads_the_best(folder, with_lora):
    checkpoint_support.budget = shared_budget
    look, model = Look(), tiny_gpt2(n_layer=1)
    if with_lora:
        model = get_peft_model(model, LoraConfig(r=4, fan_in_fan_out=True))
    look.on_evaluate = lambda _, state, *__, metrics, **___: metrics.update(
        eval_score=float(state.global_step == 2)
    )
    best = {"metric_for_best_model": "score", "eval_strategy": "steps", "eval_steps": 2}
    saving = {"load_best_model_at_end": True, "save_total_limit": 1, "save_only_model": True}
    trainer = make_trainer(model, folder, "all-swap", bf16=True, callbacks=[look], **best, **saving)
    trainer.train()
    weights = weights_of(trainer.model)
    assert_same_bits(weights, {name: look.at[2][name] for name in weights})
    assert any(not torch.equal(weights[name], look.at[4][name]) for name in weights)
    if dist.get_rank() == 0:
        trainer.save_model(folder / "alone")
    return weights


@pytest.mark.parametrize("with_lora", [False, True])
def test_two_ranks_reload_the_best_model_and_one_saves_it_alone(with_lora, tmp_path):
    weights = launch(reloads_the_best, 2, tmp_path, with_lora)[1]
    assert os.listdir(tmp_path / "out") == ["checkpoint-2"]
    if not with_lora:
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "alone", dtype="auto")
        assert_same_bits(weights_of(saved), weights)


def saves_twice_and_carries_on(folder, device):
    def build(placement, seed):
        return offload(
            Net(seed=seed), device, folder, placement, torch.float16, initial_loss_scale=512
        )

    first = build("all-swap", 0)
    for _ in range(2):
        train(*first, my_batches(1, device))
        fastoffload.save_checkpoint(folder / "saved", *first, extra={"rank": dist.get_rank()})
    fastoffload.export_fp32(folder / "fp32", first[0])
    exported = Net(seed=1)
    fastoffload.load_checkpoint(folder / "fp32", exported)
    masters = {name: first[1].master_weight(param) for name, param in first[0].named_parameters()}
    assert_same_bits(weights_of(exported), masters)

    second = build("device", 1)
    train(*second, my_batches(1, device))
    assert fastoffload.load_checkpoint(folder / "saved", *second) == {"rank": 0}
    assert train(*first, my_batches(2, device)) == train(*second, my_batches(2, device))
    assert_same_bits(weights_of(second[0]), weights_of(first[0]))

    before = whole_state(*second)
    if dist.get_rank() == 0:
        with (folder / "saved/optimizer/state-00003-of-00003.safetensors").open("r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(b"spoiled!")
    with pytest.raises(fastoffload.ConfigError, match="state-00003-of-00003"):
        fastoffload.load_checkpoint(folder / "saved", *second)
    assert_same_bits(whole_state(*second), before)


def test_three_ranks_save_twice_under_one_name_export_and_carry_on(device, tmp_path):
    launch(saves_twice_and_carries_on, 3, tmp_path, device, device=device)


def saves_to_a_disk_of_its_own(folder):
    model, optimizer = offload(Net(depth=1), CPU, folder, "ram")
    own = folder / f"machine-{dist.get_rank()}" / "saved"
    with pytest.raises(fastoffload.UnsupportedError, match="shared file system"):
        fastoffload.save_checkpoint(own, model, optimizer)
    fastoffload.save_checkpoint(own, model)
    return os.listdir(own.parent)


def test_machines_that_share_no_disk_can_save_only_the_model(tmp_path):
    assert launch(saves_to_a_disk_of_its_own, 2, tmp_path, machines=2) == [["saved"], []]
