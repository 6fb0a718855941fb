"""Loading a checkpoint's weights into a model that exists, straight to where each one lives."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fastoffload._checkpoint import filling, stored
from fastoffload._checkpoint.state_files import Saved, load_pickle, pickled_source
from fastoffload._checkpoint.stored import Param
from fastoffload._files import jobs, manifest, paths, sources, tensor_file
from fastoffload._files.files import damaged, inside
from fastoffload._files.layout import Convert, Layout
from fastoffload._files.sources import Source
from fastoffload._planning.arrays import Array
from fastoffload.errors import ConfigError

FILE_NAME = "model.safetensors"
_FILE_NAMES = (FILE_NAME, "pytorch_model.bin")
_NAMES_SHOWN = 3


def files(directory: Path, names: Sequence[str] = _FILE_NAMES) -> list[Path]:
    """One, or the shards that an index lists. Empty if there is none."""
    for name in names:
        if paths.exists(directory / name):
            return [directory / name]
        if paths.exists(index := directory / f"{name}.index.json"):
            shards = manifest.read_object(index).get("weight_map")
            if not isinstance(shards, dict):
                raise damaged(index, "has no weight_map")
            return sorted({inside(directory, shard, index) for shard in shards.values()})
    return []


def read(shards: Sequence[Path]) -> dict[str, Source]:
    found: dict[str, Source] = {}
    for path in shards:
        if path.suffix == ".safetensors":
            found |= tensor_file.read(path)[0]
        else:
            loaded = ((str(n), t) for n, t in load_pickle(path).items() if isinstance(t, Tensor))
            found |= {name: pickled_source(tensor, name, path) for name, tensor in loaded}
    return found


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def with_low_half(weight: Source, name: str, state: Saved | None) -> Source:
    """The master weight, if `state` has the rest of it."""
    low = state and state.low_half(name, weight.dtype)
    if not (state and low):
        return weight
    if (low.dtype, low.shape) != (torch.int16, weight.shape):
        raise damaged(state.path, f"has a low half that does not fit {name}")
    return sources.master(weight, low)


class Restore:
    """Making one checks that the files fit the model, and changes nothing.

    `converts` are the ways in which the model may have been saved, the likeliest first. `state`
    keeps the precision of master weights that were saved in another dtype.
    """

    def __init__(
        self, model: nn.Module, directory: Path, converts: Sequence[Convert], state: Saved | None
    ) -> None:
        self._model = model
        if not (shards := files(directory)):
            raise ConfigError(
                f"{str(directory)!r} has no {FILE_NAME}, or other weights. Name a checkpoint's "
                "own directory, such as output_dir/checkpoint-500."
            )
        saved = read(shards)
        everything = model.state_dict(keep_vars=True)
        self._tensors = {name: t for name, t in everything.items() if isinstance(t, Tensor)}
        own = {name: stored.source_of(tensor) for name, tensor in self._tensors.items()}
        layouts = (Layout(convert, own) for convert in (*converts, lambda same: same))
        layout = max(layouts, key=lambda each: sum(each.is_in(name, saved) for name in own))
        # By tensor, since a tied one has several names and is saved under one.
        found = {id(t): name for name, t in self._tensors.items() if layout.is_in(name, saved)}
        self._check(directory, layout, saved, [n for n in own if id(self._tensors[n]) not in found])

        self._on_engine: dict[Param, Source] = {}
        self._plain: dict[str, Source] = {}
        # Buffers, extra state, and whatever the model's own hooks take apart. They are read now,
        # since the engine would not know that a load had failed over one of them.
        self._small: dict[str, Tensor] = {}
        for name in found.values():
            source, tensor = layout.restored(name, saved), self._tensors[name]
            param = stored.param_of(tensor)
            is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            if is_weight and not source.dtype.is_floating_point:
                raise damaged(directory, f"has {name} as {source.dtype}")
            if type(tensor) is nn.Parameter and tensor.is_contiguous() and param is None:
                self._plain[name] = source
            elif param is None or param.shape != tensor.shape or not tensor.is_contiguous():
                self._small[name] = source.whole()
            elif source.dtype != param.dtype:
                self._on_engine[param] = with_low_half(source, param.name, state)
            else:
                self._on_engine[param] = source

    def _check(
        self, directory: Path, layout: Layout, saved: Mapping[str, Source], missing: list[str]
    ) -> None:
        never_saved = getattr(self._model, "_keys_to_ignore_on_save", None) or ()
        missing = [name for name in missing if name not in never_saved]
        cause = None
        for each in (
            each for name in missing for each in layout.saved_names(name) if each in saved
        ):
            if (shape := layout.parts[each].form.shape) != saved[each].shape:
                cause = f"has {each} of shape {list(saved[each].shape)}, not {list(shape)}"
        if trained := [name for name in missing if self._tensors[name].requires_grad]:
            cause = cause or f"has no {some(trained)}"
        if cause:
            raise ConfigError(f"{str(directory)!r} {cause}. Use the model that it was saved from.")
        if missing:
            warnings.warn(f"fastoffload: {directory} has no {some(missing)}.", stacklevel=2)
        if unused := [name for name in saved if name not in layout.parts]:
            message = f"fastoffload: the model has no place for {some(unused)} in {directory}."
            warnings.warn(message, stacklevel=2)

    def _jobs(self, params: Sequence[Param]) -> Iterator[jobs.Job]:
        for param in params:
            source = self._on_engine[param]
            if param.has(Array.LOW) and source.dtype != param.dtype:
                yield from filling.halves(param, source)
                continue
            yield from filling.array(param, Array.WEIGHT, source)
            if param.has(Array.LOW):
                yield from filling.zero_low(param)

    def run(self) -> None:
        """Collective."""
        for store in dict.fromkeys(param.store for param in self._on_engine):
            params = [param for param in self._on_engine if param.store is store]
            mine = [param for param in params if param.is_mine]
            nbytes = sum(self._on_engine[param].nbytes for param in mine)
            with stored.overwriting_weights(params):
                jobs.run(self._jobs(mine), "loading the weights", nbytes)
        for name, source in self._plain.items():
            tensor = self._tensors[name]
            work = filling.copy(source, tensor.dtype, sources.writer(tensor))
            jobs.run(work, f"loading {name}", source.nbytes)
        if self._small:
            self._model.load_state_dict(self._small, strict=False)
