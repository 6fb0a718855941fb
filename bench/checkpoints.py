"""Peak RAM in each phase of a Trainer run with swap, and a save's rate against the disk's.

Run it as `python -m bench.checkpoints DIR`. The model has a published shape and random weights.
"""

import argparse
import gc
import json
import multiprocessing
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import fastoffload
from bench.training.inputs import config_of
from bench.training.jobs import GIB
from bench.training.memory import kernel_nbytes

SHARD_COUNT = 3
SAMPLE_SECONDS = 0.05


def write_model(folder: Path, shape: str, kind: str) -> None:
    """In fp16 shards, as OPT is published."""
    config = config_of(shape)
    config.dtype, config.use_cache = None, False
    config.save_pretrained(folder)
    with torch.device("meta"):
        forms = list(transformers.OPTForCausalLM(config).named_parameters())
    noise = (torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.02).half()

    def values(name: str, form: torch.Tensor) -> torch.Tensor:
        if form.dim() == 1:
            return torch.full(form.shape, float(name.endswith("weight")), dtype=torch.float16)
        count = form.numel()
        return torch.cat([noise[: count - at] for at in range(0, count, len(noise))]).view_as(form)

    stem = "pytorch_model" if kind == "bin" else "model"
    weight_map: dict[str, str] = {}
    for index in range(SHARD_COUNT):
        path = folder / f"{stem}-{index + 1:05}-of-{SHARD_COUNT:05}.{kind}"
        shard = {name: values(name, form) for name, form in forms[index::SHARD_COUNT]}
        if kind == "bin":
            torch.save(shard, path)
        else:
            save_file(shard, path, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, path.name)
        subprocess.run(["sync", path], check=True)
    index_text = json.dumps({"metadata": {}, "weight_map": weight_map})
    (folder / f"{stem}.{kind}.index.json").write_text(index_text)


def disk_rates(folder: Path) -> dict[str, float]:
    """In bytes a second, by the C benchmark."""
    command = [sys.executable, "-m", "fastoffload", "bench", "swap", str(folder), "--json"]
    rows = json.loads(subprocess.check_output(command))["results"]
    return {row["pattern"]: row["gb_per_s"] * 1e9 for row in rows}


class Phases:
    """The kernel keeps the peak of RSS exactly. Dirty page cache is the machine's, and sampled."""

    def __init__(self) -> None:
        self.rows: dict[str, dict[str, float]] = {}
        self._name: str | None = None
        self._start = 0.0
        self._dirty = 0
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        while True:
            self._dirty = max(self._dirty, kernel_nbytes("/proc/meminfo", "Dirty"))
            time.sleep(SAMPLE_SECONDS)

    def enter(self, name: str | None) -> None:
        if self._name:
            row = self.rows.setdefault(self._name, {"seconds": 0, "rss_bytes": 0, "dirty_bytes": 0})
            row["seconds"] += time.monotonic() - self._start
            row["rss_bytes"] = max(row["rss_bytes"], kernel_nbytes("/proc/self/status", "VmHWM"))
            row["dirty_bytes"] = max(row["dirty_bytes"], self._dirty)
            print(f"{self._name}: {row}", file=sys.stderr, flush=True)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self._name, self._start, self._dirty = name, time.monotonic(), 0

    @contextmanager
    def within(self, name: str) -> Iterator[None]:
        outer = self._name
        self.enter(name)
        yield
        self.enter(outer)


class Watched(fastoffload.Trainer):
    optimizer: fastoffload.OffloadOptimizer
    phases: Phases
    saved_from_swap = 0

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.synchronize()  # The last update is not part of the save.
        with self.phases.within("save"):
            before = read_nbytes()
            super()._save_checkpoint(*args, **kwargs)
            self.saved_from_swap = read_nbytes() - before
        print(f"save: read {self.saved_from_swap:,} bytes", file=sys.stderr, flush=True)

    def _load_best_model(self) -> None:
        with self.phases.within("best model"):
            super()._load_best_model()


def read_nbytes() -> int:
    """What this process has had from disks, as the kernel counts it."""
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["read_bytes"])


class AtStart(transformers.TrainerCallback):
    def __init__(self, phases: Phases, name: str | None) -> None:
        self._phases = phases
        self._name = name

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._phases.enter(self._name)


