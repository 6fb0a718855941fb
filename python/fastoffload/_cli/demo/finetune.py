"""The demo's training run: the part that needs torch and transformers."""

import argparse
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
import transformers
from tqdm import tqdm

import fastoffload
from fastoffload import _native
from fastoffload._cli.demo import corpus
from fastoffload._sizes import GIB, format_size
from fastoffload.errors import ConfigError

STATE_BYTES_PER_PARAMETER = 16  # In fp32: the weight, its gradient and two moments.
SHARE_OF_STATE_IN_RAM = 0.4


def run(args: argparse.Namespace, text: str, settings: Mapping[str, Any]) -> None:
    """Train as the demo's ``args`` say. ``settings`` are the fields of Config already chosen."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"Loading {args.model}", flush=True)
    with _blaming(args.model):
        model_config = transformers.AutoConfig.from_pretrained(args.model)
        with torch.device("meta"):
            skeleton = transformers.AutoModelForCausalLM.from_config(model_config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    split = _tokenize(args, text, tokenizer, skeleton)
    counts = [parameter.numel() for parameter in skeleton.parameters()]
    config = fastoffload.Config(**_tight_budgets(counts, settings), **settings)

    with _blaming(args.model), fastoffload.loading(config):
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    trainer = fastoffload.Trainer(
        model=model,
        args=_training_arguments(args),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in split.train],
        eval_dataset=[{"input_ids": ids, "labels": ids} for ids in split.held_out],
        callbacks=[_ProgressBar()],
        offload=config,
    )
    trainer.remove_callback(transformers.PrinterCallback)

    trainer.train()
    stats = cast(fastoffload.OffloadOptimizer, trainer.optimizer).stats()
    before = trainer.state.log_history[0]["eval_loss"]
    after = trainer.evaluate()["eval_loss"]

    tokens = len(split.held_out) * args.sequence_length
    print(f"\nTrained {args.steps} steps on {trainer.args.device}.")
    print(
        f"Swap held {format_size(stats['swap_bytes'])}: "
        f"{format_size(stats['swap_read_bytes'])} read, "
        f"{format_size(stats['swap_write_bytes'])} written."
    )
    print(f"Held-out loss on {tokens:,} tokens: {before:.3f} before, {after:.3f} after.")
    if math.isnan(after) or after >= before:
        print("It did not fall. Try more --steps or a lower --learning-rate.")


@contextmanager
def _blaming(model: str) -> Iterator[None]:
    try:
        yield
    except fastoffload.FastOffloadError:
        raise
    except (OSError, ValueError) as error:
        # The later lines of these messages list every architecture that transformers has.
        cause = str(error).strip().partition("\n")[0].rstrip(". ")
        raise ConfigError(
            f"--model {model!r} cannot be loaded: {cause}. Name a causal language model on the "
            "Hugging Face Hub or, without a network, a folder that save_pretrained() wrote."
        ) from error


def _tokenize(args: argparse.Namespace, text: str, tokenizer: Any, model: Any) -> corpus.Split:
    longest = getattr(model.config, "max_position_embeddings", None) or math.inf
    if 0 < longest < args.sequence_length:
        raise ConfigError(
            f"--sequence-length {args.sequence_length} is more than {args.model} has positions "
            f"for. Give {longest} or less."
        )
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    # Given a folder with no tokenizer files, transformers makes one with an empty vocabulary.
    if not tokens or max(tokens) >= model.get_input_embeddings().num_embeddings:
        raise ConfigError(
            f"--model {args.model!r} has no tokenizer that matches its embeddings. Save the "
            "model's own beside it with tokenizer.save_pretrained()."
        )
    return corpus.split_tokens(tokens, args.sequence_length)


def _tight_budgets(counts: list[int], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Budgets that force swap on tensors of these sizes, except where the user has set one."""

    def is_unset(name: str) -> bool:
        return name not in settings and not os.environ.get(f"FASTOFFLOAD_{name.upper()}")

    budgets = {}
    if is_unset("host_memory"):
        share = int(SHARE_OF_STATE_IN_RAM * STATE_BYTES_PER_PARAMETER * sum(counts))
        _, available, _ = _native.read_limits()
        least = 2 * _native.staging_nbytes(max(counts))
        budgets["host_memory"] = max(min(share, available // 2), least)
    if torch.cuda.is_available() and is_unset("gpu_memory") and is_unset("activation_memory"):
        # Left alone, the engine would keep a small model whole on the GPU. It needs room for the
        # largest tensor and its gradient; all the rest is set aside for activations.
        for_engine = 3 * max(counts) * torch.float32.itemsize
        budgets["gpu_memory"] = max(torch.cuda.mem_get_info()[0] - GIB, 0)
        budgets["activation_memory"] = max(budgets["gpu_memory"] - for_engine, 0)
    return budgets


def _training_arguments(args: argparse.Namespace) -> transformers.TrainingArguments:
    return transformers.TrainingArguments(
        output_dir=tempfile.gettempdir(),  # Trainer creates it, so name one that exists.
        save_strategy="no",
        report_to="none",
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        learning_rate=args.learning_rate,
        eval_on_start=True,
        logging_steps=1,
        disable_tqdm=True,
        prediction_loss_only=True,
        dataloader_pin_memory=False,
    )


class _ProgressBar(transformers.TrainerCallback):
    """One bar that carries the loss. Trainer's own prints a dictionary at every step."""

    def __init__(self) -> None:
        self._bar: Any = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._bar is None:  # Not sooner, or the first evaluation would skew the estimate.
            self._bar = tqdm(total=state.max_steps, desc="Training", unit="step")

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            self._bar.set_postfix_str(f"loss {kwargs['logs']['loss']:.3f}", refresh=False)
            self._bar.update()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._bar.close()
