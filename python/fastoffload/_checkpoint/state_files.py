"""The optimizer's files: a safetensors file from each rank, or the pickle of a stock Trainer."""

import json
import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastoffload._files import manifest, paths, plain_data, sources, tensor_file
from fastoffload._files.files import InputFile, damaged, writing
from fastoffload._files.sources import Source
from fastoffload._optim import state as optimizer_state
from fastoffload._optim.loss_scale import LossScale
from fastoffload._ranks.world import Ranks
from fastoffload._store import moments
from fastoffload._store.masters import LOW_KEYS

FOLDER = "optimizer"
PICKLE_NAMES = ("optimizer.pt", "optimizer.bin")

_FILE_NAME = re.compile(rf"{FOLDER}/state-\d+-of-(\d+)\.safetensors")
_SEPARATOR = "/"
_LOSS_SCALE = "loss_scale"
_CLEAN_STEPS = "loss_scale_clean_steps"
_FORGIVEN = "loss_scale_forgiven"
_TILE_ABOVE = "tile_above"
_SHARED_KEYS = {_LOSS_SCALE, _CLEAN_STEPS, _FORGIVEN}
_PARAMETER_KEYS = {"step", *moments.all_keys(), *LOW_KEYS.values()}
_LARGEST_COUNT = 2**53
_LARGEST_SCALE = 2.0**127  # Both it and its inverse must be finite in fp32.


@dataclass(frozen=True, slots=True)
class Saved:
    path: Path  # What to blame.
    groups: list[dict[str, Any]]  # Their "params" are the keys of `arrays`.
    arrays: Mapping[Any, Mapping[str, Source]]  # "step" among them, once there was one.
    loss_scale: LossScale | None
    tile_above: int | str | None = None  # Bytes or "never". None if it was not saved.

    def low_half(self, name: str, dtype: torch.dtype) -> Source | None:
        return self.arrays.get(name, {}).get(LOW_KEYS.get(dtype, ""))


def scalar(value: float, dtype: torch.dtype) -> Source:
    return sources.from_tensor(torch.tensor(value, dtype=dtype, device="cpu"))


def _number(source: Source | None, what: str, path: Path) -> float:
    if source is None or source.count != 1 or source.dtype.is_complex:
        raise damaged(path, f"has no single number for {what}")
    return float(source.whole().item())


def count(source: Source | None, what: str, path: Path) -> int:
    value = _number(source, what, path)
    if not (0 <= value < _LARGEST_COUNT and value.is_integer()):
        raise damaged(path, f"gives {value} for {what}")
    return int(value)


def _loss_scale(shared: Mapping[str, Source], path: Path) -> LossScale | None:
    if not shared:
        return None
    value = _number(shared.get(_LOSS_SCALE), _LOSS_SCALE, path)
    if not 1 / _LARGEST_SCALE <= value <= _LARGEST_SCALE:
        raise damaged(path, f"has a loss scale of {value:g}")
    forgiven = count(shared[_FORGIVEN], _FORGIVEN, path) if _FORGIVEN in shared else 0
    return LossScale(value, count(shared.get(_CLEAN_STEPS), _CLEAN_STEPS, path), forgiven)


