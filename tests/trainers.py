"""Trainers on tiny models, with and without the engine."""

import torch
import transformers

import fastoffload
from support import arguments, budget, token_dataset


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
