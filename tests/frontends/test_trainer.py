"""What people do around Trainer's loop: enable, evaluate, save, resume, and what is refused."""

import copy
import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import fastoffload
from support import (
    CPU,
    arguments,
    assert_close_weights,
    assert_same_bits,
    budget,
    logged,
    next_token_loss,
    offload,
    tiny_gpt2,
    tiny_t5,
    token_dataset,
    weights_of,
)
from support.models import without_dropout
from support.trainers import assert_train_alike, both, train_alike, trainer_for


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


@pytest.mark.parametrize(("reentrant", "max_grad_norm"), [(True, 0), (False, 0.5)])
def test_checkpointing_and_evaluation_around_every_step(reentrant, max_grad_norm, device, tmp_path):
    settings = {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
        "max_grad_norm": max_grad_norm,
    }
    results = []
    for trainer in both(tiny_gpt2, device, tmp_path, eval_strategy="steps", **settings):
        before = trainer.evaluate()["eval_loss"]
        train_alike(trainer)
        results.append([before, *(logged(trainer, key) for key in ("eval_loss", "grad_norm"))])
    assert len(results[1][1]) == 4
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=0)


@pytest.mark.skipif(
    not hasattr(transformers.PreTrainedModel, "activation_checkpointing_enable"),
    reason="this transformers checkpoints all layers or none",
)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("option", [{"every_n_layers": 2}, {"offload": True}])
def test_transformers_options_for_checkpointing(option, reentrant, device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "is_available", lambda: False)  # Or torch pins without a GPU.
    settings = {
        "activation_checkpointing": True,
        "activation_checkpointing_kwargs": {"use_reentrant": reentrant, **option},
    }
    theirs, ours = both(tiny_gpt2, device, tmp_path, **settings)
    assert_train_alike(theirs, ours)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_sixteen_bit_training_follows_stock_and_keeps_t5s_wo(precision, device, tmp_path):
    models = [without_dropout(tiny_t5()) for _ in range(2)]  # It draws differently for each dtype.
    exact = trainer_for(models[0], device, tmp_path, cls=transformers.Trainer, max_steps=6)
    exact.train()
    ours = trainer_for(models[1], device, tmp_path, max_steps=6, **{precision: True})
    ours.accelerator.offload_config = budget(
        "part-swap", ours.model, device, tmp_path, initial_loss_scale=256
    )
    dtypes, named = {}, list(ours.model.named_parameters())
    ours.model.register_forward_pre_hook(
        lambda *_: dtypes.update({".wo." in name: param.dtype for name, param in named})
    )
    ours.train()
    for key in ("loss", "grad_norm"):
        assert logged(ours, key) == pytest.approx(logged(exact, key), rel=3e-2)
    assert {param.dtype for param in ours.model.parameters()} == {torch.float32}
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
        ({"optim": "adagrad"}, "optim='adagrad'"),
        ({"optim": "lion_8bit"}, "optim='lion_8bit'"),
        ({"torch_compile": True}, "torch_compile=True"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(overrides, named, tmp_path):
    args = arguments(tmp_path, CPU)
    vars(args).update(overrides)  # Afterwards, since torch_compile=True changes global settings.
    with pytest.raises(fastoffload.UnsupportedError, match=named):
        fastoffload.Trainer(tiny_gpt2(), args, train_dataset=token_dataset()).train()


@pytest.mark.parametrize(
    ("attribute", "named"),
    [("quantization_method", "quantization"), ("hf_device_map", "device_map")],
)
def test_a_quantised_or_dispatched_model_is_refused_from_model_init_too(attribute, named, tmp_path):
    model = tiny_gpt2()
    setattr(model, attribute, "set")
    for source in ({"model": model}, {"model_init": lambda: model}):
        with pytest.raises(fastoffload.UnsupportedError, match=f"{named}='set'"):
            fastoffload.Trainer(args=arguments(tmp_path, CPU), **source)


def test_several_visible_gpus_get_the_command_that_uses_them(tmp_path):
    args = arguments(tmp_path, CPU)
    args._n_gpu = 3
    with pytest.warns(fastoffload.FallbackWarning, match="1/3 of stock.* --nproc-per-node 3"):
        trainer = fastoffload.Trainer(tiny_gpt2(), args, train_dataset=token_dataset())
    trainer.train()
    assert trainer.model_wrapped is trainer.model
    assert trainer.state.train_batch_size == 2


def test_the_launchers_precision_counts_as_trainers_own(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    trainer = trainer_for(tiny_gpt2(), CPU, tmp_path, "ram", max_steps=1)
    trainer.train()
    assert trainer.optimizer.loss_scale > 1


@pytest.mark.parametrize("overrides", [{}, {"fp16_full_eval": True}])
def test_prediction_without_training(overrides, device, tmp_path):
    stock, ours = both(tiny_gpt2, device, tmp_path, **overrides)
    expected, actual = (trainer.predict(token_dataset()[:3]) for trainer in (stock, ours))
    assert_same_bits(actual.predictions, expected.predictions)
    assert actual.metrics["test_loss"] == expected.metrics["test_loss"]


@pytest.mark.parametrize("during", ["forward", "backward"])
def test_auto_find_batch_size_starts_clean_after_running_out(during, device, tmp_path):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def limit(module, inputs, output):
        if len(output) > 3:
            run_out() if during == "forward" else output.register_hook(run_out)

    settings = {"auto_find_batch_size": True, "per_device_train_batch_size": 5}
    stock, ours = both(tiny_gpt2, device, tmp_path, **settings)
    for trainer in (stock, ours):
        trainer.model.transformer.h[1].mlp.register_forward_hook(limit)
        torch.manual_seed(0)
        trainer.train()
    assert ours.state.train_batch_size == stock.state.train_batch_size <= 3
    assert_close_weights(ours.model, stock.model)


def test_model_init_frees_each_model_before_it_builds_the_next(device, tmp_path):
    built = []

    def build():
        assert not any(reference() for reference in built)
        model = tiny_gpt2()
        built.append(weakref.ref(model.transformer.h[0].mlp))
        return model

    stock = trainer_for(tiny_gpt2(), device, tmp_path, cls=transformers.Trainer)
    stock.model_init = lambda trial: tiny_gpt2()
    stock.train()
    config = budget("part-swap", tiny_gpt2(), device, tmp_path)
    ours = fastoffload.Trainer(
        args=stock.args, model_init=build, train_dataset=token_dataset(), offload=config
    )
    for _ in range(2):
        ours.train()
        assert_close_weights(ours.model, stock.model)
    assert len(built) == 3


def grouped_adam(model):
    matrices = [param for param in model.parameters() if param.ndim > 1]
    vectors = [param for param in model.parameters() if param.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.05}, {"params": vectors, "lr": 3e-3}]
    return torch.optim.Adam(groups, lr=1e-3, betas=(0.8, 0.95), eps=1e-5)


class OwnOptimizerAndScheduler(transformers.Trainer):
    def __init__(self, model, *args, **kwargs):
        adam = grouped_adam(model.to(args[0].device))
        schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 3e-3, total_steps=8)  # Moves beta1.
        super().__init__(model, *args, optimizers=(adam, schedule), **kwargs)


