"""`deepspeed=` under enable(), with a DeepSpeed installed that cannot even be imported."""

import sys

import pytest
import torch
import transformers
from accelerate.utils import extract_model_from_parallel

import fastoffload
from support import arguments, tiny_gpt2, token_dataset


@pytest.fixture
def broken_deepspeed(tmp_path, monkeypatch):
    site = tmp_path / "site"
    (site / "deepspeed-0.19.6.dist-info").mkdir(parents=True)
    (site / "deepspeed-0.19.6.dist-info" / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: deepspeed\nVersion: 0.19.6\n"
    )
    (site / "deepspeed.py").write_text("raise OSError('CUDA_HOME does not exist')")
    transformers.Trainer  # noqa: B018  Imported now, it would remember DeepSpeed for later tests.
    monkeypatch.delitem(sys.modules, "deepspeed", raising=False)
    monkeypatch.syspath_prepend(site)


def test_a_broken_deepspeed_is_never_imported(tmp_path, broken_deepspeed):
    fastoffload.enable()
    config = {"zero_optimization": {"stage": 2}}
    args = arguments(tmp_path / "out", torch.device("cpu"), deepspeed=config, max_steps=1)
    trainer = transformers.Trainer(tiny_gpt2(n_layer=1), args, train_dataset=token_dataset())
    assert trainer.train().global_step == 1
    assert trainer.evaluate(token_dataset())["eval_loss"] > 0
    trainer.save_model()
    assert (tmp_path / "out" / "model.safetensors").exists()

    fastoffload.disable()
    with pytest.raises(OSError, match="CUDA_HOME"):
        extract_model_from_parallel(torch.nn.Linear(1, 1))


def test_a_scripts_own_config_object_leaves_loading_to_the_engine(tmp_path, broken_deepspeed):
    fastoffload.enable()
    saved = tiny_gpt2(n_layer=1)
    saved.save_pretrained(tmp_path / "model")
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}, } // All of it.')
    config = transformers.integrations.HfDeepSpeedConfig(str(tmp_path / "ds.json"))
    assert config.is_zero3()
    assert not transformers.integrations.is_deepspeed_zero3_enabled()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
