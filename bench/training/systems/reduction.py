"""The rate at which gradients can reach their owners."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from ..job import Job
from ..model import DTYPES
from ..ranks import DEVICE, RANK

_ROUNDS = 3


def measure(job: Job) -> dict[str, float]:
    """GB/s of each way to send, counting the fewest bytes that all ranks together must send."""
    count = job.shape.layer_parameters // job.ranks
    gradient = torch.zeros(job.ranks, count, dtype=DTYPES[job.dtype], device=DEVICE)
    inbox = torch.empty_like(gradient)

    def reduce() -> None:
        for owner, part in enumerate(gradient):
            dist.reduce(part, owner)

    def reduce_scatter() -> None:
        dist.reduce_scatter(inbox[RANK], list(gradient))

    def send_and_receive() -> None:
        operations = []
        for distance in range(1, job.ranks):
            target, source = (RANK + distance) % job.ranks, (RANK - distance) % job.ranks
            operations.append(dist.P2POp(dist.irecv, inbox[source], source))
            operations.append(dist.P2POp(dist.isend, gradient[target], target))
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    sent_nbytes = (job.ranks - 1) * gradient.nbytes
    return {
        way.__name__: sent_nbytes / min(_time(way) for _ in range(_ROUNDS)) / 1e9
        for way in (reduce, reduce_scatter, send_and_receive)
    }


def _time(collective: Callable[[], None]) -> float:
    _meet()
    start = time.perf_counter()
    collective()
    _meet()
    return time.perf_counter() - start


def _meet() -> None:
    token = torch.zeros(1, device=DEVICE)
    dist.all_reduce(token)
    token.item()
