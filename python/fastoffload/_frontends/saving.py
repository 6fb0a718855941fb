"""Checkpoints for a loop of your own, and exporting the fp32 master weights."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastoffload._checkpoint import checks, state, state_files, stored, weights
from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._files import manifest, paths, plain_data, sources, staging, tensor_file
from fastoffload._files.files import damaged, reading, writing
from fastoffload._files.sources import Source
from fastoffload._frontends.deepspeed import checkpoints as deepspeed
from fastoffload._planning.arrays import Array
from fastoffload._ranks.world import Ranks
from fastoffload._store.masters import LOW_KEYS
from fastoffload.errors import ConfigError, UnsupportedError

_EXTRA = "extra.json"
_Path = str | os.PathLike[str]


def _model_files(model: nn.Module) -> Any:
    """The glue for a model of transformers or PEFT, and None for any other."""
    if "transformers" not in sys.modules:
        return None
    from fastoffload._frontends import model_files

    return model_files if model_files.is_pretrained(model) else None


def _check_arguments(directory: object, model: object, optimizer: object = None) -> Path:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise ConfigError(f"directory is a {type(directory).__name__}. Give a path first.")
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model is a {type(model).__name__}. Give an nn.Module.")
    if optimizer is not None and not isinstance(optimizer, OffloadOptimizer):
        raise ConfigError(
            f"optimizer is a {type(optimizer).__name__}. Give the one that prepare() returned."
        )
    return Path(directory)


def _check_replaceable(path: Path) -> None:
    with writing(path):
        if paths.is_directory(path):
            is_free = manifest.exists(path) or not os.listdir(path)
        else:
            is_free = not path.exists()
    if not is_free:
        raise ConfigError(
            f"{str(path)!r} exists and is not a checkpoint, and saving would replace it. Name a "
            "new or empty directory."
        )


def _save_model(directory: Path, model: nn.Module, source_of: Any) -> None:
    if glue := _model_files(model):
        with glue.streaming_saves(source_of):
            model.save_pretrained(directory)  # type: ignore[operator]
        return
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor) or value.dtype not in tensor_file.DTYPE_NAMES:
            raise UnsupportedError(
                f"{name} is a {getattr(value, 'dtype', type(value).__name__)}, which safetensors "
                "cannot hold. Make it a tensor of an ordinary dtype."
            )
        first_names.setdefault(id(value), (name, value))
    saved = {name: source_of(tensor) for name, tensor in first_names.values()}
    tensor_file.write(directory / weights.FILE_NAME, saved, {"format": "pt"})


def save_checkpoint(
    directory: _Path,
    model: nn.Module,
    optimizer: OffloadOptimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Save to `directory`, which appears whole or not at all. Every rank calls it.

    Args:
        directory: A new or empty one, or a checkpoint to replace.
        model: One of transformers or PEFT is saved so that its `from_pretrained` opens it.
        optimizer: The one that `prepare` returned, or None to save only the model.
        extra: What else the loop needs to carry on, such as a scheduler's state dict: numbers,
            text, small tensors, and lists, tuples and dicts of them. Rank 0's is saved.
    """
    ranks = Ranks.current()
    with ranks.together():
        path = _check_arguments(directory, model, optimizer)
        _check_replaceable(path)
        encoded = plain_data.encode(dict(extra or {}), "extra")
    with staging.staged(path, ranks, must_be_shared=optimizer is not None) as written:
        if ranks.rank == 0:
            _save_model(written, model, stored.source_of)
            if extra:
                (written / _EXTRA).write_text(json.dumps(encoded) + "\n")
        if optimizer is not None:
            state.save(written, optimizer, ranks)


def _read_extra(path: Path) -> dict[str, Any]:
    extra = plain_data.decode(manifest.read_object(path), path) if paths.exists(path) else {}
    if not isinstance(extra, dict):
        raise damaged(path, f"holds a {type(extra).__name__}, not a dict")
    return extra


def load_checkpoint(
    directory: _Path, model: nn.Module, optimizer: OffloadOptimizer | None = None
) -> dict[str, Any]:
    """Load into a prepared model and, if given, its optimizer. Every rank calls it.

    It takes Trainer's checkpoints too, stock ones included. One that is damaged, or does not fit,
    raises `ConfigError` and changes nothing. Returns what was saved as `extra`.
    """
    ranks = Ranks.current()
    with ranks.together():
        path = _check_arguments(directory, model, optimizer)
    checks.verify(path, ranks, only_weights=optimizer is None)
    with ranks.together(), reading(path):
        saved = None if optimizer is None else state_files.read(path)
        glue = _model_files(model)
        if not glue:
            deepspeed.check_weights(path)
        restores = [
            glue.restore(model, path, saved) if glue else weights.Restore(model, path, [], saved)
        ]
        if optimizer is not None:
            if saved is None:
                raise ConfigError(f"{deepspeed.why_no_state(path)}. Leave out the optimizer.")
            restores.append(state.Restore(optimizer, saved))
        extra = _read_extra(path / _EXTRA)
    with stored.loading_state(optimizer), reading(path):
        for each in restores:
            each.run()
    return extra


