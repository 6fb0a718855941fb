"""A tiny model and data for each script of examples/, as the flags that name them."""

import torch
import transformers
from bench.training import inputs

PAIRS = [
    ("The house is small.", "Casa este mică."),
    ("I like green apples.", "Îmi plac merele verzi."),
    ("The train leaves at noon.", "Trenul pleacă la prânz."),
    ("Good morning.", "Bună dimineața."),
]
EACH_STEP = "--eval_strategy steps --eval_steps 1 --save_strategy steps --save_steps 1"


def random_model(directory, shape):
    inputs.write_model(directory, shape)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(directory)
    kind = {"whisper": "SpeechSeq2Seq", "t5": "Seq2SeqLM"}.get(config.model_type, "CausalLM")
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    model.generation_config = transformers.GenerationConfig.from_pretrained(directory)
    model.save_pretrained(directory)
    return directory


def files(directory, rows):
    path = inputs.write_lines(directory / "rows.jsonl", rows)
    return f"--train_file {path} --eval_file {path}"


def opt(directory):
    (text := directory / "text.txt").write_text(inputs.words(64, seed=0))
    model = random_model(directory / "model", "opt-tiny")
    return f"--model {model} --train_file {text} --eval_file {text} --length 16"


def glm(directory):
    model, rows = random_model(directory / "model", "glm-tiny"), inputs.rows("glm", directory, 4, 9)
    return f"--model {model} {files(directory, rows)} {EACH_STEP} --save_total_limit 1"


def whisper(directory, model=None):
    text = PAIRS[0][0] if model else inputs.words(4, seed=0)
    model = model or random_model(directory / "model", "whisper-tiny")
    rows = [{"audio": inputs.write_noise(directory / "clip.wav", 1, seed=0), "text": text}]
    settings = "--warmup_steps 0 --generation_max_length 10 --eval_steps 2 --save_steps 2"
    return f"--model {model} {files(directory, rows)} {settings}"


def translation(directory):
    rows = [{"translation": {"en": en, "ro": ro}} for en, ro in PAIRS]
    data = files(directory, rows).replace("--eval_file", "--validation_file")
    settings = "--do_train --do_eval --predict_with_generate --generation_max_length 8"
    return f"--source_lang en --target_lang ro {data} {settings} --save_strategy no"


def flan_t5(directory, model=None):
    rows = [{"input": f"Translate to Romanian: {en}", "target": ro} for en, ro in PAIRS]
    if not model:
        model = random_model(directory / "model", "flan_t5-tiny")
        rows = inputs.rows("flan_t5", directory, 4, 12)
    return f"--model {model} {files(directory, rows)} --generation_max_length 8 --save_strategy no"
