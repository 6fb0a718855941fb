"""Whisper large-v2 in fp16 at batch 16, keeping the checkpoint with the best word error rate.

    torchrun --nproc-per-node 2 whisper.py --train_file train.jsonl --eval_file eval.jsonl

Each line is {"audio": "clip.wav", "text": "..."}, and each clip is 16-bit mono at 16 kHz.
Any of Trainer's arguments is a flag, and any of fastoffload's settings a FASTOFFLOAD_* variable.
"""

import json
import wave
from pathlib import Path

import numpy as np
from transformers import (
    AutoFeatureExtractor,
    AutoTokenizer,
    HfArgumentParser,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    WhisperForConditionalGeneration,
)

import fastoffload

fastoffload.enable()

parser = HfArgumentParser(Seq2SeqTrainingArguments)
parser.add_argument("--model", default="openai/whisper-large-v2")
parser.add_argument("--language", default="english")
parser.add_argument("--train_file", required=True)
parser.add_argument("--eval_file", required=True)
parser.set_defaults(
    output_dir="whisper-finetuned",
    fp16=True,
    learning_rate=1e-5,
    warmup_steps=500,
    per_device_train_batch_size=16,
    per_device_eval_batch_size=8,
    gradient_checkpointing=True,
    predict_with_generate=True,
    generation_max_length=225,
    eval_strategy="steps",
    eval_steps=1000,
    save_steps=1000,
    logging_steps=25,
    load_best_model_at_end=True,
    metric_for_best_model="wer",
    greater_is_better=False,
    remove_unused_columns=False,
    average_tokens_across_devices=False,  # Whisper takes its own mean over each batch.
    report_to="tensorboard",
)
args, job = parser.parse_args_into_dataclasses()

extractor = AutoFeatureExtractor.from_pretrained(job.model)
tokenizer = AutoTokenizer.from_pretrained(job.model, language=job.language, task="transcribe")
model = WhisperForConditionalGeneration.from_pretrained(job.model)
model.generation_config.language = job.language
model.generation_config.task = "transcribe"
model.generation_config.forced_decoder_ids = None


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def read_audio(path):
    with wave.open(path) as clip:
        if (clip.getsampwidth(), clip.getnchannels(), clip.getframerate()) != (2, 1, 16000):
            raise ValueError(f"{path} is not 16-bit mono at 16 kHz. Convert it.")
        return np.frombuffer(clip.readframes(clip.getnframes()), np.int16) / 32768


def collate(rows):
    audio = [read_audio(row["audio"]) for row in rows]
    features = extractor(audio, sampling_rate=16000, return_tensors="pt").input_features
    text = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)
    return {"input_features": features, "labels": labels[:, 1:]}  # The model adds the first.


def edit_distance(heard, said):
    row = list(range(len(said) + 1))
    for i, word in enumerate(heard, 1):
        above, row = row, [i]
        for j, other in enumerate(said):
            row.append(min(row[j] + 1, above[j + 1] + 1, above[j] + (word != other)))
    return row[-1]


def words(ids):
    ids = np.where(ids == -100, tokenizer.pad_token_id, ids)
    return [text.split() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]


def word_error_rate(output):
    heard, said = words(output.predictions), words(output.label_ids)
    return {"wer": 100 * sum(map(edit_distance, heard, said)) / sum(map(len, said))}


trainer = Seq2SeqTrainer(
    model,
    args,
    data_collator=collate,
    train_dataset=read_rows(job.train_file),
    eval_dataset=read_rows(job.eval_file),
    processing_class=extractor,
    compute_metrics=word_error_rate,
)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
if args.should_save:
    tokenizer.save_pretrained(args.output_dir)
