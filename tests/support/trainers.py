"""Trainers on tiny models, with and without the engine."""

import pytest
import torch
import transformers

import fastoffload
from support.budgets import budget
from support.compare import assert_close_weights
from support.models import token_dataset


def arguments(output_dir, device, cls=transformers.TrainingArguments, **overrides):
    settings = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "use_cpu": device.type == "cpu",
    }
    return cls(str(output_dir), **(settings | overrides))


def logged(trainer, key):
    return [float(row[key]) for row in trainer.state.log_history if key in row]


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


def mixed(cls):
    return type(cls.__name__, (fastoffload.TrainerMixin, cls), {})


def both(build, device, tmp_path, placement="part-swap", cls=transformers.Trainer, **overrides):
    """A stock trainer and ours, each with a model from `build`."""
    return [
        trainer_for(build(), device, tmp_path, placement, each, **overrides)
        for each in (cls, mixed(cls))
    ]


def train_alike(*trainers):
    for trainer in trainers:
        torch.manual_seed(0)
        trainer.train()


def assert_train_alike(stock, ours):
    train_alike(stock, ours)
    assert logged(ours, "learning_rate") == logged(stock, "learning_rate")
    for key, tolerance in (("loss", 1e-4), ("grad_norm", 1e-4), ("eval_loss", 1e-5)):
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=tolerance)
    assert_close_weights(ours.model, stock.model)