def _own_low_halves(model: nn.Module) -> dict[str, dict[str, Source]]:
    params = (param for tensor in model.parameters() if (param := stored.param_of(tensor)))
    return {
        p.name: {LOW_KEYS[p.dtype]: p.source(Array.LOW)}
        for p in params
        if p.saves_low_half and p.is_mine
    }


def _export(directory: Path, model: nn.Module, lows: state_files.Saved) -> None:
    plain = ((name, p) for name, p in model.named_parameters() if not stored.param_of(p))
    names = {(p.data_ptr(), p.shape): name for name, p in plain}

    def source_of(tensor: Tensor) -> Source:
        source = stored.source_of(tensor)
        param = stored.param_of(tensor)
        name = param.name if param else names.get((tensor.data_ptr(), tensor.shape), "")
        # PEFT widens an adapter as it loads it, which can be undone exactly.
        saved_as = next((dtype for dtype in LOW_KEYS if lows.low_half(name, dtype)), source.dtype)
        if saved_as not in LOW_KEYS:
            return source
        source = sources.cast(source, saved_as)
        return sources.cast(weights.with_low_half(source, name, lows), torch.float32)

    _save_model(directory, model, source_of)
    if glue := _model_files(model):
        glue.declare_fp32(directory)


def _holds_exactly(param: Tensor, dtype: torch.dtype) -> bool:
    """Any other fp32 values are not the checkpoint's, or already have their low halves."""
    if param.dtype != torch.float32:
        return param.dtype == dtype
    values = stored.source_of(param).whole()
    return bool(values.to(dtype).float().eq(values).logical_or_(values.isnan()).all())


def _saved_low_halves(checkpoint: Path, model: nn.Module) -> state_files.Saved:
    saved = state_files.read(checkpoint) if manifest.exists(checkpoint) else None
    if saved is None:
        raise ConfigError(
            f"{str(checkpoint)!r} has no {state_files.FOLDER}/ with the low halves. Resume from it "
            "and export the model in training, or name a checkpoint with the optimizer's state."
        )
    params = dict(model.named_parameters())
    for name, arrays in saved.arrays.items():
        for dtype in (dtype for dtype, key in LOW_KEYS.items() if key in arrays):
            if name not in params or not _holds_exactly(params[str(name)], dtype):
                raise ConfigError(
                    f"{str(checkpoint)!r} has the low half of {name} as {dtype}, and the model has "
                    "no such parameter, or other values in it. Load the model from that "
                    "checkpoint, with dtype='auto', or an adapter with PeftModel.from_pretrained()."
                )
    return saved


def export_fp32(directory: _Path, model: nn.Module, *, checkpoint: _Path | None = None) -> None:
    """Save `model` with the fp32 weights that Adam updates. Every rank calls it.

    Args:
        directory: As for `save_checkpoint`.
        model: One that is in training, or one that was just loaded from `checkpoint`.
        checkpoint: Where the low halves are, for a model that is not in training.
    """
    ranks = Ranks.current()
    with ranks.together():
        path = _check_arguments(directory, model)
        _check_replaceable(path)
        if checkpoint is not None and Path(checkpoint).resolve() == path.resolve():
            raise ConfigError(f"The export would replace {str(path)!r}. Name another directory.")
    if checkpoint is not None:
        checks.verify(Path(checkpoint), ranks, only_weights=False)
    through_files = checkpoint is None and ranks.size > 1
    with staging.staged(path, ranks, must_be_shared=through_files) as written:
        own = _own_low_halves(model)
        if through_files:  # Only its owner has a low half, and only one rank writes the weights.
            with ranks.together(), writing(path):
                tensor_path = state_files.write(written.parent, ranks, [], own, None)
            parts = ranks.gather(tensor_path)
        if ranks.rank == 0:
            if checkpoint is not None:
                lows = _saved_low_halves(Path(checkpoint), model)
            elif through_files:
                lows = state_files.read_files(parts)
            else:
                lows = state_files.Saved(path, [], own, None)
            _export(written, model, lows)
