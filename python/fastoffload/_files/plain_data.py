"""Small Python values as JSON, with the tuples, tensors and keys that JSON alone would change."""

import base64
import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastoffload._files.files import damaged
from fastoffload._files.sources import from_tensor
from fastoffload._files.tensor_file import DTYPE_NAMES, is_shape
from fastoffload.errors import ConfigError


def encode(value: object, where: str) -> Any:
    """Every object in the result has one key, which says what it stands for."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        pairs = value.items()
        return {"dict": [[encode(k, where), encode(v, f"{where}[{k!r}]")] for k, v in pairs]}
    if isinstance(value, torch.Tensor) and value.dtype in DTYPE_NAMES:
        data = from_tensor(value).whole().view(-1).view(torch.uint8).numpy().tobytes()
        text = base64.b64encode(data).decode()
        return {"tensor": [DTYPE_NAMES[value.dtype], list(value.shape), text]}
    raise ConfigError(
        f"{where} is a {type(value).__name__}, which cannot be saved without pickle. Use numbers, "
        "text, tensors, and lists, tuples and dicts of them."
    )


def _tensor(dtype_name: str, shape: list[Any], text: str) -> torch.Tensor:
    dtype = {name: dtype for dtype, name in DTYPE_NAMES.items()}[dtype_name]
    data = np.frombuffer(base64.b64decode(text, validate=True), np.uint8)
    if not is_shape(shape) or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data)} bytes for the shape {reprlib.repr(shape)}")
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = data
    return tensor


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("tuple", list(items))]:
            return tuple(_decode(items))
        case [("tensor", [str(dtype_name), list(shape), str(text)])]:
            return _tensor(dtype_name, shape, text)
        case [("dict", list(pairs))] if all(isinstance(pair, list) for pair in pairs):
            return dict(_decode(pairs))
    raise ValueError(f"{reprlib.repr(value)} is no dict, tuple or tensor")


def decode(value: Any, path: Path) -> Any:
    try:
        return _decode(value)
    except (LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise damaged(path, f"holds a value that cannot be read ({error!r})") from error
