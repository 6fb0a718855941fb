"""A Trainer script that knows neither engine. It writes a line of JSON for each step.

It reads the loss scale off the gradient that reaches the loss, so it takes no engine's word for it.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

STEPS, ACCUMULATION, BATCH, LENGTH, VOCABULARY = 50, 2, 4, 32, 2048
WEIGHT_DECAY = 0.1
# For a step, the micro-batch that overflows. With a window of 6 these show a forgiven overflow, a
# run of them, two that are apart, and growth. They also hold the scale so low that no gradient
# comes near overflowing by itself, which rounding would decide.
OVERFLOWS = {1: 0, 2: 1, 3: 0, 12: 1, 15: 0, 16: 1, 31: 0, 32: 0, 42: 1, 45: 1}


def make_model() -> Any:
    """Its weights are exact in fp16, like a checkpoint's, so that every run starts from them."""
    torch.manual_seed(0)
    shape: dict[str, Any] = {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": LENGTH}
    shape |= {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    shape |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
    for param in model.parameters():
        param.data = param.data.half().float()
    return model


def make_data() -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and labels, by step and micro-batch. A row is a random walk, which can be learnt."""
    generator = torch.Generator().manual_seed(1)
    strides = torch.randint(1, 4, (STEPS, ACCUMULATION, BATCH, LENGTH), generator=generator)
    tokens = strides.cumsum(-1) % 128
    labels = tokens.clone()
    labels[..., 0] = -100  # Nothing predicts it, but Trainer would count it in the mean.
    return tokens, labels


class Recorder(transformers.TrainerCallback):
    def __init__(self, file: Path) -> None:
        self._file = file
        self.trainer: Any = None
        self._row: dict[str, Any] = {"step": 0, "losses": []}

    def see_loss(self, loss: torch.Tensor) -> None:
        self._row["losses"].append(loss.item())
        loss.register_hook(lambda gradient: self._row["scales"].append(gradient.item()))

    def inject(self, module: Any, inputs: Any, output: torch.Tensor) -> None:
        """Only this module's gradient overflows, and it is among the last of the pass."""
        if output.requires_grad and OVERFLOWS.get(self._row["step"]) == len(self._row["losses"]):
            output.register_hook(lambda gradient: gradient * 2.0**40)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Not the rate in the log: DeepSpeed has moved the schedule on before Trainer reads that.
        rate = float(self.trainer.optimizer.param_groups[0]["lr"])
        self._row = {"step": state.global_step + 1, "rate": rate, "losses": [], "scales": []}

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            row = self._row | {
                "skipped": bool(self.trainer.accelerator.optimizer_step_was_skipped),
                "is_deepspeed": self.trainer.is_deepspeed_enabled,
                "has_imported_deepspeed": "deepspeed" in sys.modules,
                "log": kwargs["logs"],
            }
            with self._file.open("a") as stream:
                print(json.dumps(row), file=stream)


def main() -> None:
    config, directory, max_norm = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
    recorder = Recorder(directory / "steps.jsonl")

    class Trainer(transformers.Trainer):
        def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
            loss: Any = super().compute_loss(*args, **kwargs)
            recorder.see_loss(loss)
            return loss

        def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
            return torch.utils.data.SequentialSampler(rows)

    # Before the arguments, after which ZeRO-3 would draw other weights.
    model = make_model()
    model.transformer.wpe.register_forward_hook(recorder.inject)
    tokens, labels = (each.view(-1, LENGTH) for each in make_data())
    rows: Any = [{"input_ids": a, "labels": b} for a, b in zip(tokens, labels, strict=True)]
    args = transformers.TrainingArguments(
        str(directory),
        deepspeed=config,
        fp16=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        learning_rate=1e-3,
        warmup_steps=10,
        weight_decay=WEIGHT_DECAY,
        max_grad_norm=max_norm,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    recorder.trainer = Trainer(model, args, train_dataset=rows, callbacks=[recorder])
    recorder.trainer.train()


if __name__ == "__main__":
    main()
