"""GLM-4-9B in fp16 under a Trainer subclass, saving and evaluating every 20 steps.

    python glm.py --train_file train.jsonl --eval_file eval.jsonl

That uses one GPU, and `torchrun --nproc-per-node 2 glm.py ...` two. Each line is
{"prompt": "...", "response": "..."}.
Any of Trainer's arguments is a flag, and any of fastoffload's settings a FASTOFFLOAD_* variable.
"""

import json
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

import fastoffload

fastoffload.enable()

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model", default="zai-org/glm-4-9b-hf")
parser.add_argument("--train_file", required=True)
parser.add_argument("--eval_file", required=True)
parser.add_argument("--length", type=int, default=512, help="the most tokens in a row")
parser.set_defaults(
    output_dir="glm-finetuned",
    fp16=True,
    learning_rate=5e-6,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    eval_strategy="steps",
    eval_steps=20,
    save_steps=20,
    logging_steps=5,
    save_total_limit=2,
    load_best_model_at_end=True,
)
args, job = parser.parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="right")
model = AutoModelForCausalLM.from_pretrained(job.model)


class SmoothedTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        logits, labels = outputs.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
        loss = torch.nn.functional.cross_entropy(logits.float(), labels, label_smoothing=0.1)
        return (loss, outputs) if return_outputs else loss


def encode(row):
    prompt = tokenizer(row["prompt"])["input_ids"][: job.length // 2]
    response = tokenizer(row["response"], add_special_tokens=False)["input_ids"]
    response = [*response, tokenizer.eos_token_id][: job.length - len(prompt)]
    return {"input_ids": prompt + response, "labels": [-100] * len(prompt) + response}


def read_rows(path):
    lines = Path(path).read_text(encoding="utf-8").splitlines()
    return [encode(json.loads(line)) for line in lines]


trainer = SmoothedTrainer(
    model,
    args,
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    train_dataset=read_rows(job.train_file),
    eval_dataset=read_rows(job.eval_file),
    processing_class=tokenizer,
)
trainer.model_accepts_loss_kwargs = False  # The loss above is a mean over its own batch.
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
