"""Real text that needs no download: the source of Python's library, torch and sympy."""

import importlib.util
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer

# Longer files are mostly generated tables, and one would be a large part of the held-out text.
_MOST_CHARACTERS = 60_000
_TOKENIZER_CHARACTERS = 2_000_000
_HELD_OUT_TOKENS_PER_FILE = 1024
_FILES_AT_ONCE = 128


def new_tokenizer(vocabulary: int) -> ByteLevelBPETokenizer:
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(_sample(_texts()), vocabulary, show_progress=False)
    return tokenizer


def sequences(
    train_count: int, held_out_count: int, length: int, tokenizer: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """No sequence to train on overlaps another, and the held-out ones come from other files."""
    texts = _texts()

    def take(count: int, most_per_file: int | None) -> torch.Tensor:
        tokens: list[int] = []
        while len(tokens) < count * length:
            files = [text for _, text in zip(range(_FILES_AT_ONCE), texts, strict=False)]
            if not files:
                raise SystemExit(
                    f"This Python's source has too few tokens for {count * length:,}. "
                    "Lower --steps, --batch or --sequence."
                )
            for encoding in tokenizer.encode_batch(files):
                tokens += encoding.ids[:most_per_file]
        return torch.tensor(tokens[: count * length]).view(count, length)

    held_out = take(held_out_count, _HELD_OUT_TOKENS_PER_FILE)
    return take(train_count, None), held_out


def _texts() -> Iterator[str]:
    """Distinct files, in a fixed random order."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in library.rglob("*.py") if "site-packages" not in path.parts]
    for package in ("torch", "sympy"):  # The first requires the second.
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            paths += Path(spec.origin).parent.rglob("*.py")
    paths.sort()
    random.Random(0).shuffle(paths)
    seen = set()
    for path in paths:
        text = path.read_text(encoding="utf-8", errors="replace")[:_MOST_CHARACTERS]
        if text not in seen:
            seen.add(text)
            yield text


def _sample(texts: Iterator[str]) -> Iterator[str]:
    characters = 0
    for text in texts:
        yield text
        if (characters := characters + len(text)) > _TOKENIZER_CHARACTERS:
            return
