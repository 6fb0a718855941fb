"""`import deepspeed` under enable(), in this process alone, whether it is installed or not."""

import functools
import importlib
import importlib.metadata
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from fastoffload._frontends import hooks
from fastoffload._frontends.deepspeed import api, engine
from fastoffload.config import Config
from fastoffload.errors import UnsupportedError

_VERSION = "0.19.6+fastoffload"  # The release whose behaviour is followed.
_BUILDERS = ("CPUAdamBuilder", "FusedAdamBuilder", "AsyncIOBuilder", "UtilsBuilder")
_COLLECTIVES = ("all_gather", "all_gather_into_tensor", "all_reduce", "barrier", "broadcast")
_GROUPS = ("get_rank", "get_world_size", "is_initialized", "destroy_process_group", "ReduceOp")


def _contents(config: Config) -> dict[str, dict[str, Any]]:
    """By module, after "deepspeed". A key has spaces between modules that hold the same."""
    leaves = ("set_z3_leaf_modules", "unset_z3_leaf_modules", "get_z3_leaf_modules")
    return {
        "": {
            "initialize": functools.partial(engine.initialize, config),
            "add_config_arguments": api.add_config_arguments,
        },
        " .comm": {"init_distributed": api.init_distributed},
        " .runtime.engine": {"DeepSpeedEngine": engine.DeepSpeedEngine},
        " .accelerator": {"get_accelerator": api.Accelerator},
        ".comm": {name: getattr(dist, name) for name in (*_COLLECTIVES, *_GROUPS)}
        | {"get_local_rank": lambda: int(os.environ.get("LOCAL_RANK", "0"))},
        ".zero .runtime.zero .runtime.zero.partition_parameters": {
            "Init": api.zero_init,
            "GatheredParameters": api.gathered_parameters,
            "ZeroParamStatus": api.ZeroParamStatus,
            "register_external_parameter": lambda module, parameter: None,
        },
        ".ops.adam .ops.adam.cpu_adam": {"DeepSpeedCPUAdam": api.DeepSpeedCPUAdam},
        ".ops.adam .ops.adam.fused_adam": {"FusedAdam": api.FusedAdam},
        ".ops.op_builder": dict.fromkeys(_BUILDERS, api.OpBuilder),
        ".utils .utils.tensor_fragment": api.accessors(),
        ".utils .utils.logging": {"logger": logging.getLogger("DeepSpeed")},
        ".utils": dict.fromkeys(leaves, api.leaf_modules),
        ".checkpointing .runtime.activation_checkpointing.checkpointing": {
            "checkpoint": functools.partial(checkpoint, use_reentrant=False),
            "is_configured": lambda: False,
        },
        ".checkpoint.utils": {"clone_tensors_for_torch_save": lambda item, device=None: item},
        ".runtime.lr_schedules": {"VALID_LR_SCHEDULES": []},
    }


class _Name(ModuleType):
    """Any name in DeepSpeed. Libraries import much that they never use, so only use is refused."""

    def __getattr__(self, name: str) -> "_Name":
        if name.startswith("_"):
            raise AttributeError(f"{self.__name__}.{name} is not provided by fastoffload.")
        return _Name(f"{self.__name__}.{name}")

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            f"{self.__name__} is a part of DeepSpeed that fastoffload does not provide. Remove "
            "that use. docs/frameworks.md lists what there is."
        )

    __mro_entries__ = __getitem__ = __iter__ = __call__

    def __instancecheck__(self, instance: object) -> bool:
        return False


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: deepspeed\nVersion: {_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return path


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        loader: Any = self
        is_ours = name.partition(".")[0] == "deepspeed"
        return ModuleSpec(name, loader, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Name(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__version__"] = _VERSION

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        """Frameworks ask for its version. It is in no list of what is installed."""
        return [_Distribution()] if getattr(context, "name", None) == "deepspeed" else []


def _forget() -> None:
    for name in [name for name, module in sys.modules.items() if isinstance(module, _Name)]:
        del sys.modules[name]


@contextmanager
def provided(config: Config) -> Iterator[None]:
    """If the real one is imported already, the script holds its modules, so they are filled."""
    with ExitStack() as undo:
        if sys.modules.get("deepspeed") is None:
            finder: Any = _Finder()
            sys.meta_path.insert(0, finder)
            undo.callback(sys.meta_path.remove, finder)
            undo.callback(_forget)
        for paths, names in _contents(config).items():
            for path in paths.split(" "):
                with suppress(ModuleNotFoundError):  # The real one has some only as attributes.
                    undo.enter_context(
                        hooks.add(importlib.import_module(f"deepspeed{path}"), names)
                    )
        yield
