"""Each script of examples/ trains, evaluates and saves as it does without fastoffload."""

import runpy
import sys

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import fastoffload
from support import assert_same_bits, logged, weights_of
from support.examples import flan_t5, glm, opt, translation, whisper
from support.paths import ROOT

SHORT = "--max_steps 2 --logging_steps 1 --report_to none --disable_tqdm true --adam_epsilon 1e-5"
FP32 = "--fp16 false --bf16 false"


def run(job, flags, output_dir, device, monkeypatch, *, offloaded=True):
    """Returns the script's trainer, and the tokens of every generation."""
    script, generated = str(ROOT / "examples" / f"{job.__name__}.py"), []
    step = transformers.Seq2SeqTrainer.prediction_step

    def recording_step(*args, **kwargs):
        outputs = step(*args, **kwargs)
        generated.append(outputs[1].tolist())
        return outputs

    place = ["--output_dir", str(output_dir), "--use_cpu", str(device.type == "cpu")]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", [script, *place, *SHORT.split(), *flags.split()])
        patch.setattr(transformers.Seq2SeqTrainer, "prediction_step", recording_step)
        if not offloaded:
            patch.setattr(fastoffload, "enable", lambda: None)
        trainer = runpy.run_path(script, run_name="__main__")["trainer"]
    fastoffload.disable()
    assert isinstance(trainer.optimizer, fastoffload.OffloadOptimizer) == offloaded
    return trainer, generated


@pytest.mark.parametrize(
    ("job", "pretrained", "device_memory"),
    [
        (opt, [], "1.3MiB"),
        (glm, [], "256KiB"),
        (whisper, [], "256KiB"),
        (flan_t5, [], "256KiB"),
        (translation, [], "180MiB"),
        pytest.param(whisper, ["openai/whisper-tiny"], "180MiB", marks=pytest.mark.slow),
        pytest.param(flan_t5, ["google/flan-t5-small"], "180MiB", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_an_example_matches_stock(job, pretrained, device_memory, device, tmp_path, monkeypatch):
    flags = f"{job(tmp_path, *pretrained)} {FP32}"
    if device.type == "cpu":  # So that the weights are streamed.
        monkeypatch.setenv("FASTOFFLOAD_GPU_MEMORY", device_memory)
    stock, stock_tokens = run(job, flags, tmp_path / "stock", device, monkeypatch, offloaded=False)
    ours, tokens = run(job, flags, tmp_path / "ours", device, monkeypatch)

    assert len(logged(ours, "loss")) == 2
    assert ours.optimizer.stats()["h2d_bytes"] > 0 or device.type == "cuda"
    for key in ("loss", "eval_loss", "eval_wer", "eval_exact_match"):
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-4, abs=1e-4)
    assert tokens == stock_tokens
    assert bool(tokens) == ours.model.config.is_encoder_decoder
    stock_class = getattr(transformers, type(ours.model).__name__)
    saved = weights_of(stock_class.from_pretrained(tmp_path / "ours"))
    assert_same_bits(saved, weights_of(ours.model))
    torch.testing.assert_close(saved, weights_of(stock.model), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("job", [opt, glm, whisper, flan_t5])
def test_an_example_follows_fp32_in_its_own_precision(job, device, tmp_path, monkeypatch):
    flags = job(tmp_path)
    monkeypatch.setenv("FASTOFFLOAD_INITIAL_LOSS_SCALE", "256")
    exact, _ = run(job, f"{flags} {FP32}", tmp_path / "fp32", device, monkeypatch, offloaded=False)
    ours, _ = run(job, flags, tmp_path / "ours", device, monkeypatch)
    assert ours.accelerator.offload_dtype == (torch.bfloat16 if job is flan_t5 else torch.float16)
    assert not ours.optimizer.step_was_skipped
    for key in ("loss", "eval_loss"):
        assert logged(ours, key) == pytest.approx(logged(exact, key), rel=1e-2)


class WideProducts(TorchDispatchMode):
    """fp16 products as a GPU makes them, summed in fp32. A CPU's own are many times slower."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default and args[0].dtype == torch.float16 and args[0].is_cpu:
            return func(args[0].float(), args[1].float()).half()
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_pretrained_flan_t5_base_trains_in_fp16(device, tmp_path, monkeypatch):
    flags = f"{flan_t5(tmp_path, 'google/flan-t5-base')} --bf16 false --fp16 --max_steps 16"
    settings = (
        "--eval_strategy steps --eval_steps 16 --eval_on_start --logging_nan_inf_filter false"
    )
    with WideProducts():
        trainer, _ = run(flan_t5, f"{flags} {settings}", tmp_path / "out", device, monkeypatch)
    losses, (before, after) = logged(trainer, "loss"), logged(trainer, "eval_loss")
    print(f"losses {losses}, evaluation {before} to {after}, scale {trainer.optimizer.loss_scale}")
    assert torch.tensor(losses).isfinite().all()
    assert after < 0.7 * before
