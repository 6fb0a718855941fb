"""The optimizer's files: a safetensors file from each rank, or the pickle of a stock Trainer."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastoffload._checkpoint import manifest, plain_data, sources, tensor_file
from fastoffload._checkpoint.files import damaged, writing
from fastoffload._checkpoint.sources import Source
from fastoffload._engine import optimizer_state
from fastoffload._engine.loss_scale import LossScale
from fastoffload._engine.masters import LOW_KEYS
from fastoffload._engine.ranks import Ranks

FOLDER = "optimizer"
PICKLE_NAMES = ("optimizer.pt", "optimizer.bin")

_FILE_NAME = re.compile(rf"{FOLDER}/state-\d+-of-(\d+)\.safetensors")
_SEPARATOR = "/"
_LOSS_SCALE = "loss_scale"
_FORGIVEN = "loss_scale_forgiven"


@dataclass(frozen=True, slots=True)
class Saved:
    path: Path  # What to blame.
    groups: list[dict[str, Any]]  # Their "params" are the keys of `arrays`.
    arrays: Mapping[Any, Mapping[str, Source]]  # "step" among them, once there was one.
    loss_scale: LossScale | None

    def low_half(self, name: str, dtype: torch.dtype) -> Source | None:
        return self.arrays.get(name, {}).get(LOW_KEYS.get(dtype, ""))


def scalar(value: float, dtype: torch.dtype) -> Source:
    return sources.from_tensor(torch.tensor(value, dtype=dtype, device="cpu"))


def number(source: Source | None, what: str, path: Path) -> float:
    if source is None or source.count != 1 or source.dtype.is_complex:
        raise damaged(path, f"has no single number for {what}")
    value = float(source.whole().item())
    if not 0 <= value < math.inf:
        raise damaged(path, f"gives {value} for {what}")
    return value


def write(
    directory: Path,
    ranks: Ranks,
    groups: list[dict[str, Any]],
    arrays: Mapping[str, Mapping[str, Source]],
    loss_scale: LossScale | None,
) -> Path:
    """This rank's file. The first also has what all ranks agree on."""
    tensors = {
        f"{name}{_SEPARATOR}{key}": source
        for name, each in arrays.items()
        for key, source in each.items()
    }
    metadata = {"format": "pt", "fastoffload": str(manifest.VERSION)}
    if ranks.rank == 0:
        metadata["param_groups"] = json.dumps(plain_data.encode(groups, "param_groups"))
        if loss_scale:
            tensors[_LOSS_SCALE] = scalar(loss_scale.value, torch.float64)
            tensors[f"{_LOSS_SCALE}_clean_steps"] = scalar(loss_scale.clean_steps, torch.int64)
            if loss_scale.forgiven:
                tensors[_FORGIVEN] = scalar(loss_scale.forgiven, torch.int64)
    path = directory / FOLDER / f"state-{ranks.rank + 1:05}-of-{ranks.size:05}.safetensors"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    tensor_file.write(path, tensors, metadata)
    return path


def remove(directory: Path) -> None:
    """What an earlier save left, perhaps from more ranks."""
    for path in (directory / FOLDER).glob("state-*.safetensors"):
        path.unlink()


def _checked_groups(groups: object, path: Path) -> list[dict[str, Any]]:
    def is_valid(group: object) -> bool:
        params = group.get("params") if isinstance(group, dict) else None
        return isinstance(params, list) and all(isinstance(each, str | int) for each in params)

    if not isinstance(groups, list) or not all(map(is_valid, groups)):
        raise damaged(path, "has no valid parameter groups")
    return groups


def _listed(directory: Path) -> list[Path]:
    matches = [_FILE_NAME.fullmatch(name) for name in sorted(manifest.read(directory))]
    found = [match for match in matches if match]
    if not found or any(int(match[1]) != len(found) for match in found):
        raise damaged(directory / manifest.NAME, "does not list every rank's optimizer state")
    return [directory / match[0] for match in found]


def read_files(paths: Sequence[Path]) -> Saved:
    files = [tensor_file.read(path) for path in paths]
    arrays: defaultdict[str | int, dict[str, Source]] = defaultdict(dict)
    for tensors, _ in files:
        for full_name, source in tensors.items():
            name, _, key = full_name.rpartition(_SEPARATOR)
            arrays[name][key] = source
    path, shared = paths[0], arrays.pop("", {})
    text = f'{{"groups": {files[0][1].get("param_groups", "null")}}}'
    groups = plain_data.decode(manifest.parse_object(text, path)["groups"], path)
    loss_scale = None
    if _LOSS_SCALE in shared:
        keys = _LOSS_SCALE, f"{_LOSS_SCALE}_clean_steps"
        value, clean_steps = (number(shared.get(key), key, path) for key in keys)
        if not value:
            raise damaged(path, "has a loss scale of 0")
        forgiven = number(shared[_FORGIVEN], _FORGIVEN, path) if _FORGIVEN in shared else 0
        loss_scale = LossScale(value, int(clean_steps), int(forgiven))
    return Saved(path.parent, _checked_groups(groups, path), dict(arrays), loss_scale)


def load_pickle(path: Path) -> Mapping[Any, Any]:
    """Mapped, so that it takes no memory, and limited to tensors and plain data."""
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # The unpickler has no one kind.
        cause = str(error).partition("\n")[0]
        raise damaged(path, f"cannot be read by torch.load ({cause})") from error
    if not isinstance(loaded, Mapping):
        raise damaged(path, f"holds a {type(loaded).__name__}, not a state dict")
    return loaded


def _read_pickle(path: Path) -> Saved:
    loaded = load_pickle(path)
    optimizer_state.check_version(loaded)
    try:
        arrays = {
            index: {key: sources.from_tensor(torch.as_tensor(each)) for key, each in state.items()}
            for index, state in loaded["state"].items()
        }
        loss_scale = optimizer_state.saved_loss_scale(loaded)
    except (LookupError, AttributeError, TypeError, RuntimeError) as error:
        raise damaged(path, f"is not the state of an Adam or AdamW ({error!r})") from error
    return Saved(path, _checked_groups(loaded.get("param_groups"), path), arrays, loss_scale)


def exist(directory: Path) -> bool:
    return any((directory / name).exists() for name in (FOLDER, *PICKLE_NAMES))


def read(directory: Path) -> Saved | None:
    """Headers only. None if the checkpoint has just the model."""
    if (directory / FOLDER).is_dir():
        return read_files(_listed(directory))
    paths = (directory / name for name in PICKLE_NAMES)
    return next((_read_pickle(path) for path in paths if path.exists()), None)
