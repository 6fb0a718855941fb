"""OPT-13B in fp16, at batch 1, with no gradient checkpointing and an evaluation after every step.

    torchrun --nproc-per-node 2 opt.py --train_file train.txt --eval_file eval.txt

Any of Trainer's arguments is a flag, and any of fastoffload's settings a FASTOFFLOAD_* variable.
"""

from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

import fastoffload

fastoffload.enable()

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model", default="facebook/opt-13b")
parser.add_argument("--train_file", required=True, help="plain text")
parser.add_argument("--eval_file", required=True)
parser.add_argument("--length", type=int, default=1024, help="tokens in a sequence")
parser.set_defaults(
    output_dir="opt-finetuned",
    fp16=True,
    learning_rate=1e-5,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    eval_strategy="steps",
    eval_steps=1,
    logging_steps=1,
)
args, job = parser.parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(job.model)
model = AutoModelForCausalLM.from_pretrained(job.model)


def sequences(path):
    tokens = tokenizer(Path(path).read_text(encoding="utf-8"), verbose=False)["input_ids"]
    starts = range(0, len(tokens) - job.length + 1, job.length)
    rows = [tokens[start : start + job.length] for start in starts]
    return [{"input_ids": row, "labels": row} for row in rows]


trainer = Trainer(
    model,
    args,
    train_dataset=sequences(job.train_file),
    eval_dataset=sequences(job.eval_file),
    processing_class=tokenizer,
)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
