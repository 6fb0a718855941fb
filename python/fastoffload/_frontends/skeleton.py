"""A model without weights, from its config.json, and what a training pass asks of the GPU."""

import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from fastoffload._compute import partition
from fastoffload._forecast import config_limits
from fastoffload._forecast.dry_run import DTYPES
from fastoffload._forecast.meta_pass import trace
from fastoffload._planning.scenario import Scenario, Workload, workload_by_formula
from fastoffload._tiles.tiling import Tiling
from fastoffload.errors import ConfigError


class Lora(NamedTuple):
    rank: int
    targets: str  # Names of modules with commas between them, or "all-linear".


def _first_line(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")


def _autocast_unless_meta(device_type: str, *args: Any, **kwargs: Any) -> Any:
    """transformers 4 turns autocast off for its input's device, and the meta device has none."""
    if device_type == "meta":
        return nullcontext()
    return torch.amp.autocast_mode.autocast(device_type, *args, **kwargs)


def _unpacked(is_so: bool) -> AbstractContextManager[object]:
    """Without values, transformers takes a row for several sequences, and makes a square mask."""
    name, module = "find_packed_sequence_indices", sys.modules.get("transformers.masking_utils")
    if is_so and hasattr(module, name):
        return mock.patch.object(module, name, lambda _: None)
    return nullcontext()


def _read_config(name: str) -> Any:
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise ConfigError(f"{name!r} has no config.json. Give the model's own directory.")
    if not path.exists() and (name.startswith((".", "/", "~")) or name.endswith(".json")):
        raise ConfigError(
            f"{name!r} does not exist. Give a hub name, a directory or a config.json."
        )
    file = path / "config.json" if path.is_dir() else path
    if file.is_file() and file.stat().st_size > config_limits.MOST_FILE_NBYTES:
        raise ConfigError(f"{str(file)!r} is too large for a config.json. Give the model's own.")
    try:
        source = str(path) if path.exists() else name
        config_limits.check_counts(name, transformers.PretrainedConfig.get_config_dict(source)[0])
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except ConfigError:
        raise
    except Exception as error:  # Many libraries check its fields, each with its own errors.
        raise ConfigError(
            f"cannot read the configuration of {name!r}: {_first_line(error)}. Give a hub name, a "
            "directory or a config.json, of a model that transformers has the code for."
        ) from error


def _model_class(config: Any) -> Any:
    """The class that was saved, unless that is a bare body, which has no loss to train by."""
    saved = (config.architectures or [""])[0]
    if saved and ("For" in saved or "Head" in saved) and hasattr(transformers, saved):
        return getattr(transformers, saved)
    heads = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"]
    for head in heads:
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{head}_MAPPING")):
            return classes[type(config)]
    return transformers.MODEL_MAPPING[type(config)]


def _class_of(model: Any) -> Any:
    """Its own, where the engine has put a subclass of the same name in its place."""
    return [cls for cls in type(model).__mro__ if cls.__name__ == type(model).__name__][-1]


def _lora_config(lora: Lora) -> Any:
    try:
        import peft
    except ModuleNotFoundError:
        raise ConfigError("--lora needs PEFT. Run `pip install peft`.") from None
    targets = lora.targets if lora.targets == "all-linear" else lora.targets.split(",")
    return peft.LoraConfig(r=lora.rank, target_modules=targets)


class Skeleton:
    def __init__(self, name: str, lora: Lora | None = None, *, like: Any = None) -> None:
        """`like` is a model with weights, whose class, adapters and frozen parameters it takes."""
        if like is None:
            transformers.logging.set_verbosity_error()
        self.name = name
        self._like = like
        self._config = _read_config(name) if like is None else deepcopy(like.config)
        self._adapters = {"default": _lora_config(lora)} if lora else {}
        self._adapters |= deepcopy(getattr(like, "peft_config", {}))
        if getattr(self._config, "quantization_config", None):
            raise ConfigError(
                f"{name!r} is quantized, and so cannot be fully fine-tuned. Give the model that it "
                "was made from."
            )
        self._text = self._config.get_text_config()
        self._config.use_cache = self._text.use_cache = False
        self._models: dict[str, Any] = {}
        self._workloads: dict[tuple[object, ...], Workload] = {}

    @property
    def most_tokens(self) -> int | None:
        """Where positions are a table, its length."""
        if any(getattr(self._text, name, None) for name in ("rope_parameters", "rope_theta")):
            return None
        names = ("max_target_positions", "max_position_embeddings")
        limits = (getattr(self._text, name, None) for name in names)
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    def model(self, dtype: str) -> Any:
        """With its parameters in the dtypes that `prepare` would give them."""
        if dtype not in self._models:
            try:
                # Its import can fail on the meta device.
                cls = _model_class(self._config) if self._like is None else _class_of(self._like)
                with torch.device("meta"), config_limits.bounded_modules():
                    model = cls._from_config(self._config, dtype=torch.float32)
            except Exception as error:
                raise ConfigError(
                    f"cannot build the model that {self.name!r} describes: {_first_line(error)}. "
                    "Check its config.json."
                ) from error
            self._adapt(model)
            for param, chosen in partition.choose_dtypes(model, DTYPES[dtype]).items():
                param.data = param.data.to(chosen)
            self._models[dtype] = model.train()
        return self._models[dtype]

    def _adapt(self, model: Any) -> None:
        try:
            with torch.device("meta"), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They are about a run that nobody made.
                for name, adapter in self._adapters.items():
                    sys.modules["peft"].inject_adapter_in_model(deepcopy(adapter), model, name)
        except ValueError as error:
            raise ConfigError(
                f"cannot add LoRA to {self.name!r}: {_first_line(error)}. Give --lora-targets the "
                "names of its linear layers."
            ) from error
        if self._like is not None:
            trained = {name: param.requires_grad for name, param in self._like.named_parameters()}
            for name, param in model.named_parameters():
                param.requires_grad_(trained.get(name, param.requires_grad))

    def can_checkpoint(self, dtype: str) -> bool:
        return bool(self.model(dtype).supports_gradient_checkpointing)

    def workload(self, scenario: Scenario, gpu_nbytes: int | None = None) -> Workload:
        s = scenario
        model = self.model(s.dtype)
        tiling = Tiling(model, s.tile_above, gpu_nbytes, DTYPES[s.dtype].itemsize)
        tiled = tuple(what for what, most in tiling.limits().items() if s.batch * s.seq_len > most)
        key = s.dtype, s.batch, s.seq_len, s.gradient_checkpointing, s.loop, tiled
        if key not in self._workloads:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # They are about a run that nobody made.
                    self._workloads[key] = replace(self._trace(model, s, tiling), tiled=tiled)
            except Exception as error:  # Any model's code, on tensors that it did not expect.
                self._workloads[key] = self._reckon(model, s, _first_line(error))
        return self._workloads[key]

    def _inputs(self, model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
        config, kind = self._config, model.main_input_name
        labels = (batch,) if "Classification" in (name := type(model).__name__) else (batch, length)
        if "TokenClassification" in name:
            labels = (batch, length)
        with torch.device("meta"):
            if kind == "input_ids":
                main = torch.zeros(batch, length, dtype=torch.long)
            elif kind == "input_features":
                main = torch.zeros(batch, config.num_mel_bins, 2 * config.max_source_positions)
            elif kind == "pixel_values":
                main = torch.zeros(batch, config.num_channels, config.image_size, config.image_size)
            else:
                raise NotImplementedError(f"the shape of its {kind} is not known")
            main = main.to(model.dtype) if main.is_floating_point() else main
            return {kind: main, "labels": torch.zeros(labels, dtype=torch.long)}

    def _trace(self, model: Any, scenario: Scenario, tiling: Tiling) -> Workload:
        def recompute_under(mode: object) -> None:
            if not model.supports_gradient_checkpointing:
                return
            model.gradient_checkpointing_disable()
            if scenario.gradient_checkpointing:
                model.gradient_checkpointing_enable(
                    {"use_reentrant": False, "context_fn": lambda: (nullcontext(), mode)}
                )

        autocast = (
            DTYPES[scenario.dtype]
            if scenario.loop == "trainer" and scenario.dtype != "fp32"
            else None
        )
        inputs = self._inputs(model, scenario.batch, scenario.seq_len)
        with mock.patch("torch.autocast", _autocast_unless_meta), _unpacked(scenario.batch == 1):
            return trace(model, inputs, autocast, tiling, recompute_under)

    def _reckon(self, model: Any, scenario: Scenario, why: str) -> Workload:
        width, layers = (getattr(self._text, n, None) for n in ("hidden_size", "num_hidden_layers"))
        if not (isinstance(width, int) and isinstance(layers, int)):
            raise ConfigError(
                f"cannot estimate the activations of {self.name!r}: {why}, and its config.json has "
                "no hidden_size and num_hidden_layers. Run a step, and read the plan it prints."
            )
        layers *= 1 + bool(getattr(self._config, "is_encoder_decoder", False))
        count = sum(param.numel() for param in model.parameters())
        vocabulary = getattr(self._text, "vocab_size", 0)
        if not model.supports_gradient_checkpointing:
            scenario = replace(scenario, gradient_checkpointing=False)
        return workload_by_formula(scenario, count, width, layers, vocabulary, why)
