"""A model directory without weights, and data files, so that nothing has to be downloaded."""

import json
import random
import wave
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from .shapes import SHAPES

_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_FIRST_WORD = 8
_WORD_COUNT = 200
_SAMPLE_RATE = 16000


def config_of(shape: str) -> Any:
    arguments: dict[str, Any] = {"dtype": "float32", **SHAPES[shape], **_IDS}
    return transformers.AutoConfig.for_model(**arguments)


def write_tokenizer(directory: Path, size: int) -> None:
    """One token to a word: w8, w9 and so on."""
    names = [*_SPECIAL.values(), *(f"w{index}" for index in range(len(_SPECIAL), size))]
    backend = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    inputs = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=inputs, **_SPECIAL
    ).save_pretrained(directory)


def write_model(directory: Path, shape: str) -> None:
    config = config_of(shape)
    generation: Any = transformers.GenerationConfig(
        decoder_start_token_id=SHAPES[shape].get("decoder_start_token_id"), **_IDS
    )
    if config.model_type == "whisper":
        config.begin_suppress_tokens = None
        generation.is_multilingual = True
        generation.lang_to_id = {"<|en|>": 4}
        generation.task_to_id = {"transcribe": 5}
        generation.no_timestamps_token_id = config.vocab_size - 1
        transformers.WhisperFeatureExtractor().save_pretrained(directory)
    config.save_pretrained(directory)
    generation.save_pretrained(directory)
    write_tokenizer(directory, config.vocab_size)


def words(count: int, seed: int) -> str:
    draw = random.Random(seed)
    return " ".join(f"w{_FIRST_WORD + draw.randrange(_WORD_COUNT)}" for _ in range(count))


def write_noise(path: Path, seconds: float, seed: int) -> str:
    with wave.open(str(path), "wb") as clip:
        clip.setparams((1, 2, _SAMPLE_RATE, 0, "NONE", ""))
        clip.writeframes(random.Random(seed).randbytes(2 * int(seconds * _SAMPLE_RATE)))
    return str(path)


def write_lines(path: Path, rows: Iterable[object]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def rows(job: str, directory: Path, count: int, length: int) -> list[dict[str, str]]:
    """`length` is the tokens in a row's longest sequence."""
    make: dict[str, Callable[[int], dict[str, str]]] = {
        "whisper": lambda seed: {
            "audio": write_noise(directory / f"{seed}.wav", 30, seed),
            "text": words(length - 2, seed),
        },
        "glm": lambda seed: {"prompt": words(length, seed), "response": words(length, ~seed)},
        "flan_t5": lambda seed: {"input": words(length, seed), "target": words(length // 4, ~seed)},
    }
    return [make[job](seed) for seed in range(count)]
