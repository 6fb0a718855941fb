"""What tests share. The names that most of them need are gathered here."""

from support.budgets import PLACEMENTS, budget
from support.compare import assert_close_weights, assert_same_bits, weights_of
from support.loops import adamw, offload, stock, train
from support.models import (
    CPU,
    Net,
    batches,
    next_token_loss,
    tiny_gpt2,
    tiny_mixtral,
    tiny_t5,
    token_dataset,
)
from support.trainers import arguments, logged

__all__ = [
    "CPU",
    "PLACEMENTS",
    "Net",
    "adamw",
    "arguments",
    "assert_close_weights",
    "assert_same_bits",
    "batches",
    "budget",
    "logged",
    "next_token_loss",
    "offload",
    "stock",
    "tiny_gpt2",
    "tiny_mixtral",
    "tiny_t5",
    "token_dataset",
    "train",
    "weights_of",
]
