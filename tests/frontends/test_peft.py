"""PEFT's adapters over a streamed base, beside the same without the engine."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fastoffload
from support import assert_close_weights, assert_same_bits
from support.adapters import llama, logits_of, lora
from support.trainers import both, train_alike, trainer_for


def adapted(**settings):
    model = peft.get_peft_model(llama(), lora(**settings))
    model.enable_input_require_grads()
    return model


@pytest.mark.parametrize(
    ("settings", "reentrant"),
    [
        ({"modules_to_save": ["lm_head"]}, True),
        ({"modules_to_save": ["lm_head"]}, False),
        pytest.param({"use_dora": True}, True, marks=pytest.mark.slow),
        pytest.param({"use_dora": True}, False, marks=pytest.mark.slow),
    ],
)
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


def saved_after_training(model, tmp_path, **settings):
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 2}
    trainer = trainer_for(model, torch.device("cpu"), tmp_path, **saving, **settings)
    trainer.train()
    return trainer, tmp_path / "out/checkpoint-2"


def test_an_adapter_that_peft_widens_exports_its_master_weights(tmp_path):
    trainer, checkpoint = saved_after_training(adapted().bfloat16(), tmp_path, bf16=True)
    loaded = peft.PeftModel.from_pretrained(llama(), checkpoint)
    fastoffload.export_fp32(tmp_path / "exported", loaded, checkpoint=checkpoint)
    masters = {
        name.replace(".default", ""): trainer.optimizer.master_weight(param)
        for name, param in trainer.model.named_parameters()
        if param.requires_grad
    }
    assert any(not torch.equal(each, each.bfloat16().float()) for each in masters.values())
    assert_same_bits(load_file(tmp_path / "exported/adapter_model.safetensors"), masters)
    with pytest.raises(fastoffload.ConfigError, match="other values in it"):
        fastoffload.export_fp32(tmp_path / "untrained", adapted(), checkpoint=checkpoint)


def test_a_resume_names_a_trained_parameter_that_peft_left_out(tmp_path):
    model = adapted(modules_to_save=["lm_head"])
    model.base_model.model.model.norm.weight.requires_grad_()
    trainer, checkpoint = saved_after_training(model, tmp_path)
    with pytest.warns(UserWarning, match=r"has no [\w.]+\.norm\.weight, which .*modules_to_save"):
        trainer.train(resume_from_checkpoint=str(checkpoint))
