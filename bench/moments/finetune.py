"""A pretrained model, fine-tuned in fp32 on the prose of Python's language reference."""

import argparse
import random

import torch
import transformers

import fastoffload
from fastoffload._cli.demo import corpus

from . import curves, loop

_HELD_OUT_BATCHES = 8
_HELD_OUT_BATCH = 4


def run(args: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(corpus.python_reference(), verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // args.sequence * args.sequence].view(-1, args.sequence)
    cut = len(rows) - _HELD_OUT_BATCHES * _HELD_OUT_BATCH
    drawn = random.Random(args.seed).choices(range(cut), k=args.steps * args.batch)
    batches = rows[drawn].view(args.steps, args.batch, -1)
    held_out = rows[cut:].view(_HELD_OUT_BATCHES, _HELD_OUT_BATCH, -1)

    done = [_fine_tune(args, moments, batches, held_out) for moments in curves.MOMENTS]
    print(curves.compare(done))
    if args.json:
        curves.write(args.json, f"{args.model.split('/')[-1]}, fine-tuned", vars(args), done)


def _fine_tune(
    args: argparse.Namespace, moments: str, batches: torch.Tensor, held_out: torch.Tensor
) -> curves.Curve:
    transformers.set_seed(args.seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(batch, labels=batch).loss
        return loss

    config = fastoffload.Config(moments=moments)
    *_, curve = loop.train(model, loss_of, batches, held_out, args, args.seed, config)
    return curve
