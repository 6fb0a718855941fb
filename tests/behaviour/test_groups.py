"""Micro-batches that go through each block together."""

import dataclasses
import tempfile

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import fastoffload
from support import (
    CPU,
    arguments,
    assert_same_bits,
    budget,
    tiny_gpt2,
    tiny_mixtral,
    tiny_t5,
    token_dataset,
    weights_of,
)
from support import ranks as rank_support
from support.checkpoints import state_of
from support.launch import launch
from support.models import without_dropout
from support.trainers import assert_train_alike

MOVED = ("h2d_bytes", "d2h_bytes", "swap_read_bytes", "swap_write_bytes")


def make_trainer(model, folder, group, placement="all-swap", device=CPU, room=0, **overrides):
    """Stock Trainer if `group` is 0, and with None the setting is not given."""
    settings = {"gradient_accumulation_steps": 4, "adam_epsilon": 1e-5, "max_steps": 3}
    args = arguments(folder / "out", device, **settings | overrides)
    if group == 0:
        return transformers.Trainer(model, args, train_dataset=token_dataset())
    dtype = torch.bfloat16 if args.bf16 or args.fp16 else torch.float32
    given = {"micro_batch_group": group} if group else {}
    config = budget(placement, model, device, folder / "swap", dtype, **given)
    if room:
        config = dataclasses.replace(config, gpu_memory=config.gpu_memory + room)
    return fastoffload.Trainer(model, args, train_dataset=token_dataset(), offload=config)


def test_eight_micro_batches_move_the_bytes_of_one(device, tmp_path):
    def moved(accumulation, group):
        trainer = make_trainer(
            tiny_gpt2(n_layer=8),
            tmp_path,
            group,
            device=device,
            room=900_000,  # So that a layer is one block.
            gradient_accumulation_steps=accumulation,
            gradient_checkpointing=True,
            max_steps=2,
        )
        trainer.train()
        trainer.optimizer.synchronize()
        return torch.tensor([trainer.optimizer.stats()[key] for key in MOVED])

    one, grouped, apart = moved(1, 1), moved(8, 8), moved(8, 1)
    print(f"over one micro-batch's {MOVED}: {grouped / one} grouped, {apart / one} apart")
    assert (grouped <= 1.2 * one).all()
    assert (apart > 2 * one).all()


def loaded_gpt2():
    with tempfile.TemporaryDirectory() as directory:
        tiny_gpt2().save_pretrained(directory)
        return transformers.AutoModelForCausalLM.from_pretrained(directory)


@pytest.mark.parametrize(
    ("build", "group", "settings"),
    [
        (loaded_gpt2, 4, {}),
        (tiny_gpt2, 3, {"gradient_checkpointing": True, "gradient_accumulation_steps": 7}),
        (tiny_t5, 64, {"gradient_checkpointing": True}),
        (tiny_mixtral, 2, {}),
    ],
)
def test_trainer_follows_stock(build, group, settings, device, tmp_path):
    theirs, ours = (
        make_trainer(without_dropout(build()), tmp_path, each, device=device, **settings)
        for each in (0, group)
    )
    assert_train_alike(theirs, ours)
    assert "training_step" not in vars(ours)


def test_a_resume_keeps_the_group_and_gives_the_same_bits(tmp_path):
    def run(group, placement, **resume):
        saving = {"save_strategy": "steps", "save_steps": 2, "bf16": True}
        trainer = make_trainer(tiny_gpt2(), tmp_path, group, placement, **saving)
        trainer.train(**resume)
        return state_of(trainer)

    unbroken, checkpoint = run(4, "all-swap"), str(tmp_path / "out" / "checkpoint-2")
    assert_same_bits(run(None, "device", resume_from_checkpoint=checkpoint), unbroken)
    with pytest.warns(UserWarning, match="was trained with micro_batch_group=4"):
        run(1, "ram", resume_from_checkpoint=checkpoint)


def test_a_model_that_keeps_a_batchs_values_on_a_module_is_refused(tmp_path):
    model = tiny_gpt2()
    model.transformer.h[1].mlp.register_forward_hook(
        lambda module, _, output: setattr(module, "auxiliary_loss", output.mean())
    )
    original = nn.Module.__setattr__
    with pytest.raises(
        fastoffload.UnsupportedError, match=r"'auxiliary_loss' on transformer\.h\.1\.mlp.*group=1"
    ):
        make_trainer(model, tmp_path, 4).train()
    assert nn.Module.__setattr__ is original


def test_a_step_that_freezes_a_layer_is_refused_before_it_does(tmp_path):
    def freeze(module, _):
        module.requires_grad_(False)

    trainer = make_trainer(tiny_gpt2(), tmp_path, 4)
    trainer.model.transformer.h[1].register_forward_pre_hook(freeze)
    with pytest.raises(fastoffload.UnsupportedError, match=r"requires_grad on transformer\.h\.1"):
        trainer.train()
    assert all(param.requires_grad for param in trainer.model.parameters())


def test_a_trainer_that_keeps_a_batchs_values_is_refused_before_the_step(tmp_path):
    trainer = make_trainer(tiny_gpt2(), tmp_path, 4)
    trainer.model.register_forward_hook(lambda _, __, out: setattr(trainer, "kept", [out.loss]))
    with pytest.raises(fastoffload.UnsupportedError, match="'kept' on Trainer"):
        trainer.train()
    assert not trainer.optimizer.state


def _train_on_ranks(folder):
    results = []
    for group in (1, 4):
        model = without_dropout(tiny_gpt2())
        trainer = make_trainer(model, folder, 0)
        config = rank_support.shared_budget("part-swap", model, CPU, folder / "swap")
        trainer = fastoffload.Trainer(
            model,
            trainer.args,
            train_dataset=token_dataset(),
            offload=dataclasses.replace(config, micro_batch_group=group),
        )
        trainer.train()
        results.append((weights_of(model), trainer.optimizer.stats()["reduced_bytes"]))
    dist.barrier()
    return results


def test_ranks_exchange_a_groups_gradients_once(tmp_path):
    for (apart, sent_apart), (grouped, sent_grouped) in launch(_train_on_ranks, 2, tmp_path):
        torch.testing.assert_close(grouped, apart, rtol=1e-4, atol=2e-5)
        assert sent_grouped < 0.3 * sent_apart
