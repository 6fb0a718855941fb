"""Whether a long run stays flat, and how costs grow with the number of tensors.

Run it as `python -m bench.soak DIR`, with swap and checkpoints in DIR. Each figure to read is a
ratio within one run. CPU time is of all the process's threads, and varies less on a shared machine.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

import fastoffload
from bench.training.memory import kernel_nbytes

KIB = 1 << 10
WINDOWS = 10
TENSOR_COUNTS = (300, 3_000, 10_000)
REPEATS = 3


class Seconds(NamedTuple):
    wall: float
    cpu: float

    @classmethod
    def now(cls) -> "Seconds":
        return cls(time.perf_counter(), time.process_time())

    def until_now(self) -> "Seconds":
        return Seconds(time.perf_counter() - self.wall, time.process_time() - self.cpu)


def combine(times: Sequence[Seconds], how: Callable[[Sequence[float]], float]) -> Seconds:
    return Seconds(*map(how, zip(*times, strict=True)))


class Sample(NamedTuple):
    step: int
    ram_kib: int
    objects: int
    descriptors: int
    threads: int
    mappings: int
    median_step: Seconds


class Sampler(transformers.TrainerCallback):
    """Looks before the last step of each window, which is always as far from a save."""

    def __init__(self, window: int) -> None:
        self.samples: list[Sample] = []
        self._window = window
        self._start = Seconds.now()
        self._steps: list[Seconds] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (state.global_step + 1) % self._window == 0:
            kwargs["optimizer"].synchronize()
            gc.collect()
            kinds = ("RssAnon", "RssShmem")
            self.samples.append(
                Sample(
                    state.global_step + 1,
                    sum(kernel_nbytes("/proc/self/status", kind) for kind in kinds) // KIB,
                    len(gc.get_objects()),
                    len(os.listdir("/proc/self/fd")),
                    len(os.listdir("/proc/self/task")),
                    len(Path("/proc/self/maps").read_bytes().splitlines()),
                    combine(self._steps, statistics.median),
                )
            )
            self._steps.clear()
        self._start = Seconds.now()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._steps.append(self._start.until_now())


def soak(folder: Path, steps: int, every: int = 50) -> list[Sample]:
    """A tiny GPT-2, mostly in swap. After `every` steps come a log, an evaluation, a save and a
    new epoch, the last with new workers."""
    torch.manual_seed(0)
    shape = transformers.GPT2Config(
        n_layer=2, n_embd=64, n_head=4, n_positions=16, vocab_size=300, bos_token_id=0,
        eos_token_id=1,
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(300, (2 * every, 16))]
    args = transformers.TrainingArguments(
        str(folder / "out"),
        max_steps=steps,
        per_device_train_batch_size=2,
        logging_steps=every,
        eval_strategy="steps",
        save_steps=every,
        save_total_limit=2,
        dataloader_num_workers=2,
        dataloader_pin_memory=False,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    config = fastoffload.Config(
        swap_dir=folder / "swap", host_memory="1.5MiB", gpu_memory="640KiB", verbose=False
    )
    sampler = Sampler(max(steps // WINDOWS // every, 1) * every)
    trainer = fastoffload.Trainer(
        transformers.GPT2LMHeadModel(shape),
        args,
        train_dataset=rows,
        eval_dataset=rows[:8],
        callbacks=[sampler],
        offload=config,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    optimizer: Any = trainer.optimizer
    if not optimizer.stats()["swap_write_bytes"]:
        raise RuntimeError("The budget left nothing in swap. Lower host_memory in bench/soak.py.")
    return sampler.samples


def phases(folder: Path, tensor_count: int, *, swaps: bool) -> dict[str, Seconds]:
    """Of a stack of small layers, so that the cost of each tensor is all there is."""
    config = fastoffload.Config(
        swap_dir=folder if swaps else None,
        host_memory=256 * KIB + 2 * KIB * tensor_count if swaps else "auto",
        verbose=False,
    )
    times: dict[str, Seconds] = {}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        start = Seconds.now()
        result = work()
        times[name] = start.until_now()
        return result

    def build() -> nn.Module:
        with fastoffload.loading():
            return nn.Sequential(*(nn.Linear(16, 16) for _ in range(tensor_count // 2)))

    def step() -> None:
        model(torch.ones(2, 16)).sum().backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.synchronize()

    gc.collect()
    model = timed("build", build)
    adam = torch.optim.AdamW(model.parameters())
    _, optimizer = timed("prepare", lambda: fastoffload.prepare(model, adam, config, device="cpu"))
    timed("first step", step)
    step()
    timed("later step", step)
    timed("save", lambda: fastoffload.save_checkpoint(folder / "saved", model, optimizer))
    timed("load", lambda: fastoffload.load_checkpoint(folder / "saved", model, optimizer))
    return times


def report_soak(samples: Sequence[Sample]) -> None:
    print(
        "| Step | RAM, KiB | Objects | Descriptors | Threads | Mappings | ms/step | CPU ms/step |"
    )
    print("|---" * 8 + "|")
    for *counts, (wall, cpu) in samples:
        print("|", *(f"{count} |" for count in counts), f"{wall * 1e3:.1f} | {cpu * 1e3:.1f} |")
    half = len(samples) // 2
    early, late = (
        combine([sample.median_step for sample in part], statistics.median)
        for part in (samples[:half], samples[half:])
    )
    print(
        f"\nA step of the second half takes {late.wall / early.wall:.2f} of one of the first, and "
        f"{late.cpu / early.cpu:.2f} of its CPU time.\n"
    )


def report_growth(folder: Path, counts: Sequence[int], repeats: int) -> None:
    print(
        f"The least of {repeats}, as CPU seconds (times the first column's; the same in wall time)"
    )
    print("\n| Phase | Swap |", *(f"{count:,} tensors |" for count in counts))
    print("|---" * (2 + len(counts)) + "|")
    for swaps in (False, True):
        runs = [[phases(folder, count, swaps=swaps) for count in counts] for _ in range(repeats)]
        for name in runs[0][0]:
            least = [combine([t[name] for t in each], min) for each in zip(*runs, strict=True)]
            cells = (
                f"{cpu:.3f} ({cpu / least[0].cpu:.1f}; {wall / least[0].wall:.1f}) |"
                for wall, cpu in least
            )
            print(f"| {name} | {'yes' if swaps else 'no'} |", *cells, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?", default=Path())
    parser.add_argument("--steps", type=int, default=5_000, help="100 or more, or 0 for no soak")
    parser.add_argument("--tensors", type=int, nargs="*", default=TENSOR_COUNTS)
    parser.add_argument("--repeats", type=int, default=REPEATS)
    args = parser.parse_args()
    if 0 != args.steps < 100:
        parser.error(f"--steps {args.steps} leaves no two windows to compare. Give 100 or more.")
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        phases(Path(folder), 2, swaps=True)  # So that no lazy import is timed,
        gc.freeze()  # and no collection walks what has been imported.
        if args.steps:
            report_soak(soak(Path(folder), args.steps))
        if args.tensors:
            report_growth(Path(folder), args.tensors, args.repeats)


if __name__ == "__main__":
    main()
