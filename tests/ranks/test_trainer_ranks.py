"""Trainer on several ranks, against stock Trainer under DistributedDataParallel."""

from copy import deepcopy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fastoffload
from support import CPU, arguments, assert_close_weights, logged, tiny_gpt2, tiny_t5, token_dataset
from support.launch import launch
from support.ranks import shared_budget
from support.trainers import mixed


def run(build, directory, cls=transformers.Trainer, callbacks=(), **overrides):
    """Trains stock's and ours, and checks that they agree."""
    seq2seq = cls is transformers.Seq2SeqTrainer
    kind = transformers.Seq2SeqTrainingArguments if seq2seq else transformers.TrainingArguments
    settings = {"adam_epsilon": 1e-5, "max_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
    data, trainers = token_dataset(), []
    for each in (cls, mixed(cls)):
        model, args = build(), arguments(directory, CPU, kind, **deepcopy(settings | overrides))
        extra = (
            {} if each is cls else {"offload": shared_budget("part-swap", model, CPU, directory)}
        )
        extra["callbacks"] = [callback() for callback in callbacks]
        trainers.append(each(model, args, train_dataset=data, eval_dataset=data[:5], **extra))
        trainers[-1].train()
    stock, ours = trainers
    assert isinstance(stock.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert isinstance(ours.optimizer, fastoffload.OffloadOptimizer)
    for key in ("loss", "eval_loss", "grad_norm"):
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-4)
    assert_close_weights(ours.model, stock.model)
    return stock, ours


class Ema(transformers.TrainerCallback):
    """Keeps an average, and goes on from it after the second step."""

    def on_train_begin(self, args, state, control, model, **_):
        self.average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))

    def on_step_end(self, args, state, control, model, **_):
        self.average.update_parameters(model)
        if state.global_step == 2:
            model.load_state_dict(self.average.module.state_dict())


def accumulates(directory):
    settings = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.3}
    stock, ours = run(tiny_gpt2, directory, callbacks=[Ema], **settings)
    assert min(logged(stock, "grad_norm")) > 0.3
    if ours.is_world_process_zero():
        ours.log({"loss": 0.0})  # One rank alone must not wait for the other.
    return logged(ours, "offload/swap_gib")[-1] * 2**30, ours.optimizer.stats()["swap_bytes"]


def test_three_ranks_accumulate_clip_keep_an_ema_and_log_the_figures_of_all(tmp_path):
    totals, own = zip(*launch(accumulates, 3, tmp_path), strict=True)
    assert totals[0] == pytest.approx(sum(own), rel=1e-4)


def generates(directory):
    settings = {"predict_with_generate": True, "generation_max_length": 6}
    trainers = run(tiny_t5, directory, transformers.Seq2SeqTrainer, **settings)
    return [trainer.predict(token_dataset()[:5]).predictions.tolist() for trainer in trainers]


def test_generation_gives_stock_tokens(tmp_path):
    for expected, actual in launch(generates, 2, tmp_path):
        assert actual == expected


def adapts(directory):
    def build():
        lora = LoraConfig(r=4, fan_in_fan_out=True, modules_to_save=["ln_f"], task_type="CAUSAL_LM")
        return get_peft_model(tiny_gpt2(), lora)

    stock, ours = run(
        build,
        directory,
        learning_rate=1e-2,
        gradient_accumulation_steps=2,
        accelerator_config={
            "gradient_accumulation_kwargs": {"sync_each_batch": True}
        },  # No no_sync.
    )
    assert_close_weights(ours.model.merge_and_unload(), stock.model.merge_and_unload())


def test_an_adapter_is_trained_and_merged_once(tmp_path):
    launch(adapts, 2, tmp_path)