class OwnOptimizerClass(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        kind = torch.optim.AdamW, {"lr": 2e-3, "eps": 1e-4}
        super().__init__(*args, optimizer_cls_and_kwargs=kind, **kwargs)


class OwnCreateOptimizer(transformers.Trainer):
    def create_optimizer(self):
        self.optimizer = self.optimizer or grouped_adam(self.model)
        return self.optimizer


class OwnLoss(transformers.Trainer):
    """It reads the head's weight outside the head, and penalises every parameter."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        hidden = model.transformer(inputs["input_ids"]).last_hidden_state
        logits = torch.nn.functional.linear(hidden, model.lm_head.weight)
        penalty = sum(param.square().sum() for param in model.parameters())
        return next_token_loss(logits, inputs["labels"]) + 1e-3 * penalty


class OwnStep(transformers.Trainer):
    """Adversarial training: a second pass, with the embeddings moved along their gradient."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        weight = model.get_input_embeddings().weight
        backup = weight.data.clone()
        weight.data.add_(0.1 * weight.grad / weight.grad.norm())
        self.accelerator.backward(model(**self._prepare_inputs(inputs)).loss)
        weight.data = backup
        return loss


@pytest.mark.parametrize(
    "cls", [OwnOptimizerAndScheduler, OwnOptimizerClass, OwnCreateOptimizer, OwnLoss, OwnStep]
)
def test_a_subclass_does_what_it_does_in_stock(cls, device, tmp_path):
    stock, ours = both(tiny_gpt2, device, tmp_path, cls=cls, gradient_accumulation_steps=2)
    assert_train_alike(stock, ours)


@pytest.mark.parametrize("through_module", [True, False])
def test_a_loss_that_feeds_fp32_outputs_to_a_bf16_head(through_module, device, tmp_path):
    class HeadApart(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            hidden = model(inputs["input_ids"], output_hidden_states=True).hidden_states[-1].float()
            head = model.lm_head
            logits = head(hidden) if through_module else hidden @ head.weight.T
            return next_token_loss(logits, inputs["labels"])

    stock, ours = both(tiny_gpt2, device, tmp_path, cls=HeadApart, bf16=True, max_steps=2)
    # On a CPU, transformers 4 has all of the loss under autocast.
    if not through_module and not getattr(ours, "use_cpu_amp", False):
        with pytest.raises(RuntimeError, match=r"weights are torch\.bfloat16.*autocast"):
            ours.train()
        return
    train_alike(stock, ours)
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-2)


@pytest.mark.parametrize(
    "overrides",
    [
        {"dataloader_num_workers": 2, "dataloader_persistent_workers": True},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"},
        {"neftune_noise_alpha": 5.0, "label_smoothing_factor": 0.1},
    ],
    ids=["workers", "plateau", "neftune"],
)
def test_an_option_does_what_it_does_in_stock(overrides, device, tmp_path):
    evaluating = {"eval_strategy": "steps", "eval_steps": 2}
    stock, ours = both(tiny_gpt2, device, tmp_path, "all-swap", **evaluating, **overrides)
    assert_train_alike(stock, ours)


def test_two_trainers_take_turns(device, tmp_path):
    pairs = [both(build, device, tmp_path, max_steps=2) for build in (tiny_gpt2, tiny_t5)]
    for pair in pairs * 2:
        train_alike(*pair)
    for stock, ours in pairs:
        assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"])
        assert_close_weights(ours.model, stock.model)


def test_dropping_a_trainer_frees_its_swap(device, tmp_path):
    def swap_files():
        held = Path("/proc/self/maps").read_text().splitlines()
        held += [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return [line for line in held if str(tmp_path) in line]

    trainer = trainer_for(tiny_gpt2(), device, tmp_path, "all-swap", bf16=True)
    trainer.train()
    trainer.evaluate()
    assert swap_files()
    del trainer
    gc.collect()
    assert not swap_files()


def test_the_engines_figures_reach_the_logs_and_tensorboard(device, tmp_path, monkeypatch):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    class Clock(transformers.TrainerCallback):
        """Each step takes 3 s, and each evaluation 100 s."""

        now = 0.0

        def perf_counter(self):
            return self.now

        def on_optimizer_step(self, *args, **kwargs):
            self.now += 3

        def on_evaluate(self, *args, **kwargs):
            self.now += 100

    monkeypatch.setattr("fastoffload._frontends.trainer.figures.time", clock := Clock())
    settings = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    trainer = trainer_for(tiny_gpt2(), device, tmp_path, report_to="tensorboard", **settings)
    trainer.add_callback(clock)
    trainer.train()

    assert logged(trainer, "offload/step_seconds") == [3, 3]
    stats, stalls = trainer.optimizer.stats(), trainer.optimizer.stalls()
    for tier in ("gpu", "host", "swap"):
        held = logged(trainer, f"offload/{tier}_gib")[-1] * 2**30
        assert held == pytest.approx(stats[f"{tier}_bytes"], rel=1e-4)
    first, second = logged(trainer, "offload/swap_write_gib")
    assert 0 < first < second <= stats["swap_write_bytes"] / 2**30 * 1.0001
    for cause, seconds in stalls.items():
        assert 2 * sum(logged(trainer, f"offload/stall_{cause}_seconds")) <= seconds * 1.0001
    assert sum(logged(trainer, "offload/stall_weights_seconds")) > 0

    events = reader.EventAccumulator(str(next((tmp_path / "out").rglob("events.*")))).Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/offload/step_seconds")] == [
        (2, 3),
        (4, 3),
    ]


def overflowing_gpt2():
    """Its second layer's output passes 65504, as T5's does."""
    model = tiny_gpt2()
    with torch.no_grad():
        model.transformer.h[1].mlp.c_proj.weight.mul_(3e6).clamp_(-6e4, 6e4)
    return model


def test_a_forward_overflow_is_named_and_its_remedy_works(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTOFFLOAD_INITIAL_LOSS_SCALE", "256")
    trainer = trainer_for(overflowing_gpt2(), device, tmp_path, fp16=True, max_steps=100)
    with (
        pytest.warns(UserWarning, match="loss is not finite"),
        pytest.raises(fastoffload.EngineError, match=r"forward pass.*_keep_in_fp32_modules"),
    ):
        trainer.train()
    assert trainer.state.global_step == 15

    settings = {"fp16": True, "debug": "underflow_overflow"}
    with pytest.raises(ValueError, match="inf/nan detected"):
        trainer_for(overflowing_gpt2(), device, tmp_path, **settings).train()

    model = overflowing_gpt2()
    model._keep_in_fp32_modules = ["h.1.mlp.c_proj", "ln_1", "ln_2", "ln_f"]
    trainer = trainer_for(model, device, tmp_path, "ram", fp16=True, logging_nan_inf_filter=False)
    trainer.train()
    assert torch.tensor(logged(trainer, "loss")).isfinite().all()
    assert trainer.optimizer.loss_scale == 256
