"""Fine-tune one pretrained model with fp32 and with 8-bit moments, and compare held-out loss.

Both runs see the same batches and the same dropout, so the moments are the only difference.
"""

import argparse
import json
import random
from pathlib import Path

import torch
import transformers

import fastoffload
from fastoffload._cli import _corpus

HELD_OUT_SEQUENCES = 32


def held_out_loss(model: torch.nn.Module, sequences: torch.Tensor) -> float:
    model.eval()
    with torch.no_grad():
        losses = [model(batch, labels=batch).loss * len(batch) for batch in sequences.split(4)]
    model.train()
    return float(sum(losses)) / len(sequences)


def fine_tune(
    args: argparse.Namespace, moments: str, train: torch.Tensor, held_out: torch.Tensor
) -> dict[str, list[float]]:
    transformers.set_seed(args.seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    adamw = torch.optim.AdamW(model.parameters(), args.learning_rate)
    _, optimizer = fastoffload.prepare(model, adamw, fastoffload.Config(moments=moments))
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, args.steps // 20, args.steps)
    rows = random.Random(args.seed).choices(range(len(train)), k=args.steps * args.batch)
    curves: dict[str, list[float]] = {"train": [], "held_out": [held_out_loss(model, held_out)]}
    for step, batch in enumerate(train[rows].split(args.batch), start=1):
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        curves["train"].append(loss.item())
        if step % args.every == 0 or step == args.steps:
            curves["held_out"].append(held_out_loss(model, held_out))
            print(f"{moments}, step {step}: held-out loss {curves['held_out'][-1]:.4f}", flush=True)
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--every", type=int, default=100, help="steps between evaluations")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--sequence", type=int, default=96)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, metavar="FILE", help="for every step's loss")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(_corpus.python_reference(), verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // args.sequence * args.sequence].view(-1, args.sequence)
    rows = rows.cuda() if torch.cuda.is_available() else rows
    train, held_out = rows[:-HELD_OUT_SEQUENCES], rows[-HELD_OUT_SEQUENCES:]
    runs = {moments: fine_tune(args, moments, train, held_out) for moments in ("fp32", "8bit")}

    exact, small = runs.values()
    final = small["held_out"][-1] / exact["held_out"][-1] - 1
    spike = max(b / a - 1 for a, b in zip(exact["train"], small["train"], strict=True))
    print(f"Held-out loss before training: {exact['held_out'][0]:.4f}")
    print(f"8 bits against fp32: final held-out loss {final:+.3%}, worst step's loss {spike:+.2%}")
    if args.json:
        args.json.write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
