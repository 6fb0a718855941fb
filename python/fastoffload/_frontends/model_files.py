"""A model's own files. `save_pretrained` still decides what they hold, but the bytes stream."""

import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_utils

from fastoffload._checkpoint import stored, weights
from fastoffload._checkpoint.state_files import Saved
from fastoffload._files import tensor_file
from fastoffload._files.layout import Convert, Layout
from fastoffload._files.sources import Source
from fastoffload._frontends import hooks
from fastoffload._frontends.deepspeed import checkpoints as deepspeed
from fastoffload.errors import ConfigError, _warn_fallbacks

SourceOf = Callable[[Tensor], Source]

_SOURCE = "_fastoffload_source"  # On a tensor without data, which stands for what will be read.
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_PREFIX = "base_model.model."

# Version 5 fuses and renames weights as it loads them, and undoes that as it saves.
_stock_revert: Any = getattr(modeling_utils, "revert_weight_conversion", None)


def _is_ours(tensors: Mapping[str, object], source_of: SourceOf | None) -> bool:
    values = tensors.values()
    if not all(isinstance(t, Tensor) and t.dtype in tensor_file.DTYPE_NAMES for t in values):
        return False
    return source_of is not None or any(stored.param_of(t) or _SOURCE in vars(t) for t in values)


def _sources(tensors: Mapping[str, Tensor], source_of: SourceOf | None) -> dict[str, Source]:
    return {
        n: vars(t).get(_SOURCE) or (source_of or stored.source_of)(t) for n, t in tensors.items()
    }


def _save_file(
    stock: Callable[..., None],
    source_of: SourceOf | None,
    tensors: Mapping[str, Tensor],
    filename: str,
    metadata: Mapping[str, str] | None = None,
) -> None:
    if _is_ours(tensors, source_of):
        tensor_file.write(Path(filename), _sources(tensors, source_of), metadata)
    else:
        stock(tensors, filename, metadata=metadata)


def _revert(
    source_of: SourceOf | None, model: nn.Module, tensors: dict[str, Tensor]
) -> Mapping[str, Tensor]:
    """The stock one would copy every fused weight before the first is written."""
    convert: Convert = partial(_stock_revert, model)
    if not _is_ours(tensors, source_of):
        return convert(tensors)
    try:
        saved = Layout(convert, _sources(tensors, source_of)).saved()
    except RuntimeError as error:
        if source_of:
            raise
        _warn_fallbacks(f"saving converts all of {type(model).__name__}'s weights in RAM ({error})")
        return convert(tensors)
    stand_ins = {n: torch.empty(s.shape, dtype=s.dtype, device="meta") for n, s in saved.items()}
    for name, stand_in in stand_ins.items():
        vars(stand_in)[_SOURCE] = saved[name]
    return stand_ins


def streaming_through(
    writer: str, source_of: SourceOf | None = None
) -> AbstractContextManager[Any]:
    return hooks.patch(writer, lambda stock: partial(_save_file, stock, source_of))


@contextmanager
def streaming_saves(source_of: SourceOf | None = None) -> Iterator[None]:
    """Within this block, saving a model that an engine has takes no more than a few buffers.

    With `source_of` that holds for any model, and it says what is saved for each tensor.
    """
    modules = ["transformers.modeling_utils", "accelerate.utils.other", "peft.peft_model"]
    with ExitStack() as undo:
        for module in filter(sys.modules.get, modules):
            undo.enter_context(streaming_through(f"{module}:safe_save_file", source_of))
        if _stock_revert:
            target = "transformers.modeling_utils:revert_weight_conversion"
            undo.enter_context(hooks.patch(target, lambda _: partial(_revert, source_of)))
        yield


def has_adapters(model: nn.Module) -> bool:
    """Then only they are saved."""
    peft = sys.modules.get("peft")
    is_wrapped = peft is not None and isinstance(model, peft.PeftModel)
    return is_wrapped or getattr(model, "_hf_peft_config_loaded", False)


def is_pretrained(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) or has_adapters(model)


