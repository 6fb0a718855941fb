"""From a path, text or a dict to nested blocks, however the file was typed, pasted or saved."""

import base64
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from fastoffload._sizes import MIB
from fastoffload.errors import ConfigError

MOST_NBYTES = MIB
MOST_DEPTH = 32

# Blogs turn a quote after a digit into a prime. The lone surrogates are Windows-1252's bytes
# for the same characters.
_PLAIN = {
    **dict.fromkeys("\u201c\u201d\u201e\u2033\udc93\udc94", '"'),
    **dict.fromkeys("\u2018\u2019\u2032\udc91\udc92", "'"),
    **dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000\udca0", " "),
    **dict.fromkeys("\u200b\u2060\ufeff", ""),
    "\u2212": "-",
}
_STRING_OR_ODD = re.compile(
    rf'(?<![\\\w])"(?:\\.|[^"\\\n])*"(?=\s*(?:[,:}}\]#]|/[/*]|$))|[{"".join(_PLAIN)}]', re.MULTILINE
)
_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
_BARE_WORD = re.compile(r"[\w.+-]+(?=[ \t]*(?:[,}\]#]|/[/*]|$))", re.MULTILINE)
_LITERALS = {"true": True, "false": False, "null": None, "none": None}
_TOO_DEEP = f"is nested more than {MOST_DEPTH} levels deep. Give a DeepSpeed configuration"


class Block(dict[str, Any]):
    """An object that knows the line of each of its values."""

    lines: dict[str, int]


def as_number(text: str) -> int | float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


class _Parser:
    """hjson's, with hooks that count lines and levels."""

    def __init__(self, text: str, label: str) -> None:
        import hjson  # Only now: enable() imports this module, and most scripts have no file.

        self._hjson = hjson.decoder
        text = _FENCE.sub("", re.sub(r"\r\n?", "\n", text))
        self._text = _STRING_OR_ODD.sub(lambda found: _PLAIN.get(found[0], found[0]), text)
        self._label = label
        self._depth = 0
        self._position, self._line = 0, 1

    def parse(self) -> Any:
        reader = self._hjson.HjsonDecoder()
        reader.parse_object, reader.parse_array = self._object, self._array
        reader.parse_tfnns = self._bare
        reader.scan_once, reader.scan_object_once = self._hjson.make_scanner(reader)
        try:
            return reader.decode(self._text)
        except self._hjson.HjsonDecodeError as error:
            line, cause = error.lineno, error.msg.removesuffix(" at").replace(" %r", "")
            if error.pos >= len(self._text):
                cause = "the text ends before its brackets are closed"
        except IndexError:
            line, cause = self._text.count("\n") + 1, "the text ends inside a comment or a string"
        raise ConfigError(f"{self._label}, line {line}: {cause}. Correct the syntax there.")

    def _line_at(self, position: int) -> int:
        self._line += self._text.count("\n", self._position, position)
        self._position = position
        return self._line

    def _nested(self, parse: Callable[..., Any], *args: Any) -> Any:
        self._depth += 1
        if self._depth > MOST_DEPTH:
            raise ConfigError(f"{self._label} {_TOO_DEEP}.")
        result = parse(*args)
        self._depth -= 1
        return result

    def _array(self, *args: Any) -> Any:
        return self._nested(self._hjson.JSONArray, *args)

    def _object(self, state: Any, encoding: str, strict: bool, scan: Any, *rest: Any) -> Any:
        lines: list[int] = []

        def scan_value(text: str, position: int) -> Any:
            lines.append(self._line_at(position))
            return scan(text, position)

        def build(pairs: list[tuple[str, Any]]) -> Block:
            block = Block(pairs)
            block.lines = {}
            for (key, _), line in zip(pairs, lines, strict=True):
                if key in block.lines and not is_comment(key):
                    raise ConfigError(
                        f"{self._label}, line {line}: {key!r} was already given on line "
                        f"{block.lines[key]}. Keep one of the two."
                    )
                block.lines[key] = line
            return block

        hooks = None, build, *rest[2:]
        return self._nested(self._hjson.JSONObject, state, encoding, strict, scan_value, *hooks)

    def _bare(self, reader: Any, text: str, position: int) -> tuple[Any, int]:
        """To hjson `True,` is text to the end of the line, along with any key that follows it."""
        if found := _BARE_WORD.match(text, position):
            word, number = found[0], as_number(found[0])
            return _LITERALS.get(word.lower(), word if number is None else number), found.end()
        value, end = self._hjson.scantfnns(reader, text, position)
        if isinstance(value, str) and re.search(r"""["'{}\[\],:]""", value):
            raise self._hjson.HjsonDecodeError("a comma or a quote is missing", text, position)
        return value, end


def is_comment(key: str) -> bool:
    """JSON has no comments, so people write them as keys."""
    return key.startswith(("_", "#", "//")) or key.lower() in ("comment", "comments")


def _check_depth(value: object, label: str, depth: int = 1) -> None:
    if isinstance(value, Mapping | list | tuple):
        if depth > MOST_DEPTH:
            raise ConfigError(f"{label} {_TOO_DEEP}.")
        for each in value.values() if isinstance(value, Mapping) else value:
            _check_depth(each, label, depth + 1)


def _inline(source: str) -> bytes | None:
    """The configuration itself, as text or in base64, where a path is expected."""
    if source.lstrip().startswith("{"):
        return source.encode(errors="replace")
    try:
        decoded = base64.b64decode(source, altchars=b"-_", validate=True)
    except ValueError:
        return None
    return decoded if decoded.lstrip().startswith(b"{") else None


def _bytes_of(source: str) -> tuple[bytes, str]:
    try:
        with open(os.path.expanduser(source), "rb") as file:
            return file.read(MOST_NBYTES + 1), source
    except (OSError, ValueError) as error:
        if (data := _inline(source)) is not None:
            return data, "the deepspeed text"
        raise ConfigError(
            f"deepspeed={source!r} cannot be read ({getattr(error, 'strerror', error)}). Give the "
            f"path of a DeepSpeed configuration file; a relative one starts at {os.getcwd()}."
        ) from None


def load(source: object) -> tuple[Mapping[str, Any], str]:
    """The outermost block, and what messages call it."""
    if isinstance(source, Mapping):
        _check_depth(source, "the deepspeed dict")
        return source, "the deepspeed dict"
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"deepspeed={source!r} is not a configuration. Give a path or a dict.")
    data, label = _bytes_of(os.fsdecode(source))
    if len(data) > MOST_NBYTES:
        raise ConfigError(f"{label} is larger than 1 MiB. Give a DeepSpeed configuration.")
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeError as error:
        raise ConfigError(f"{label} is not text ({error}). Save it as UTF-8.") from None
    root = _Parser(text, label).parse()
    if not isinstance(root, Block) or not root:
        raise ConfigError(f'{label} holds no settings. Give a JSON object, as {{"bf16": ...}}.')
    return root, label
