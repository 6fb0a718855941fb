"""One rank of one system. It reports events to its parent as lines of JSON."""

import faulthandler
import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from . import ranks
from .clock import StepClock
from .job import Budget, Job
from .preloader import die_with_parent
from .systems import CHECKPOINT_WRITER, SYSTEMS


def _train(request: dict[str, Any], events_fd: int) -> None:
    def emit(event: str, facts: Mapping[str, Any]) -> None:
        os.write(events_fd, json.dumps([event, facts]).encode() + b"\n")

    job = Job(**request["job"])
    clock = StepClock(job, emit)
    clock.note(torch=torch.__version__)
    if torch.cuda.is_available():
        torch.cuda.set_device(ranks.DEVICE)
        card = torch.cuda.get_device_properties(ranks.DEVICE)
        clock.note(gpu=card.name, gpu_total_bytes=card.total_memory)
        clock.note(cards=min(torch.cuda.device_count(), job.ranks))
    system = CHECKPOINT_WRITER if request["system"] == "checkpoint" else SYSTEMS[request["system"]]
    if job.ranks > 1 and system is not CHECKPOINT_WRITER:
        ranks.join(job.ranks)
    if system.module != "zero":
        # Accelerate imports DeepSpeed wherever it is installed, at a cost in RAM and seconds.
        sys.modules["deepspeed"] = None  # type: ignore[assignment]
    module = importlib.import_module(f".systems.{system.module}", __package__)
    try:
        getattr(module, system.function)(job, Budget(**request["budget"]), clock)
        if job.ranks > 1:
            ranks.leave()
    except torch.OutOfMemoryError:
        clock.note(gpu_out_of_memory=True)
        raise


def main(request: str, events_fd: int) -> NoReturn:
    die_with_parent()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    status = 0
    try:
        _train(json.loads(request), events_fd)
    except Exception:
        traceback.print_exc()
        status = 1
    # The kernel frees 100 GiB sooner than the libraries' destructors do, and cannot hang in them.
    os._exit(status)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
