"""What checking swap costs a step: the same job with and without checksums, taking turns.

python -m bench.checksums /nvme/swap
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

import fastoffload
from fastoffload import _native

_WIDTH = 2048
_WARM_UP_STEPS = 2


class Job:
    """Layers with random weights, whose optimizer state is in swap."""

    def __init__(self, args: argparse.Namespace, *, checked: bool) -> None:
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(args.layers)))
        config = fastoffload.Config(
            swap_dir=args.swap_dir,
            host_memory=args.host_memory,
            gpu_memory="256MiB",
            activation_memory="128MiB",
            verbose=checked,
        )
        open_swap = _native.open_swap

        def open_as_asked(*arguments: Any) -> Any:
            return open_swap(*arguments[:-1], arguments[-1] if checked else None)  # type: ignore[call-arg]

        with mock.patch.object(_native, "open_swap", open_as_asked):
            adam = torch.optim.AdamW(model.parameters())
            self._model, self._optimizer = fastoffload.prepare(model, adam, config, device="cpu")
        self._batch = torch.randn(args.tokens, _WIDTH)

    def step(self) -> float:
        start = time.perf_counter()
        self._model(self._batch).square().mean().backward()
        self._optimizer.clip_grad_norm_(1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._optimizer.synchronize()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("swap_dir", type=Path)
    parser.add_argument("--layers", type=int, default=24, help="of 4.2 million parameters each")
    parser.add_argument("--tokens", type=int, default=1, help="in the batch")
    parser.add_argument("--host-memory", default="512MiB")
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for first in (True, False):  # Where a file lies on the disk matters, so each gets both places.
        jobs = {checked: Job(args, checked=checked) for checked in (first, not first)}
        for index in range(_WARM_UP_STEPS + args.rounds // 2):
            for checked, job in list(jobs.items())[:: 1 if index % 2 else -1]:
                taken = job.step()
                if index >= _WARM_UP_STEPS:
                    seconds[checked].append(taken)
        del jobs, job
    ratios = [ours / bare for ours, bare in zip(seconds[True], seconds[False], strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    print(
        f"A step takes {statistics.median(seconds[True]):.3f} s with checksums and "
        f"{statistics.median(seconds[False]):.3f} s without. Paired, the ratio's median is "
        f"{middle:.3f}, and its quartiles are {low:.3f} and {high:.3f}."
    )


if __name__ == "__main__":
    main()
