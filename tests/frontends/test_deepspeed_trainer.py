"""`deepspeed=` under enable(), with DeepSpeed absent."""

import dataclasses
import json
import math
import os
import pickle
import sys

import pytest
import torch
import transformers

import fastoffload
from fastoffload import BudgetError, ConfigError, FallbackWarning, UnsupportedError
from support import (
    arguments,
    assert_close_weights,
    assert_same_bits,
    logged,
    tiny_gpt2,
    token_dataset,
    weights_of,
)
from support.launch import launch

CPU = torch.device("cpu")
ADAM = {"type": "Adam", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")}
DECAY = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(
        ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
    ),
}
ZERO = {"zero_optimization": {"stage": 2}}


@pytest.fixture(autouse=True)
def _without_deepspeed(monkeypatch):
    monkeypatch.delitem(sys.modules, "deepspeed", raising=False)
    yield
    assert not hasattr(sys.modules.get("deepspeed"), "__file__")


def model():
    return tiny_gpt2(n_layer=1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)


def trainer(tmp_path, config, device=CPU, cls=transformers.Trainer, given=None, **overrides):
    overrides = {"adam_epsilon": 1e-5, "deepspeed": config} | overrides
    args = arguments(tmp_path / "out", device, **overrides)
    return cls(model(), args, train_dataset=token_dataset(), **(given or {}))


@pytest.mark.parametrize("decoupled", [True, False])
def test_training_follows_a_stock_trainer_that_does_what_the_file_says(tmp_path, device, decoupled):
    rates = [0, 0, 0.5, math.log(3, 4), 1, 1, 0.75, 0.5]
    common = {"max_steps": 8, "gradient_accumulation_steps": 2, "max_grad_norm": 0.3}
    reference = trainer(tmp_path, None, device, **common)
    kind = torch.optim.AdamW if decoupled else torch.optim.Adam
    adam = kind(reference.model.parameters(), 1e-3, (0.8, 0.999), 1e-5, weight_decay=0.1)
    reference.optimizer = adam
    reference.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(adam, [*rates, 0].__getitem__)
    reference.train()

    fastoffload.enable()
    block = ADAM | {"params": ADAM["params"] | {"adam_w_mode": decoupled}}
    config = ZERO | {"optimizer": block, "scheduler": DECAY, "train_batch_size": 4}
    ours = trainer(tmp_path, config, device, warmup_steps=4, adam_beta1=0.8, **common)
    ours.train()
    assert isinstance(ours.optimizer, fastoffload.OffloadOptimizer)
    assert logged(ours, "learning_rate") == pytest.approx([rate * 1e-3 for rate in rates])
    assert_close_weights(ours.model, reference.model)


def test_without_those_blocks_trainers_own_optimizer_and_schedule_run(tmp_path):
    reference = trainer(tmp_path, None)
    reference.train()
    fastoffload.enable()
    ours = trainer(tmp_path, ZERO)
    ours.train()
    assert logged(ours, "learning_rate") == logged(reference, "learning_rate")
    assert_close_weights(ours.model, reference.model)


class Overflowing(transformers.Trainer):
    PATTERN = "X.X....X.X"

    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        self.scales = [*getattr(self, "scales", []), self.optimizer.loss_scale]
        return loss * 1e30 if self.PATTERN[self.state.global_step] == "X" else loss


def test_the_scaler_and_the_schedule_skip_overflows_and_survive_a_checkpoint(tmp_path, device):
    fastoffload.enable()
    fp16 = {"enabled": "auto", "initial_scale_power": 3, "loss_scale_window": 3}
    config = {"fp16": fp16, "optimizer": ADAM, "scheduler": DECAY}
    common = {"fp16": True, "max_steps": 10, "save_strategy": "steps", "save_steps": 2}
    whole = trainer(tmp_path, config, device, Overflowing, **common)
    whole.train()
    assert whole.scales == [8, 8, 8, 4, 4, 4, 4, 8, 8, 8]
    assert whole.optimizer.loss_scale == 4
    rates = [0, 0, 0, 0, 1, 1, 7 / 8, 6 / 8, 6 / 8, 5 / 8]
    assert logged(whole, "learning_rate") == pytest.approx([rate * 1e-3 for rate in rates])
    for step in (2, 6):  # With an overflow forgiven, and within a window.
        resumed = trainer(tmp_path / "again", config, device, Overflowing, **common)
        resumed.train(str(tmp_path / "out" / f"checkpoint-{step}"))
        assert resumed.scales == whole.scales[step:]
        assert_same_bits(weights_of(resumed.model), weights_of(whole.model))
    state = whole.optimizer.state_dict()
    assert state["fastoffload"]["loss_scale"] == {"value": 4, "clean_steps": 0, "forgiven": 1}
    whole.optimizer.load_state_dict(state)
    assert whole.optimizer.state_dict()["fastoffload"] == state["fastoffload"]


