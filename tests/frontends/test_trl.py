"""TRL's trainers, beside the same without the engine."""

import dataclasses

import peft
import pytest
import torch
import transformers
from bench.training import inputs

import fastoffload
from fastoffload._engine.prepare import engines_of
from fastoffload._planning.layout import Tier
from support import arguments, assert_close_weights, budget, logged
from support.adapters import llama, logits_of, lora
from support.features import small_tiles
from support.launch import launch
from support.ranks import shared_budget
from support.trainers import mixed, train_alike

datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")


def rows(*columns):
    text = {
        name: [inputs.words(6, 8 * i + j) + " " for j in range(8)] for i, name in enumerate(columns)
    }
    return datasets.Dataset.from_dict(text)


SFT = trl.SFTTrainer, trl.SFTConfig, ("text",)
DPO = trl.DPOTrainer, trl.DPOConfig, ("prompt", "chosen", "rejected")
ON_GPU = {"model_init_kwargs": {"device_map": "cuda:0"}}  # It must never reach the loader.


def trl_trainer(kind, device, tmp_path, *, offload=None, adapter=False, by_name=True, **overrides):
    cls, config, columns = kind
    directory = tmp_path / "model"
    if not directory.exists():
        llama().save_pretrained(directory)
        inputs.write_tokenizer(directory, 300)
    settings = {"bf16": False, "adam_epsilon": 1e-5, "eval_strategy": "steps", "eval_steps": 2}
    args = arguments(tmp_path / "out", device, config, **settings | overrides)
    extra = {"peft_config": lora()} if adapter else {}
    if offload:
        cls, extra = mixed(cls), extra | {"offload": offload}
    torch.manual_seed(0)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return cls(
        str(directory) if by_name else load(directory),
        args=args,
        train_dataset=rows(*columns),
        eval_dataset=rows(*columns),
        processing_class=transformers.AutoTokenizer.from_pretrained(directory),
        **extra,
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param(SFT, {}, id="sft"),
        pytest.param(SFT, {"adapter": True}, id="sft-lora"),
        pytest.param(DPO, {"by_name": False}, id="dpo"),
        pytest.param(DPO, {"adapter": True}, id="dpo-lora"),
        pytest.param(DPO, {"precompute_ref_log_probs": True}, id="dpo-precomputed"),
        pytest.param(DPO, {"sync_ref_model": True, "ref_model_sync_steps": 2}, id="dpo-synced"),
    ],
)
def test_trl_matches_stock(kind, settings, device, tmp_path):
    stock = trl_trainer(kind, device, tmp_path, **settings)
    config = budget("part-swap", llama(), device, tmp_path)
    ours = trl_trainer(kind, device, tmp_path, offload=config, **settings)
    train_alike(stock, ours)
    assert ours.optimizer.stats()["h2d_bytes"] > 0
    for key in ("loss", "eval_loss", "grad_norm"):
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-3)
    assert_close_weights(ours.model, stock.model)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(SFT, {"packing": True, "packing_strategy": "wrapped", "max_length": 16}), (DPO, {})],
    ids=["sft-packed", "dpo"],
)
def test_trl_matches_stock_in_tiles(kind, settings, device, tmp_path, monkeypatch):
    small_tiles(monkeypatch)
    monkeypatch.setenv("FASTOFFLOAD_TILE_ABOVE", "0")
    test_trl_matches_stock(kind, settings | {"max_steps": 2}, device, tmp_path)


def test_enable_reaches_trl_and_the_adapter_opens_in_plain_peft(device, tmp_path):
    fastoffload.enable(budget("part-swap", llama(), device, tmp_path))
    trainer = trl_trainer(SFT, device, tmp_path, adapter=True, learning_rate=1e-2, **ON_GPU)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    fastoffload.disable()
    assert isinstance(trainer.optimizer, fastoffload.OffloadOptimizer)
    plain = peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter").to(device)
    torch.testing.assert_close(logits_of(plain, device), logits_of(trainer.model, device))
    assert not torch.allclose(logits_of(plain, device), logits_of(llama().to(device), device))


def test_in_bf16_the_reference_model_starts_equal_to_the_policy(device, tmp_path):
    config = budget("part-swap", llama(), device, tmp_path)
    trainer = trl_trainer(
        DPO, device, tmp_path, offload=config, bf16=True, learning_rate=1e-2, **ON_GPU
    )
    trainer.train()
    assert (trainer.ref_model.dtype, trainer.model.dtype) == (torch.bfloat16, torch.float32)
    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(0.6931, abs=2e-3)
    assert logged(trainer, "eval_loss")[-1] < 0.66


def test_the_reference_model_shares_the_ram_budget(device, tmp_path):
    def held(model):
        return sum(engine.store.plan.total_nbytes(Tier.HOST) for engine in engines_of(model))

    config = budget("part-swap", llama(), device, tmp_path)
    config = dataclasses.replace(config, host_memory=2 * config.host_memory)
    trainer = trl_trainer(DPO, device, tmp_path, offload=config, max_steps=1)
    trainer.train()
    assert held(trainer.ref_model) > 0
    assert held(trainer.ref_model) + held(trainer.model) <= config.host_memory


def dpo_on_this_rank(tmp_path):
    cpu, settings = torch.device("cpu"), {"sync_ref_model": True, "ref_model_sync_steps": 2}
    config = shared_budget("part-swap", llama(), cpu, tmp_path)
    config = dataclasses.replace(config, host_memory=2 * config.host_memory)
    stock, ours = (trl_trainer(DPO, cpu, tmp_path, offload=c, **settings) for c in (None, config))
    train_alike(stock, ours)
    assert_close_weights(ours.model, stock.model)
    assert_close_weights(ours.ref_model, stock.ref_model)


@pytest.mark.slow
def test_dpo_on_two_ranks_matches_stock(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    inputs.write_tokenizer(tmp_path / "model", 300)
    launch(dpo_on_this_rank, 2, tmp_path)