def write(
    directory: Path,
    ranks: Ranks,
    groups: list[dict[str, Any]],
    arrays: Mapping[str, Mapping[str, Source]],
    loss_scale: LossScale | None,
    tile_above: int | str | None = None,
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
        if tile_above is not None:
            metadata[_TILE_ABOVE] = str(tile_above)
        if loss_scale:
            tensors[_LOSS_SCALE] = scalar(loss_scale.value, torch.float64)
            tensors[_CLEAN_STEPS] = scalar(loss_scale.clean_steps, torch.int64)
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


def _is_number(value: object, least: float = -math.inf, below: float = math.inf) -> bool:
    if isinstance(value, torch.Tensor) and is_dense(value) and value.numel() == 1:
        value = value.item()
    return isinstance(value, int | float) and abs(value) < 1e300 and least <= value < below


def _is_valid_setting(key: object, value: object, *, is_adafactor: bool) -> bool:
    """Those that a step or a scheduler computes with. Any other is the user's own."""
    if key in ("lr", "initial_lr", "weight_decay"):
        return _is_number(value) or (is_adafactor and value is None)
    if key == "eps" and is_adafactor:
        pair = value if isinstance(value, list | tuple) else ()
        return len(pair) == 2 and all(eps is None or _is_number(eps, 0) for eps in pair)
    if key == "eps":
        return _is_number(value, 0)
    if key == "betas":
        betas = value if isinstance(value, list | tuple) else ()
        return len(betas) == 2 and all(_is_number(beta, 0, 1) for beta in betas)
    if key in ("amsgrad", "differentiable", "maximize", "decoupled_weight_decay"):
        return isinstance(value, int | None)
    return True


def _checked_groups(groups: object, path: Path) -> list[dict[str, Any]]:
    def is_valid(group: object) -> bool:
        params = group.get("params") if isinstance(group, dict) else None
        return isinstance(params, list) and {type(each) for each in params} in ({str}, {int}, set())

    if not isinstance(groups, list) or not all(map(is_valid, groups)):
        raise damaged(path, "has no valid parameter groups")
    for group in groups:
        is_adafactor = "clip_threshold" in group or "beta2_decay" in group
        for key, value in group.items():
            if not _is_valid_setting(key, value, is_adafactor=is_adafactor):
                raise damaged(path, f"has {key}={reprlib.repr(value)}, which a step cannot use")
    return groups


def _listed(directory: Path) -> list[Path]:
    matches = [_FILE_NAME.fullmatch(name) for name in sorted(manifest.read(directory))]
    found = [match for match in matches if match]
    if not found or any(int(match[1]) != len(found) for match in found):
        raise damaged(directory / manifest.NAME, "does not list every rank's optimizer state")
    return [directory / match[0] for match in found]


def read_files(parts: Sequence[Path]) -> Saved:
    files = [tensor_file.read(path) for path in parts]
    arrays: defaultdict[str | int, dict[str, Source]] = defaultdict(dict)
    for path, (tensors, _) in zip(parts, files, strict=True):
        for full_name, source in tensors.items():
            name, _, key = full_name.rpartition(_SEPARATOR)
            if key not in (_PARAMETER_KEYS if name else _SHARED_KEYS) or key in arrays[name]:
                raise damaged(path, f"has {full_name!r}, which is unknown or saved twice")
            arrays[name][key] = source
    path, shared = parts[0], arrays.pop("", {})
    text = f'{{"groups": {files[0][1].get("param_groups", "null")}}}'
    groups = plain_data.decode(manifest.parse_object(text, path)["groups"], path)
    loss_scale = _loss_scale(shared, path)
    tile_above = files[0][1].get(_TILE_ABOVE)
    if tile_above is not None and not re.fullmatch("[0-9]{1,99}|never", tile_above):
        raise damaged(path, f"gives {reprlib.repr(tile_above)} for {_TILE_ABOVE}")
    above = int(tile_above) if tile_above and tile_above.isdigit() else tile_above
    return Saved(path.parent, _checked_groups(groups, path), dict(arrays), loss_scale, above)


def is_dense(tensor: torch.Tensor) -> bool:
    """A pickle may also hold one that is sparse, quantised, nested, or has no data."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_plain and tensor.is_cpu and tensor.dtype in tensor_file.DTYPE_NAMES


def pickled_source(value: Any, what: object, path: Path) -> Source:
    if isinstance(value, int | float) and _is_number(value):
        return scalar(float(value), torch.float64)
    if not (isinstance(value, torch.Tensor) and is_dense(value)):
        raise damaged(path, f"has no ordinary tensor for {what}")
    return sources.from_tensor(value)


def load_pickle(path: Path) -> Mapping[Any, Any]:
    """Mapped, so that it takes no memory, and limited to tensors and plain data."""
    InputFile(path).close()  # torch would wait for ever on a pipe.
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
    try:
        optimizer_state.check_version(loaded)
        arrays = {
            index: {key: pickled_source(each, key, path) for key, each in state.items()}
            for index, state in loaded["state"].items()
        }
        shared = {}
        if saved := optimizer_state.saved_loss_scale(loaded):
            values = {
                _LOSS_SCALE: saved.value,
                _CLEAN_STEPS: saved.clean_steps,
                _FORGIVEN: saved.forgiven,
            }
            shared = {key: pickled_source(value, key, path) for key, value in values.items()}
    except (LookupError, AttributeError, TypeError, RuntimeError) as error:
        raise damaged(path, f"is not the state of an Adam or AdamW ({error!r})") from error
    groups = _checked_groups(loaded.get("param_groups"), path)
    return Saved(path, groups, arrays, _loss_scale(shared, path))


def exist(directory: Path) -> bool:
    return any(paths.exists(directory / name) for name in (FOLDER, *PICKLE_NAMES))


def read(directory: Path) -> Saved | None:
    """Headers only. None if the checkpoint has just the model."""
    if paths.exists(directory / FOLDER):
        return read_files(_listed(directory))
    pickles = (directory / name for name in PICKLE_NAMES)
    return next((_read_pickle(path) for path in pickles if paths.exists(path)), None)