@pytest.mark.parametrize(("settings", "scale"), [({}, 32), ({"initial_loss_scale": 65536}, 65536)])
def test_a_fixed_scale_stays_and_a_setting_wins(tmp_path, settings, scale):
    fastoffload.enable(**settings)
    ours = trainer(tmp_path, {"fp16": {"loss_scale": 32}}, cls=Overflowing, fp16=True)
    ours.train()
    assert ours.scales == [scale] * 4


def test_the_command_line_takes_a_file_and_one_note_says_what_was_used(tmp_path, capsys):
    path = tmp_path / "ds.json"
    config = {"bf16": {"enabled": "True"}, "optimizer": ADAM, "steps_per_print": 9, "seed": 1}
    path.write_text(f"// Mine.\n{json.dumps(config)}", encoding="utf-16")
    fastoffload.enable()
    words = f"--output_dir {tmp_path} --deepspeed {path} --bf16 --use_cpu --report_to none"
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    (args,) = parser.parse_args_into_dataclasses(words.split())
    args = dataclasses.replace(args, learning_rate=0.25)
    path.unlink()
    assert args.deepspeed == args.to_dict()["deepspeed"] == str(path)
    assert b"fastoffload." not in pickle.dumps(args)
    with pytest.warns(UserWarning, match="not known and have no effect: seed"):
        transformers.Trainer(model(), args)
    note = " ".join(capsys.readouterr().err.split())
    assert note.count(f"following {path}") == 1
    assert "Used: bf16; AdamW(lr=0.25, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.0)" in note
    assert note.endswith("steps_per_print.")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"fp16": {"enabled": True}}, "fp16.enabled=True against fp16=False"),
        ({"gradient_clipping": 0}, "gradient_clipping=0.0 against max_grad_norm=1.0"),
        ({"train_batch_size": 3}, "train_batch_size=3 against 1 ranks x .*=2"),
        (
            {"optimizer": ADAM | {"params": {"lr": 0.5, "betas": [0.9, 0.95]}}},
            r"betas=\(0.9, 0.95\) against .*0.999.*lr=0.5 against learning_rate=0.001",
        ),
        (
            {"scheduler": DECAY | {"params": {"warmup_num_steps": 7}}},
            "warmup_num_steps=7 against warmup_steps=0",
        ),
    ],
)
def test_a_contradiction_names_both_sides(tmp_path, config, message):
    fastoffload.enable()
    with pytest.raises(ConfigError, match=message):
        trainer(tmp_path, config).train()


def test_what_the_engine_cannot_do_in_this_dtype_is_refused(tmp_path):
    fastoffload.enable()
    config = {"data_types": {"grad_accum_dtype": "fp32"}, "fp16": {"initial_scale_power": 200}}
    trainer(tmp_path, config)
    with pytest.raises(UnsupportedError, match="grad_accum_dtype='fp32'"):
        trainer(tmp_path, config, bf16=True)
    with pytest.raises(ConfigError, match="initial_scale_power=200"):
        trainer(tmp_path, config | {"data_types": {}}, fp16=True)


