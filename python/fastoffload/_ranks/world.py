"""The processes of a job, and the small messages by which they keep in step."""

from __future__ import annotations

import atexit
import itertools
import os
import pickle
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from fastoffload._planning.layout import Seat
from fastoffload._ranks import requests
from fastoffload._ranks.connection import Connection
from fastoffload.errors import EngineError, FastOffloadError, UnsupportedError

_T = TypeVar("_T")
_VALUE_COUNT = 5
_PIECE_NBYTES = 64 << 20
_POLL_SECONDS = 0.5e-3
_SUSPICIONS = 3  # About a second apart.
_STAY_SECONDS = 10.0  # After its script has ended, or its last answer.
_END = 1 << 62  # As the number of a meeting.
_SAME_CALLS = "Every rank must make the same steps, saves and edits, in the same order."


def _machine_key() -> tuple[object, ...]:
    """Equal for processes that were started as one node and can pass each other files."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        spaces = tuple(Path("/proc/self/ns", kind).stat().st_ino for kind in ("pid", "net"))
    except OSError:
        boot, spaces = os.uname().nodename, ()
    return os.environ.get("GROUP_RANK"), boot, spaces


def _collective_count() -> int:
    group: Any = dist.group.WORLD
    return 0 if group is None else int(group._get_sequence_number_for_group())


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(_PIECE_NBYTES) if tensor.numel() else ()


class Ranks:
    """Every method but `ask`, `send` and `receive` must be called by all ranks, in the same order.

    Messages go through a gloo group of their own, so they neither wait for the GPU nor mix with
    the application's collectives.
    """

    _latest: ClassVar[tuple[object, Ranks] | None] = None

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.serials = itertools.count(1)  # For what all ranks make together.
        self._meeting_count = 0
        self._awaited = 0  # The number of the last meeting that this rank has come to.
        self._changing_since: int | None = None
        if size > 1:
            self.connection = Connection()
            self._addresses: list[requests.Address] = []
            self._collectives_at_meeting = _collective_count()
        about = _machine_key(), os.sched_getaffinity(0), os.getpid()
        keys, cpus, pids = zip(*self.gather(about), strict=True)
        self.machines = [
            [other for other in range(size) if keys[other] == key] for key in dict.fromkeys(keys)
        ]
        self.neighbours = next(machine for machine in self.machines if rank in machine)
        self.local_rank = self.neighbours.index(rank)
        self.local_size = len(self.neighbours)
        self.machine_count = len(self.machines)
        self.cpu_sharers = sum(bool(cpus[other] & cpus[rank]) for other in self.neighbours)
        if size > 1:
            self.connection.watch(
                {other: pids[other] for other in self.neighbours if other != rank}
            )
            self.requests = requests.Requests(
                self._catch_up, across_machines=self.machine_count > 1
            )
            self.requests.serve(requests.PROGRESS, self._progress)
            self._addresses = self.gather(self.requests.address)
            atexit.register(self._serve_at_exit, os.getpid())

    @classmethod
    def current(cls) -> Ranks:
        """Those of torch.distributed's default group. The first call under one is collective."""
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return cls()
        if cls._latest is None or cls._latest[0] is not dist.group.WORLD:
            cls._latest = dist.group.WORLD, cls(dist.get_rank(), dist.get_world_size())
        return cls._latest[1]

    def seat(self, rank: int | None = None) -> Seat:
        """Of this rank, or of another on its machine."""
        rank = self.rank if rank is None else rank
        return Seat(rank, self.size, self.neighbours.index(rank), self.local_size)

    def meet(self, purpose: str, *values: int) -> list[list[int]]:
        """Returns each rank's `values`. Ranks that came for different purposes all raise."""
        if self.size == 1:
            return [list(values)]
        with self._meeting(purpose, *values) as rows:
            return rows

    @contextmanager
    def _meeting(self, purpose: str, *values: int) -> Iterator[list[list[int]]]:
        """As `meet`. The block has the messages that the others then count on."""
        row = [zlib.crc32(purpose.encode()), *values, *[0] * (_VALUE_COUNT - len(values))]
        self._awaited = self._meeting_count + 1
        with self.connection.talking(purpose):
            gathered = self._all_gather(torch.tensor(row, device="cpu"), self._watch_for(purpose))
            rows = [each.tolist() for each in gathered]
            self._meeting_count += 1
            self._collectives_at_meeting = _collective_count()
            if all(each[0] == row[0] for each in rows):
                yield [each[1 : 1 + len(values)] for each in rows]
                return
        purposes = self.gather(purpose)
        other = next(rank for rank, each in enumerate(purposes) if each != purposes[0])
        raise UnsupportedError(
            f"The ranks have parted ways: rank 0 is {purposes[0]} while rank {other} is "
            f"{purposes[other]}. {_SAME_CALLS}"
        )

    def _progress(self, *_: int) -> torch.Tensor:
        """Meetings, collectives in the default group since the last one, and what it awaits."""
        since = _collective_count() - self._collectives_at_meeting
        return torch.tensor([self._meeting_count, since, self._awaited], device="cpu")

    def _progress_of(self, rank: int) -> list[int]:
        theirs = torch.tensor([0, 0, _END], device="cpu")
        with suppress(EngineError):  # It has ended, which the connection reports.
            self.ask(rank, "its progress", theirs, requests.PROGRESS, 0, 0, 0, 0)
        return theirs.tolist()

    def _serve_at_exit(self, pid: int) -> None:
        """A script may end with rank 0 alone saving the optimizer, part of which is held here."""
        if pid != os.getpid():
            return
        self._awaited, since = _END, time.monotonic()
        has_failed = hasattr(sys, "last_value")

        def is_busy(rank: int) -> bool:
            return self._progress_of(rank)[2] <= self._meeting_count

        with closing(self.requests), suppress(KeyboardInterrupt):
            while not has_failed and any(map(is_busy, range(self.size))):
                if time.monotonic() > max(since, self.requests.last_busy) + _STAY_SECONDS:
                    break
                time.sleep(20 * _POLL_SECONDS)

    def _watch_for(self, purpose: str) -> Callable[[], None]:
        """For a rank that went past this meeting into a collective, where it waits for this one."""
        suspects: list[int] = []

        def is_ahead(rank: int) -> bool:
            theirs, mine = self._progress_of(rank), self._progress().tolist()
            return bool(theirs[0] == mine[0] and theirs[1] > mine[1])

        def check() -> None:
            suspects.extend(filter(is_ahead, set(range(len(self._addresses))) - {self.rank}))
            if suspects and suspects.count(suspects[-1]) >= _SUSPICIONS:
                raise UnsupportedError(
                    f"The ranks have parted ways: rank {self.rank} is {purpose} while rank "
                    f"{suspects[-1]} waits in a collective of torch.distributed. {_SAME_CALLS}"
                )

        return check

    @contextmanager
    def holding_requests(self) -> Iterator[None]:
        """Around a meeting and what this rank changes after it, which requests must wait for."""
        outer = self._changing_since
        try:
            self._changing_since = self._meeting_count if outer is None else outer
            yield
        finally:
            self._changing_since = outer

    def _catch_up(self, meeting_count: int) -> None:
        while (since := self._changing_since) is not None and since < meeting_count:
            time.sleep(_POLL_SECONDS)

    def ask(self, rank: int, what: str, out: torch.Tensor, *question: int) -> None:
        """Fill `out` from what `rank` serves under a topic. This rank may call it alone."""
        try:
            address, check = self._addresses[rank], self.connection.check_running
            requests.ask(address, out, check, self._meeting_count, *question)
        except OSError as error:
            raise EngineError(
                f"Rank {self.rank} cannot read {what} from rank {rank}, which holds it ({error}). "
                "Keep every rank running until then, as with torch.distributed.barrier()."
            ) from error

    def barrier(self) -> None:
        self.meet("waiting for the others")

    def gather(self, value: _T) -> list[_T]:
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        with self._meeting("comparing notes", len(data)) as sizes:
            padded = bytearray(data.ljust(max(size for (size,) in sizes)))
            gathered = self._all_gather(torch.frombuffer(padded, dtype=torch.uint8))
        return [pickle.loads(each.numpy().tobytes()) for each in gathered]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If any rank raises in this block, all do. The block itself must not communicate."""
        try:
            yield
        except Exception as error:
            ours = isinstance(error, FastOffloadError)
            self.gather((type(error), str(error)) if ours else (EngineError, repr(error)))
            raise
        except BaseException as interrupt:  # It must not wait for the others to be told.
            if self.size > 1:
                self.connection.hang_up(interrupt)
            raise
        failures: list[tuple[type[Exception], str] | None] = self.gather(None)
        for rank, failure in enumerate(failures):
            if failure:
                raise failure[0](f"On rank {rank}: {failure[1]}")

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """`tensor` is contiguous, and on any device. So are those of the next two."""
        if self.size == 1:
            return
        with self._meeting(f"taking {tensor.nbytes:,} bytes from rank {source}"):
            for piece in _pieces(tensor):
                on_cpu = piece.cpu()
                work = dist.broadcast(on_cpu, source, self.connection.group, async_op=True)
                self.connection.finish_collective(work)
                piece.copy_(on_cpu)

    def send(self, tensor: torch.Tensor, target: int) -> None:
        with self.connection.talking(f"sending to rank {target}"):
            for piece in _pieces(tensor):
                self.connection.finish_messages(
                    [dist.isend(piece.cpu(), target, self.connection.group)]
                )

    def receive(self, tensor: torch.Tensor, source: int) -> None:
        with self.connection.talking(f"receiving from rank {source}"):
            for piece in _pieces(tensor):
                on_cpu = piece if piece.is_cpu else torch.empty_like(piece, device="cpu")
                self.connection.finish_messages([dist.irecv(on_cpu, source, self.connection.group)])
                piece.copy_(on_cpu)

    def _all_gather(
        self, tensor: torch.Tensor, check: Callable[[], None] = lambda: None
    ) -> list[torch.Tensor]:
        # gloo's own thread writes the result, and would not share this one's inference mode.
        with torch.inference_mode(False):
            gathered = [torch.empty_like(tensor) for _ in range(self.size)]
            work = dist.all_gather(gathered, tensor.clone(), self.connection.group, async_op=True)
            self.connection.finish_collective(work, check)
        return gathered
