"""Safetensors files, streamed. The library itself needs every tensor in memory, or mapped."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastoffload._files import jobs, manifest
from fastoffload._files.files import InputFile, OutputFile, damaged, writing
from fastoffload._files.sources import Read, Source, copy
from fastoffload._planning.layout import ALIGNMENT

_METADATA = "__metadata__"
_LENGTH_NBYTES = 8
_LARGEST_HEADER_NBYTES = 100_000_000  # As the library's.
_MOST_DIMENSIONS = 64
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class _Span(NamedTuple):
    """The part of a tensor that lies in one block of the file."""

    read: Read
    dtype: torch.dtype
    first: int
    nbytes: int


def _header(sources: Mapping[str, Source], metadata: Mapping[str, str] | None) -> bytes:
    fields: dict[str, object] = {} if metadata is None else {_METADATA: dict(metadata)}
    end = 0
    for name, source in sources.items():
        start, end = end, end + source.nbytes
        dtype = DTYPE_NAMES[source.dtype]
        fields[name] = {"dtype": dtype, "shape": list(source.shape), "data_offsets": [start, end]}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_NBYTES + len(text)) % ALIGNMENT)
    return len(text).to_bytes(_LENGTH_NBYTES, "little") + text


def _blocks(sources: Sequence[Source]) -> Iterator[list[_Span]]:
    spans: list[_Span] = []
    room = manifest.BLOCK_NBYTES
    for source in sources:
        read, done = source.open(), 0
        while done < source.nbytes:
            nbytes = min(room, source.nbytes - done)
            spans.append(_Span(read, source.dtype, done // source.dtype.itemsize, nbytes))
            done, room = done + nbytes, room - nbytes
            if not room:
                yield spans
                spans, room = [], manifest.BLOCK_NBYTES
        del read
    if spans:
        yield spans


def _place(source: Source) -> tuple[bool, int]:
    """The format allows no gaps, so the order is what keeps things aligned.

    Whole pages come first, to be read from swap with no copy. Then the widest elements.
    """
    return source.nbytes % ALIGNMENT != 0, -source.dtype.itemsize


def write(path: Path, sources: Mapping[str, Source], metadata: Mapping[str, str] | None) -> None:
    """`path` appears whole or not at all, and an older file that is mapped stays valid."""
    ordered = {name: sources[name] for name in sorted(sources, key=lambda n: _place(sources[n]))}
    header = torch.frombuffer(bytearray(_header(ordered, metadata)), dtype=torch.uint8)
    head = Source(
        torch.uint8, header.shape, lambda: lambda at, out: copy(out, header[at : at + len(out)])
    )
    nbytes = head.nbytes + sum(source.nbytes for source in ordered.values())
    sums = [0] * manifest.block_count(nbytes)

    def write_block(file: OutputFile, index: int, spans: Sequence[_Span]) -> None:
        buffer, used = jobs.scratch("block", sum(span.nbytes for span in spans)), 0
        for span in spans:
            span.read(span.first, buffer[used : used + span.nbytes].view(span.dtype))
            used += span.nbytes
        sums[index] = manifest.checksum(buffer[:used])
        file.write(index * manifest.BLOCK_NBYTES, buffer)

    unfinished = path.with_name(f"_{path.name}.incomplete")
    try:
        with writing(path):
            file = OutputFile(unfinished, nbytes)
            work = (
                jobs.Job(partial(write_block, file, index, spans), sum(s.nbytes for s in spans))
                for index, spans in enumerate(_blocks([head, *ordered.values()]))
            )
            try:
                jobs.run(work, f"writing {path.name}", nbytes)
                file.finish()
            finally:
                file.close()
            os.replace(unfinished, path)
            manifest.remember(path, sums)
    finally:
        with suppress(OSError):
            unfinished.unlink()


def _is_counts(value: object) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 1 << 62 for n in value)


def is_shape(value: Any) -> bool:
    return _is_counts(value) and len(value) <= _MOST_DIMENSIONS


def _source(file: InputFile, data_start: int, name: str, fields: Any) -> Source:
    if not (
        isinstance(fields, dict)
        and (dtype := _DTYPES.get(str(fields.get("dtype"))))
        and is_shape(shape := fields.get("shape"))
        and _is_counts(offsets := fields.get("data_offsets"))
        and len(fields["data_offsets"]) == 2
    ):
        raise damaged(file.path, f"has no valid description of {name!r}")
    assert shape is not None and offsets is not None
    start, end = (data_start + offset for offset in offsets)
    if end > file.nbytes:
        raise damaged(file.path, f"has {file.nbytes:,} bytes, and {name!r} ends at byte {end:,}")
    if math.prod(shape) * dtype.itemsize != end - start:
        raise damaged(file.path, f"gives {name!r} a shape that {end - start:,} bytes do not fit")

    def read(first: int, out: torch.Tensor) -> None:
        copy(out, file.read(start + first * dtype.itemsize, out.nbytes))

    return Source(dtype, torch.Size(shape), lambda: read)


def _check_tiling(file: InputFile, data_start: int, fields: Mapping[str, Any]) -> None:
    """Each byte belongs to one tensor, or an offset that is wrong would give another's values."""
    end = 0
    for name in sorted(fields, key=lambda name: fields[name]["data_offsets"]):
        start, stop = fields[name]["data_offsets"]
        if start != end:
            raise damaged(file.path, f"has a gap or an overlap before {name!r}")
        end = stop
    if data_start + end != file.nbytes:
        raise damaged(file.path, f"has {file.nbytes - data_start - end:,} bytes beyond its tensors")


def read(path: Path) -> tuple[dict[str, Source], dict[str, str]]:
    """The tensors and the metadata. Only the header is read, and none of it is trusted."""
    file = InputFile(path)
    length = int.from_bytes(file.read_start(min(_LENGTH_NBYTES, file.nbytes)), "little")
    data_start = _LENGTH_NBYTES + length
    if length > _LARGEST_HEADER_NBYTES or data_start > file.nbytes:
        raise damaged(path, f"has {file.nbytes:,} bytes, and claims a header of {length:,}")
    fields = manifest.parse_object(file.read_start(data_start)[_LENGTH_NBYTES:], path)
    metadata = fields.pop(_METADATA, None)
    sources = {name: _source(file, data_start, name, each) for name, each in fields.items()}
    _check_tiling(file, data_start, fields)
    if metadata is None:
        return sources, {}
    if not (isinstance(metadata, dict) and all(isinstance(v, str) for v in metadata.values())):
        raise damaged(path, "has metadata that is not text")
    return sources, metadata