def test_the_scripts_own_optimizer_and_scheduler_are_not_dropped_silently(tmp_path):
    fastoffload.enable()
    given = {"optimizer_cls_and_kwargs": (torch.optim.AdamW, {"lr": 0.5})}
    with pytest.raises(ConfigError, match="was given an optimizer too"):
        trainer(tmp_path, {"optimizer": ADAM}, given=given).train()
    ours = trainer(tmp_path, {"optimizer": ADAM, "scheduler": DECAY}, max_steps=1)
    ours.lr_scheduler = transformers.get_constant_schedule(ours.create_optimizer())
    with pytest.warns(UserWarning, match="own scheduler is used"):
        ours.train()
    assert logged(ours, "learning_rate") == [1e-3]


def test_training_again_starts_the_schedule_again(tmp_path):
    fastoffload.enable()
    ours = trainer(tmp_path, {"optimizer": ADAM, "scheduler": {"type": "WarmupCosineLR"}})
    for _ in range(2):
        ours.train()
        expected = [0, 0, 1e-3 * math.log(2, 1000), 1e-3 * math.log(3, 1000)]
        assert logged(ours, "learning_rate") == pytest.approx(expected)


def nvme(path):
    return {"zero_optimization": {"offload_optimizer": {"device": "nvme", "nvme_path": str(path)}}}


def test_nvme_path_takes_what_does_not_fit_from_loading_on(tmp_path):
    def build():
        return tiny_gpt2(n_layer=12, n_embd=128)

    fastoffload.enable(host_memory="8MiB", gpu_memory="4MiB", threads=1)
    with pytest.raises(BudgetError):
        build()
    args = arguments(tmp_path, CPU, deepspeed=nvme(tmp_path / "nvme"), max_steps=1)
    ours = transformers.Trainer(build(), args, train_dataset=token_dataset())
    ours.train()
    assert ours.optimizer.stats()["swap_bytes"] > 0


def test_another_machines_nvme_path_is_a_reported_fallback(tmp_path):
    fastoffload.enable()
    with pytest.warns(FallbackWarning, match="nvme_path .* is not used: .*not/mounted"):
        ours = trainer(tmp_path, nvme(tmp_path / "not" / "mounted"), max_steps=1)
    ours.train()
    assert ours.optimizer.stats()["swap_bytes"] == 0


def test_accelerates_settings_are_honoured(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "auto")
    monkeypatch.setenv("ACCELERATE_GRADIENT_CLIPPING", "0.5")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE", "nvme")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH", str(tmp_path))
    fastoffload.enable()
    with pytest.raises(ConfigError, match=r"accelerate's .*0\.5 against max_grad_norm=1\.0"):
        trainer(tmp_path, None)
    (tmp_path / "ds.json").write_text(json.dumps({"scheduler": DECAY}))
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(tmp_path / "ds.json"))
    ours = trainer(tmp_path, None, max_grad_norm=0.5)
    ours.train()
    assert logged(ours, "learning_rate") == [0, 0, 1e-3, 1e-3]
    assert ours.accelerator.offload_config.swap_dir == (tmp_path,)
    assert os.environ["ACCELERATE_USE_DEEPSPEED"] == "true"


def test_without_enable_it_is_refused_and_disable_restores_the_arguments(tmp_path):
    stock = transformers.TrainingArguments.__post_init__
    fastoffload.enable()
    fastoffload.disable()
    assert transformers.TrainingArguments.__post_init__ is stock
    args = arguments(tmp_path, CPU)
    args.deepspeed = ZERO
    with pytest.raises(UnsupportedError, match=r"deepspeed=.*enable\(\)"):
        fastoffload.Trainer(model(), args)


def train_on_a_rank(tmp_path):
    fastoffload.enable()
    config = {"fp16": {"initial_scale_power": 3}, "scheduler": DECAY, "train_batch_size": 4}
    ours = trainer(tmp_path, config | {"optimizer": ADAM}, cls=Overflowing, fp16=True, max_steps=6)
    ours.train()
    return ours.scales, logged(ours, "learning_rate")


def test_two_ranks_share_the_batch_the_scale_and_the_schedule(tmp_path):
    expected = [8, 8, 8, 4, 4, 4], [0, 0, 0, 0, 1e-3, 1e-3]
    assert [tuple(each) for each in launch(train_on_a_rank, 2, tmp_path)] == [expected] * 2
