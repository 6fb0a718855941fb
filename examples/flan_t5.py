"""flan-t5-xxl in bf16, at 4 x 512 tokens with gradient checkpointing, evaluated by generation.

    python flan_t5.py --train_file train.jsonl --eval_file eval.jsonl

Each line is {"input": "...", "target": "..."}. On a GPU without bf16, add `--bf16 false --fp16`.
Any of Trainer's arguments is a flag, and any of fastoffload's settings a FASTOFFLOAD_* variable.
"""

import json
from pathlib import Path

import numpy as np
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

import fastoffload

fastoffload.enable()

parser = HfArgumentParser(Seq2SeqTrainingArguments)
parser.add_argument("--model", default="google/flan-t5-xxl")
parser.add_argument("--train_file", required=True)
parser.add_argument("--eval_file", required=True)
parser.add_argument("--length", type=int, default=512, help="the most tokens in a text")
parser.set_defaults(
    output_dir="flan-t5-finetuned",
    bf16=True,
    learning_rate=1e-4,
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    gradient_checkpointing=True,
    predict_with_generate=True,
    generation_max_length=128,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=2,
    logging_steps=10,
)
args, job = parser.parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(job.model)
model = AutoModelForSeq2SeqLM.from_pretrained(job.model)


def read_rows(path):
    rows = map(json.loads, Path(path).read_text(encoding="utf-8").splitlines())
    limit = {"max_length": job.length, "truncation": True}
    return [tokenizer(row["input"], text_target=row["target"], **limit) for row in rows]


def texts(ids):
    ids = np.where(ids == -100, tokenizer.pad_token_id, ids)
    return np.array(tokenizer.batch_decode(ids, skip_special_tokens=True))


def exact_match(output):
    return {"exact_match": np.mean(texts(output.predictions) == texts(output.label_ids))}


trainer = Seq2SeqTrainer(
    model,
    args,
    data_collator=DataCollatorForSeq2Seq(tokenizer, model),
    train_dataset=read_rows(job.train_file),
    eval_dataset=read_rows(job.eval_file),
    processing_class=tokenizer,
    compute_metrics=exact_match,
)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