def make_trainer(
    args: argparse.Namespace, folder: Path, phases: Phases, **settings: Any
) -> Watched:
    config = fastoffload.Config(
        swap_dir=folder / "swap", host_memory=args.host_memory, gpu_memory=args.gpu_memory
    )
    with fastoffload.loading(config):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=args.dtype)
    seeded = torch.Generator().manual_seed(0)
    tokens = torch.randint(
        4, model.config.vocab_size, (args.steps, args.sequence), generator=seeded
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    arguments = transformers.TrainingArguments(
        str(folder / "out"),
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        max_steps=args.steps,
        per_device_train_batch_size=1,
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    trainer = Watched(model, arguments, train_dataset=data, eval_dataset=data[:1], offload=config)
    trainer.phases = phases
    return trainer


def run(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    writer = multiprocessing.get_context("fork").Process(
        target=write_model, args=(folder / "base", args.shape, args.files)
    )
    writer.start()
    writer.join()
    if writer.exitcode:
        sys.exit(f"Could not write the model in {folder}.")
    disk = disk_rates(folder)
    print(f"disk: {disk}", file=sys.stderr, flush=True)
    phases = Phases()
    phases.enter("load")
    every = {"save_steps": args.steps, "eval_steps": args.steps, "eval_strategy": "steps"}
    trainer = make_trainer(args, folder, phases, load_best_model_at_end=True, **every)
    trainer.add_callback(AtStart(phases, "training"))
    trainer.train()
    held, read = trainer.optimizer.stats(), trainer.saved_from_swap
    loss = trainer.state.best_metric
    phases.enter(None)
    del trainer
    gc.collect()

    phases.enter("resume")
    trainer = make_trainer(args, folder, phases, save_strategy="no", save_steps=args.steps)
    trainer.add_callback(AtStart(phases, None))
    trainer.train(resume_from_checkpoint=True)
    written = sum(path.stat().st_size for path in (folder / "out").rglob("*") if path.is_file())
    return {
        "settings": {key: str(value) for key, value in vars(args).items()},
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "held": {key: held[key] for key in ("gpu_bytes", "host_bytes", "swap_bytes")},
        "phases": phases.rows,
        "disk_bytes_per_s": disk,
        "save": {"read_bytes": read, "written_bytes": written},
        "eval_loss": {"saved": loss, "resumed": trainer.evaluate()["eval_loss"]},
    }


def report(result: dict[str, Any]) -> str:
    phases, save = result["phases"], result["save"]
    lines = [
        f"{'Phase':12}{'seconds':>9}{'peak RSS, GiB':>15}{'of training':>13}{'dirty, GiB':>12}"
    ]
    for name, row in phases.items():
        share = row["rss_bytes"] / phases["training"]["rss_bytes"]
        lines.append(
            f"{name:12}{row['seconds']:9.1f}{row['rss_bytes'] / GIB:15.2f}{share:13.1%}"
            f"{row['dirty_bytes'] / GIB:12.2f}"
        )
    rate = sum(save.values()) / phases["save"]["seconds"]
    disk = result["disk_bytes_per_s"]
    lines += [
        f"The save read {save['read_bytes'] / 1e9:.1f} GB and wrote "
        f"{save['written_bytes'] / 1e9:.1f} GB at {rate / 1e9:.2f} GB/s.",
        "The disk: "
        + ", ".join(
            f"{mode} {each / 1e9:.2f} GB/s ({rate / each:.0%})" for mode, each in disk.items()
        ),
        f"Evaluation loss: {result['eval_loss']}",
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="on the disk to use; it is left as found")
    parser.add_argument("--shape", choices=("opt-125m", "opt-1.3b"), default="opt-1.3b")
    parser.add_argument("--files", choices=("safetensors", "bin"), default="bin")
    parser.add_argument("--dtype", default="bfloat16", help="as given to from_pretrained")
    parser.add_argument("--host-memory", default="6GiB")
    parser.add_argument("--gpu-memory", default="6GiB")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--sequence", type=int, default=256)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        result = run(args, Path(folder))
    if args.json:
        args.json.write_text(json.dumps(result, indent=2) + "\n")
    print(report(result))


if __name__ == "__main__":
    main()
