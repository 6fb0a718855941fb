"""Translation with t5-small, with every setting from the command line.

    torchrun --nproc-per-node 4 translation.py --fp16 --do_train --do_eval --output_dir out \\
        --source_lang en --target_lang ro --source_prefix "translate English to Romanian: " \\
        --train_file train.jsonl --validation_file eval.jsonl --predict_with_generate

Each line is {"translation": {"en": "...", "ro": "..."}}.
Any of Trainer's arguments is a flag, and any of fastoffload's settings a FASTOFFLOAD_* variable.
"""

import json
from dataclasses import dataclass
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


@dataclass
class Job:
    source_lang: str
    target_lang: str
    train_file: str
    validation_file: str
    model_name_or_path: str = "google-t5/t5-small"
    source_prefix: str = ""
    max_length: int = 128


job, args = HfArgumentParser((Job, Seq2SeqTrainingArguments)).parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(job.model_name_or_path)
model = AutoModelForSeq2SeqLM.from_pretrained(job.model_name_or_path)


def encode(pair):
    source, target = job.source_prefix + pair[job.source_lang], pair[job.target_lang]
    return tokenizer(source, text_target=target, max_length=job.max_length, truncation=True)


def read_rows(path):
    lines = Path(path).read_text(encoding="utf-8").splitlines()
    return [encode(json.loads(line)["translation"]) for line in lines]


trainer = Seq2SeqTrainer(
    model,
    args,
    data_collator=DataCollatorForSeq2Seq(tokenizer, model),
    train_dataset=read_rows(job.train_file),
    eval_dataset=read_rows(job.validation_file),
    processing_class=tokenizer,
)
if args.do_train:
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()
if args.do_eval:
    output = trainer.predict(trainer.eval_dataset, metric_key_prefix="eval")
    trainer.save_metrics("eval", output.metrics)
    if args.predict_with_generate and args.should_save:
        ids = np.where(output.predictions == -100, tokenizer.pad_token_id, output.predictions)
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        Path(args.output_dir, "translations.txt").write_text("\n".join(texts), encoding="utf-8")
