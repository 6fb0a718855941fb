"""From the flags of ``fastoffload plan`` to a scenario, noting where each value came from."""

import argparse
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from fastoffload import _native
from fastoffload._cli.plan import rates as _plan_rates
from fastoffload._forecast.advice import SETTINGS
from fastoffload._forecast.dry_run import device_budget, dry_run
from fastoffload._frontends.skeleton import Lora, Skeleton
from fastoffload._planning.hardware import CARDS, NO_GPU, USUAL_CARD, USUAL_WORKERS, card_like
from fastoffload._planning.scenario import USUAL_SEQ_LEN, Forecast, Scenario
from fastoffload._system import pcie
from fastoffload._system.cpus import worker_count
from fastoffload._system.limits import free_swap_nbytes
from fastoffload.config import Config
from fastoffload.errors import ConfigError

GIVEN, DETECTED, MEASURED, ASSUMED = "given", "detected", "measured", "assumed"
CARD_FIGURES = {
    "gpu_capacity": "nbytes",
    "gpu_peak_tflops": "tflops",
    "gpu_bandwidth": "memory_rate",
}
_T = TypeVar("_T")


class Question:
    def __init__(
        self,
        args: argparse.Namespace,
        config: Config,
        measured: Sequence[_plan_rates.Row],
        total_ram: int,
        available_ram: int,
    ) -> None:
        self.sources: dict[str, str] = {}
        self._args = args
        self._config = config
        self._uuids: list[str] = []  # Of this machine's GPUs, if the job is to use those.
        machine = self._gpu() | self._links() | self._ram(total_ram, available_ram) | self._disk()
        self.lora: dict[str, Any] = {}  # Its flags, which no remedy changes.
        self.skeleton = Skeleton(args.model, self._lora())
        job = self._job(machine["gpu"])
        self.scenario = Scenario(
            **job,
            **machine,
            **self._settings(machine["gpus"], has_gpu=machine["gpu"] != NO_GPU),
            share_gpu=self._take("share_gpu", False),
            machines=self._take("machines", 1),
            process_memory=self._take("process_memory", None),
            known_rates=self._rates(measured, job["dtype"], machine["gpu"]),
        )

    def foresee(self, scenario: Scenario) -> Forecast:
        model = self.skeleton.model(scenario.dtype)
        workload = self.skeleton.workload(scenario, device_budget(scenario).total)
        return dry_run(model, scenario, workload)

    def given_settings(self) -> dict[str, Any]:
        names = (name for name in ("swap_dir", *SETTINGS) if self.sources[name] == GIVEN)
        return {name: getattr(self.scenario, name) for name in names}

    def _take(self, name: str, otherwise: _T, source: str = ASSUMED) -> _T:
        value: _T | None = getattr(self._args, name)
        self.sources[name] = source if value is None else GIVEN
        return otherwise if value is None else value

    def _lora(self) -> Lora | None:
        rank, targets = self._args.lora, self._args.lora_targets
        if rank is None:
            if targets:
                raise ConfigError("--lora-targets needs the adapters' rank. Add --lora 16.")
            return None
        targets = self._take("lora_targets", "all-linear")
        self.lora = {"lora": self._take("lora", rank), "lora_targets": targets}
        return Lora(rank, targets)

    def _gpu(self) -> dict[str, Any]:
        args, budget = self._args, self._config.gpu_memory
        name, count, nbytes, source = NO_GPU, 1, None, DETECTED
        if args.gpu is not None:
            nbytes = args.gpu_capacity or CARDS[args.gpu].nbytes
        elif args.gpu_capacity:
            name, nbytes, source = USUAL_CARD, args.gpu_capacity, ASSUMED
        elif torch.cuda.is_available():
            card = torch.cuda.get_device_properties(0)
            count, nbytes = torch.cuda.device_count(), card.total_memory
            self._uuids = [str(torch.cuda.get_device_properties(i).uuid) for i in range(count)]
            listed = card_like(card.name)
            name, source = (listed, DETECTED) if listed else (USUAL_CARD, ASSUMED)
            if isinstance(budget, int) and budget > nbytes:  # It describes a larger card.
                nbytes = None
        elif isinstance(budget, int):
            name, source = USUAL_CARD, ASSUMED
        elif args.gpus is not None or budget != "auto":
            raise ConfigError(
                "this machine has no GPU to take the size from. Describe one with --gpu v100 or "
                "--gpu-capacity 24GiB, or pass --gpu none to compute on the CPU."
            )
        gpus = self._take("gpus", count, DETECTED if nbytes and self._uuids else ASSUMED)
        figures = {field: getattr(args, flag) for flag, field in CARD_FIGURES.items()}
        self.sources |= {flag: GIVEN for flag in CARD_FIGURES if getattr(args, flag)}
        return {
            "gpu": self._take("gpu", name, source),
            "gpus": gpus,
            "card_nbytes": nbytes,
            "known_card": {field: value for field, value in figures.items() if value},
        }

    def _links(self) -> dict[str, Any]:
        uuids = self._uuids[: self._args.gpus]
        found = pcie.detect(uuids) if uuids else pcie.Topology([], has_nvlink=False)
        source = DETECTED if found.slots else ASSUMED
        link = found.slowest_link
        return {
            "pcie": self._take("pcie", link, source if link else ASSUMED),
            "gpus_per_switch": self._take("gpus_per_switch", found.gpus_per_switch, source),
            "nvlink": self._take("nvlink", found.has_nvlink, source),
        }

    def _ram(self, total: int, available: int) -> dict[str, Any]:
        if self._args.ram is not None or isinstance(self._config.host_memory, int):
            return {"ram": self._take("ram", None), "ram_in_use": 0}
        return {"ram": self._take("ram", total, DETECTED), "ram_in_use": total - available}

    def _disk(self) -> dict[str, Any]:
        text = self._take("swap_dir", os.environ.get("FASTOFFLOAD_SWAP_DIR") or None)
        parts = [] if text is None else [text] if os.path.isdir(text) else text.split(os.pathsep)
        directories = tuple(map(os.path.expanduser, parts))
        for path in directories:
            if not path or (os.path.exists(path) and not os.path.isdir(path)):
                raise ConfigError(f"swap_dir={path!r} is not a directory. Give one on a local SSD.")
            self.sources["swap_dir"] = GIVEN
        free = free_swap_nbytes(directories)
        source = ASSUMED if free is None else DETECTED
        return {"swap_dir": directories, "disk_free": self._take("disk_free", free, source)}

    def _job(self, gpu: str) -> dict[str, Any]:
        has_bf16, most = CARDS[gpu].has_bf16, self.skeleton.most_tokens
        dtype = self._take("dtype", "fp32" if gpu == NO_GPU else "bf16" if has_bf16 else "fp16")
        if dtype == "bf16" and not has_bf16:
            raise ConfigError(f"a {gpu} has no bf16 arithmetic. Use --dtype fp16.")
        seq_len = self._take("seq_len", min(USUAL_SEQ_LEN, most or USUAL_SEQ_LEN))
        if most and seq_len > most:
            raise ConfigError(
                f"--seq-len {seq_len} is beyond the model's positions. Give {most} or less."
            )
        checkpointing = self._take("gradient_checkpointing", False)
        if checkpointing and not self.skeleton.can_checkpoint(dtype):
            raise ConfigError("this model has no gradient checkpointing. Leave that flag out.")
        return {
            "dtype": dtype,
            "optimizer": self._take("optimizer", "adamw"),
            "batch": self._take("batch", 1),
            "seq_len": seq_len,
            "accumulate": self._take("accumulate", 1),
            "gradient_checkpointing": checkpointing,
            "evaluate": self._take("evaluate", False),
            "loop": self._take("loop", "trainer"),
        }

    def _settings(self, gpus: int, *, has_gpu: bool) -> dict[str, Any]:
        settings = {name: getattr(self._config, name) for name in SETTINGS}
        for name in SETTINGS:
            self._take(
                name, None, GIVEN if os.environ.get(f"FASTOFFLOAD_{name.upper()}") else ASSUMED
            )
        if settings["threads"] == "auto" and self._args.gpu not in (None, NO_GPU):
            settings["threads"] = max(USUAL_WORKERS // gpus, 1)
        elif settings["threads"] == "auto":
            topology = _native.detect_topology()
            settings["threads"] = worker_count(self._config, topology, gpus, has_gpu=has_gpu)
            self.sources["threads"] = DETECTED
        return settings

    def _rates(self, rows: Sequence[_plan_rates.Row], dtype: str, gpu: str) -> dict[str, float]:
        measured = _plan_rates.rates_in(rows, dtype, on_gpu=gpu != NO_GPU)
        rates = {
            name: self._take(name, measured.get(name), MEASURED if name in measured else ASSUMED)
            for name in _plan_rates.RATES
        }
        return {name: rate for name, rate in rates.items() if rate}
