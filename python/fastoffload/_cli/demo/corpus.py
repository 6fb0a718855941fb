"""The demo's text, cut into sequences to train on and sequences to hold out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastoffload.errors import ConfigError

MOST_HELD_OUT_SEQUENCES = 8
RULE = re.compile(r"[-=*~]{4}")


@dataclass(frozen=True, kw_only=True, slots=True)
class Split:
    """Token sequences of one length. No token of the text is in both parts."""

    train: list[list[int]]
    held_out: list[list[int]]


def python_reference() -> str:
    """The prose of the language reference that ``help()`` shows, which ships with Python."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError(
            "this Python was installed without pydoc_data, the demo's text. Pass --data FILE."
        ) from None
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    # Indentation and the borders of tables would be a large share of the tokens, and teach nothing.
    prose = (" ".join(paragraph.split()) for paragraph in paragraphs if not RULE.search(paragraph))
    # Topics quote each other, and a repeated paragraph would leak into the held-out part.
    return "\n".join(dict.fromkeys(prose))


def read_text(path: Path, most_characters: int) -> str:
    """The start of a UTF-8 file, so that a huge corpus costs no more than the demo can use."""
    name = f"--data {str(path)!r}"
    convert = "Pass plain text, converted if need be with `iconv -f ITS_ENCODING -t UTF-8`."
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most_characters)
    except OSError as error:
        raise ConfigError(
            f"{name} cannot be read: {error.strerror}. Pass the path of a text file."
        ) from None
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{name} is not UTF-8: it has the byte {error.object[error.start]:#04x}. {convert}"
        ) from None
    if "\0" in text:
        raise ConfigError(f"{name} has NUL bytes, so it is binary or UTF-16. {convert}")
    if not text.strip():
        raise ConfigError(f"{name} is empty. Pass a file with a few pages of text.")
    return text


def split_tokens(tokens: Sequence[int], length: int) -> Split:
    """Cut ``tokens`` into sequences of ``length``, holding out a sample of the last tenth."""
    starts = range(0, len(tokens) - length + 1, length)
    sequences = [list(tokens[start : start + length]) for start in starts]
    if len(sequences) < 2:
        raise ConfigError(
            f"the text has {len(tokens)} tokens, but one sequence to train on and one to hold out "
            f"take {2 * length}. Pass a longer --data file or a smaller --sequence-length."
        )
    cut = len(sequences) - max(1, len(sequences) // 10)
    tail = sequences[cut:]
    stride = max(1, len(tail) // MOST_HELD_OUT_SEQUENCES)
    return Split(train=sequences[:cut], held_out=tail[::stride][:MOST_HELD_OUT_SEQUENCES])
