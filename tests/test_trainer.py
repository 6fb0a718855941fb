"""What people do around Trainer's loop: enable, evaluate, save, resume, and what is refused."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import fastoffload
from support import (
    arguments,
    assert_close_weights,
    assert_same_bits,
    budget,
    logged,
    offload,
    tiny_gpt2,
    tiny_t5,
    token_dataset,
    weights_of,
)

CPU = torch.device("cpu")


def trainer_for(
    model, device, tmp_path, placement="part-swap", cls=fastoffload.Trainer, **overrides
):
    seq2seq = issubclass(cls, transformers.Seq2SeqTrainer)
    kind = transformers.Seq2SeqTrainingArguments if seq2seq else transformers.TrainingArguments
    args = arguments(tmp_path / "out", device, kind, **{"adam_epsilon": 1e-5} | overrides)
    extra = {}
    if issubclass(cls, fastoffload.TrainerMixin):
        dtype = torch.float16 if args.fp16 or args.bf16 else torch.float32
        extra["offload"] = budget(placement, model, device, tmp_path, dtype)
    data = token_dataset()
    return cls(model, args, train_dataset=data, eval_dataset=data[:4], **extra)


def test_importing_patches_nothing_and_loads_no_torch():
    program = "import fastoffload, sys; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_enable_reaches_subclasses_and_disable_undoes_it(tmp_path, capfd):
    class Doubled(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    def run():
        trainer = trainer_for(tiny_gpt2(), CPU, tmp_path, cls=Doubled)
        trainer.train()
        return trainer

    environment = dict(os.environ)
    fastoffload.enable(swap_dir=tmp_path, host_memory="2MiB")
    ours = run()
    fastoffload.disable()
    theirs = run()

    assert isinstance(ours, Doubled)
    assert ours.optimizer.stats()["swap_write_bytes"] > 0
    assert type(theirs) is Doubled
    assert not isinstance(theirs.optimizer, fastoffload.OffloadOptimizer)
    assert os.environ.get("HF_DEACTIVATE_ASYNC_LOAD") == environment.get("HF_DEACTIVATE_ASYNC_LOAD")
    assert_close_weights(ours.model, theirs.model)
    printed = capfd.readouterr().err
    assert printed.count("171,328 parameters") == 1
    assert "to swap" in printed


@pytest.mark.parametrize("max_grad_norm", [0, 0.5])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_and_evaluation_around_every_step(reentrant, max_grad_norm, device, tmp_path):
    results = []
    for cls in (transformers.Trainer, fastoffload.Trainer):
        trainer = trainer_for(
            tiny_gpt2(),
            device,
            tmp_path,
            cls=cls,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": reentrant},
            max_grad_norm=max_grad_norm,
            eval_strategy="steps",
            eval_steps=1,
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        results.append([before, *(logged(trainer, key) for key in ("eval_loss", "grad_norm"))])
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=0)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_sixteen_bit_training_follows_stock_and_keeps_t5s_wo(precision, device, tmp_path):
    def start():
        model = tiny_t5()
        for module in model.modules():  # Dropout draws differently for each dtype.
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
            elif isinstance(getattr(module, "dropout", None), float):
                module.dropout = 0.0
        return model

    exact = trainer_for(start(), device, tmp_path, cls=transformers.Trainer, max_steps=6)
    exact.train()
    ours = trainer_for(start(), device, tmp_path, max_steps=6, **{precision: True})
    ours.accelerator.offload_config = budget(
        "part-swap", ours.model, device, tmp_path, initial_loss_scale=256
    )
    ours.train()
    for key in ("loss", "grad_norm"):
        assert logged(ours, key) == pytest.approx(logged(exact, key), rel=3e-2)
    dtypes = {".wo." in name: param.dtype for name, param in ours.model.named_parameters()}
    low = {"fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    assert dtypes == {False: low, True: torch.float32 if precision == "fp16" else low}


def test_what_t5_keeps_in_fp32_does_not_overflow_under_autocast(device, tmp_path):
    start = tiny_t5().eval()
    with torch.no_grad():
        start.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(1e5)
    batch = {key: value[None].to(device) for key, value in token_dataset()[0].items()}
    expected = copy.deepcopy(start).to(device)(**batch).loss.item()
    model, _ = offload(start, device, tmp_path, dtype=torch.float16)
    with torch.autocast(device.type, torch.float16):
        assert model(**batch).loss.item() == pytest.approx(expected, rel=1e-2)


def test_full_bf16_evaluation_stays_on_the_engine(device, tmp_path):
    losses = []
    for cls in (transformers.Trainer, fastoffload.Trainer):
        trainer = trainer_for(tiny_gpt2(), device, tmp_path, "ram", cls, bf16_full_eval=True)
        losses.append(trainer.evaluate()["eval_loss"])
    assert losses[1] == losses[0]
    assert trainer.model.dtype == torch.bfloat16
    assert all(type(param) is not torch.nn.Parameter for param in trainer.model.parameters())


def test_a_skipped_step_does_not_advance_the_schedule(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTOFFLOAD_INITIAL_LOSS_SCALE", str(2**24))
    trainer = trainer_for(tiny_gpt2(), device, tmp_path, fp16=True, max_steps=12)
    trainer.train()
    applied = sum(norm < float("inf") for norm in logged(trainer, "grad_norm"))
    assert 0 < applied < 12
    assert trainer.lr_scheduler.last_epoch == applied
    assert trainer.optimizer.loss_scale == 2 ** (24 - (12 - applied))


@pytest.mark.parametrize("placement", ["part-swap", "all-swap", "device"])
def test_save_model_writes_an_ordinary_model(placement, device, tmp_path):
    trainer = trainer_for(tiny_gpt2(), device, tmp_path, placement, bf16=True)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype="auto")
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same_bits(weights_of(loaded), weights_of(trainer.model))
    assert trainer.model.device == trainer.model.transformer.device == device


@pytest.mark.parametrize(
    "precision", [{}, {"bf16": True}, {"fp16": True}], ids=["fp32", "bf16", "fp16"]
)
def test_resuming_under_another_budget_gives_the_same_bits(precision, device, tmp_path):
    def run(placement, resume=None):
        saving = {"save_strategy": "steps", "save_steps": 3, "max_steps": 6}
        trainer = trainer_for(tiny_gpt2(), device, tmp_path, placement, **saving, **precision)
        trainer.train(resume_from_checkpoint=resume)
        masters = [trainer.optimizer.master_weight(p) for p in trainer.model.parameters()]
        return masters, trainer.optimizer.loss_scale

    unbroken = run("all-swap")
    assert_same_bits(run("device-state", str(tmp_path / "out" / "checkpoint-3")), unbroken)


def test_a_stock_checkpoint_resumes(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2}
    theirs = trainer_for(tiny_gpt2(), CPU, tmp_path, cls=transformers.Trainer, **settings)
    theirs.train()
    ours = trainer_for(tiny_gpt2(), CPU, tmp_path, **settings)
    ours.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-2"))
    assert_close_weights(ours.model, theirs.model)


def test_generation_gives_stock_tokens(device, tmp_path):
    tokens = []
    for cls in (transformers.Seq2SeqTrainer, fastoffload.Seq2SeqTrainer):
        settings = {"predict_with_generate": True, "generation_max_length": 6}
        trainer = trainer_for(tiny_t5(), device, tmp_path, "ram", cls, **settings)
        trainer.train()
        tokens.append(trainer.predict(token_dataset()[:4]).predictions.tolist())
    assert tokens[1] == tokens[0]


def test_a_loaded_model_may_be_resized_frozen_and_extended_first(device, tmp_path):
    tiny_gpt2().save_pretrained(tmp_path / "base")

    def run(cls):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", attn_implementation="eager"
        )
        torch.manual_seed(0)
        model.resize_token_embeddings(310, mean_resizing=False)
        lora = LoraConfig(r=4, fan_in_fan_out=True, modules_to_save=["ln_f"], task_type="CAUSAL_LM")
        trainer = trainer_for(get_peft_model(model, lora), device, tmp_path, "all-swap", cls)
        trainer.train()
        return trainer.model

    with fastoffload.loading(fastoffload.Config(swap_dir=tmp_path, host_memory="64KiB")):
        ours = run(fastoffload.Trainer)
    assert_close_weights(ours, run(transformers.Trainer))


def test_training_twice_and_with_a_second_trainer(device, tmp_path):
    models = []
    for cls in (transformers.Trainer, fastoffload.Trainer):
        first = trainer_for(tiny_gpt2(), device, tmp_path, cls=cls, max_steps=2)
        first.train()
        first.train()
        first.model.transformer.h[0].requires_grad_(False)
        trainer_for(first.model, device, tmp_path, "ram", cls, max_steps=2).train()
        models.append(first.model)
    assert_close_weights(models[1], models[0])
    assert type(copy.deepcopy(models[1])) is transformers.GPT2LMHeadModel


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"optim": "adafactor"}, "optim='adafactor'"),
        ({"optim": "lion_8bit"}, "optim='lion_8bit'"),
        ({"torch_compile": True}, "torch_compile=True"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(overrides, named, tmp_path):
    args = arguments(tmp_path, CPU)
    vars(args).update(overrides)  # Afterwards, since torch_compile=True changes global settings.
    with pytest.raises(fastoffload.UnsupportedError, match=named):
        fastoffload.Trainer(tiny_gpt2(), args, train_dataset=token_dataset()).train()