def declare_fp32(directory: Path) -> None:
    """After an export, or `from_pretrained` would cast it back."""

    def declared(fields: dict[str, Any]) -> dict[str, Any]:
        keys = [
            key for key in ("dtype", "torch_dtype") if fields.get(key) in ("float16", "bfloat16")
        ]
        return fields | dict.fromkeys(keys, "float32")

    if (path := directory / "config.json").exists():
        config = json.loads(path.read_text(), object_hook=declared)
        path.write_text(json.dumps(config, indent=2) + "\n")
    if (path := directory / f"{weights.FILE_NAME}.index.json").exists():
        index, saved = json.loads(path.read_text()), weights.read(weights.files(directory))
        index["metadata"]["total_size"] = sum(source.nbytes for source in saved.values())
        path.write_text(json.dumps(index, indent=2) + "\n")


def _revert_as_if_new(model: nn.Module, tensors: dict[str, Tensor]) -> Mapping[str, Tensor]:
    loaded_with = vars(model).pop("_weight_conversions")
    try:
        return dict(_stock_revert(model, tensors))
    finally:
        vars(model)["_weight_conversions"] = loaded_with


def converts(model: nn.Module) -> list[Convert]:
    """A model saves as it was loaded, and the one that saved may have been made otherwise."""
    if not (_stock_revert and isinstance(model, PreTrainedModel)):
        return []
    ways: list[Convert] = [partial(_stock_revert, model)]
    if vars(model).get("_weight_conversions") is not None:
        ways.append(partial(_revert_as_if_new, model))
    return ways


def _misfit(model: Any, adapter: str, saved: Mapping[str, Source]) -> str | None:
    """PEFT would pass over what is missing, and find the rest only after it had begun."""
    from peft import get_peft_model_state_dict

    if model.peft_config[adapter].is_prompt_learning:  # Its one tensor is computed, not held.
        return None
    wanted = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    if missing := [name for name in wanted if name not in saved]:
        return f"has no {weights.some(missing)}"
    places = model.state_dict() | wanted  # Resized embeddings are saved with it.
    for name, source in saved.items():
        if name not in places:
            return f"has {name}, for which there is no place"
        if source.shape != places[name].shape:
            return f"has {name} of shape {list(source.shape)}, not {list(places[name].shape)}"
        if places[name].is_floating_point() and not source.dtype.is_floating_point:
            return f"has {name} as {source.dtype}"
    return None


def _trained_beside_adapters(model: Any, saved: Iterable[str]) -> list[str]:
    """PEFT keeps an adapter's own parameters under its name, and saves few others."""
    trained = (name for name, param in model.named_parameters() if param.requires_grad)
    others = {name for name in trained if not model.peft_config.keys() & name.split(".")}
    return sorted(others.difference(saved))


class AdapterRestore:
    """Unlike `load_adapter`, it changes no parameter's dtype and freezes none.

    Making one checks that the files fit, reads them, and changes nothing.
    """

    def __init__(self, model: Any, directory: Path) -> None:
        self._model = model
        self._saved = {}
        is_wrapped = not isinstance(model, PreTrainedModel)
        for adapter in model.peft_config if is_wrapped else model.active_adapters()[:1]:
            folder = directory / adapter if is_wrapped and adapter != "default" else directory
            if paths := weights.files(folder, _ADAPTER_FILES):
                saved = {
                    name if is_wrapped else name.removeprefix(_ADAPTER_PREFIX): source
                    for name, source in weights.read(paths).items()
                }
                if cause := _misfit(model, adapter, saved):
                    raise ConfigError(
                        f"{str(folder)!r} {cause}. Give the adapter {adapter!r} the model and the "
                        "settings that it was saved with."
                    )
                self._saved[adapter] = {name: source.whole() for name, source in saved.items()}
        if not self._saved:
            raise ConfigError(
                f"{str(directory)!r} has no {_ADAPTER_FILES[0]} for the adapters "
                f"{list(model.peft_config)}. Use the model that it was saved from."
            )
        if lost := _trained_beside_adapters(model, chain(*self._saved.values())):
            warnings.warn(
                f"fastoffload: {directory} has no {weights.some(lost)}, which PEFT does not save, "
                "so what was learnt there is lost. Name such modules in modules_to_save.",
                stacklevel=2,
            )

    def run(self) -> None:
        from peft import set_peft_model_state_dict

        for adapter, tensors in self._saved.items():
            set_peft_model_state_dict(self._model, tensors, adapter)


def restore(
    model: nn.Module, directory: Path, state: Saved | None
) -> weights.Restore | AdapterRestore:
    if not weights.files(directory, _ADAPTER_FILES):
        deepspeed.check_weights(directory)
    if has_adapters(model) and not weights.files(directory):
        return AdapterRestore(model, directory)
    return weights.Restore(model, directory, converts(model), state)
