"""PEFT's adapters and TRL's trainers, beside the same without the engine."""

import dataclasses
import sys
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

import fastoffload
from fastoffload._engine.prepare import engines_of
from fastoffload._planning.layout import Tier
from support import arguments, assert_close_weights, budget, logged
from trainers import both, mixed, train_alike

sys.path.insert(0, str(Path(__file__).parents[1]))

from bench.examples import inputs

TOKENS = torch.arange(8, 24)[None]


def llama():
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.LlamaConfig(**shape, **ids, num_hidden_layers=3, vocab_size=300)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def lora(**settings):
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **settings)


def adapted(**settings):
    model = peft.get_peft_model(llama(), lora(**settings))
    model.enable_input_require_grads()
    return model


def logits_of(model, device):
    with torch.no_grad():
        return model.eval()(TOKENS.to(device)).logits.float().cpu()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("settings", [{"modules_to_save": ["lm_head"]}, {"use_dora": True}])
def test_lora_over_a_streamed_base_trains_and_saves(settings, reentrant, device, tmp_path):
    stock, ours = both(
        lambda: adapted(**settings),
        device,
        tmp_path,
        "all-swap",
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        save_strategy="steps",
        save_steps=4,
    )
    train_alike(stock, ours)
    assert_close_weights(ours.model, stock.model)
    assert ours.optimizer.stats()["swap_read_bytes"] > 0

    ours.save_model(tmp_path / "saved")
    ours.model.save_pretrained(tmp_path / "direct")
    for directory in ("saved", "direct", "out/checkpoint-4"):
        tensors = load_file(tmp_path / directory / "adapter_model.safetensors")
        assert all(tensor.numel() for tensor in tensors.values())
        plain = peft.PeftModel.from_pretrained(llama(), tmp_path / directory).to(device)
        torch.testing.assert_close(logits_of(plain, device), logits_of(ours.model, device))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_an_adapter_is_merged_in_a_callback_and_after_training(safe_merge, device, tmp_path):
    class MergeAndRestart(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                for layer in model.modules():
                    if isinstance(layer, peft.tuners.lora.Linear):
                        layer.weight.data += layer.get_delta_weight("default")
                        torch.nn.init.zeros_(layer.lora_B["default"].weight)

    stock, ours = both(adapted, device, tmp_path, learning_rate=1e-2)
    for trainer in (stock, ours):
        trainer.add_callback(MergeAndRestart())
    train_alike(stock, ours)
    expected = logits_of(stock.model, device)
    ours.model.merge_adapter()
    torch.testing.assert_close(logits_of(ours.model, device), expected, rtol=0, atol=1e-4)
    ours.model.unmerge_adapter()

    merged = ours.model.merge_and_unload(safe_merge=safe_merge)
    torch.testing.assert_close(logits_of(merged, device), expected, rtol=0, atol=1e-4)
    merged.save_pretrained(tmp_path / "merged")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close_weights(loaded, stock.model.merge_and_unload())


def rows(*columns):
    text = {
        name: [inputs.words(6, 8 * i + j) + " " for j in range(8)] for i, name in enumerate(columns)
    }
    return datasets.Dataset.from_dict(text)


SFT = trl.SFTTrainer, trl.SFTConfig, ("text",)
DPO = trl.DPOTrainer, trl.DPOConfig, ("prompt", "chosen", "rejected")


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


def test_enable_reaches_trl_and_the_adapter_opens_in_plain_peft(device, tmp_path):
    fastoffload.enable(budget("part-swap", llama(), device, tmp_path))
    trainer = trl_trainer(SFT, device, tmp_path, adapter=True, learning_rate=1e-2)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    fastoffload.disable()
    assert isinstance(trainer.optimizer, fastoffload.OffloadOptimizer)
    plain = peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter").to(device)
    torch.testing.assert_close(logits_of(plain, device), logits_of(trainer.model, device))
    assert not torch.allclose(logits_of(plain, device), logits_of(llama().to(device), device))


def test_in_bf16_the_reference_model_starts_equal_to_the_policy(device, tmp_path):
    config = budget("part-swap", llama(), device, tmp_path)
    trainer = trl_trainer(DPO, device, tmp_path, offload=config, bf16=True, learning_rate=1e-2)
    trainer.train()
    assert trainer.ref_model.dtype == trainer.model.dtype == torch.bfloat16
    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(0.6931, abs=2e-3)
    assert logged(trainer, "eval_loss")[-1] < 0.66


def test_the_reference_model_shares_the_ram_budget(device, tmp_path):
    def held(model):
        return sum(engine.plan.total_nbytes(Tier.HOST) for engine in engines_of(model))

    config = budget("part-swap", llama(), device, tmp_path)
    config = dataclasses.replace(config, host_memory=2 * config.host_memory)
    trainer = trl_trainer(DPO, device, tmp_path, offload=config, max_steps=1)
    trainer.train()
    assert held(trainer.ref_model) > 0
    assert held(trainer.ref_model) + held(trainer.model) <= config.host_memory
