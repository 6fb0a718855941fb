"""Interleaved micro-batches. Each has a thread, for a stack of its own, and only one ever runs.

Each also has its own random numbers, since a checkpoint rewinds them for its recomputation.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from queue import SimpleQueue
from typing import Any

import torch

from fastoffload._system import affinity
from fastoffload._system.threads import starting_thread

_SEEDS = 1 << 62


class _Cancelled(BaseException):
    pass


class _Here(threading.local):
    member: "MicroBatch | None" = None


_here = _Here()


def current() -> "MicroBatch | None":
    return _here.member


def current_index() -> int:
    """0 outside a group too."""
    return _here.member.index if _here.member else 0


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


class _Runner:
    """Kept between steps, since torch keeps cuDNN's plans and cuBLAS's workspace by thread."""

    def __init__(self) -> None:
        self.members: SimpleQueue[MicroBatch | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="fo-micro-batch", daemon=True)
        with starting_thread("a micro-batch of a group"):
            self.thread.start()

    def _serve(self) -> None:
        while member := self.members.get():
            member.live()
            del member


_idle_runners: list[_Runner] = []
os.register_at_fork(after_in_child=_idle_runners.clear)


class MicroBatch:
    def __init__(self, index: int, function: Callable[[], Any], device: torch.device) -> None:
        self._cpus = os.sched_getaffinity(0)
        self.index = index
        self.is_done = False
        self.result: Any = None
        self._function = function
        self._error: BaseException | None = None
        self._is_cancelled = False
        self.is_running = False
        # To wake the caller, and the thread. A token too many does no harm, so Ctrl-C does none.
        self._bells: tuple[SimpleQueue[None], ...] = SimpleQueue(), SimpleQueue()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        kind = device.type
        autocast = torch.is_autocast_enabled(kind)  # The caller's. A thread inherits none.
        self._autocast = torch.autocast(kind, torch.get_autocast_dtype(kind)) if autocast else None
        self._generators = _generators(device)
        seed = int(torch.randint(_SEEDS, (), device="cpu"))
        self._states = [
            torch.Generator(each.device).manual_seed(seed).get_state() for each in self._generators
        ]
        self._runner: _Runner | None = None
        self._has_failed = False

    def _hand_over(self, *, to_thread: bool) -> None:
        self.is_running = to_thread
        self._bells[to_thread].put(None)

    def _await(self, *, thread_runs: bool) -> None:
        while self.is_running != thread_runs and not self.is_done:
            self._bells[thread_runs].get()

    def live(self) -> None:
        """On its thread."""
        _here.member = self
        try:
            affinity.confine(self._cpus)
            if self._stream:
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            # Or every backward pass would run on autograd's one thread for the GPU.
            with torch.autograd.set_multithreading_enabled(False), self._autocast or nullcontext():
                self.result = self._function()
        except BaseException as error:
            self._error, self._has_failed = error, True
        _here.member = None
        self.is_done = True
        self._hand_over(to_thread=False)

    def pause(self) -> None:
        """On its thread. Returns when it is resumed."""
        if not self._is_cancelled:
            self._hand_over(to_thread=False)
            self._await(thread_runs=True)
        if self._is_cancelled:
            raise _Cancelled

    def resume(self) -> None:
        """Run it until it yields or ends, and raise what it raised."""
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        self._hand_over(to_thread=True)
        if self._runner is None:
            self._runner = _idle_runners.pop() if _idle_runners else _Runner()
            self._runner.members.put(self)
        self._await(thread_runs=False)
        self._states = [generator.get_state() for generator in self._generators]
        error, self._error = self._error, None
        if error:
            try:
                raise error
            finally:
                del error  # Its traceback holds this frame, and the activations with it.

    def end(self) -> None:
        """Unwind it, if it has not ended."""
        self._is_cancelled = True
        runner, self._runner = self._runner, None
        if runner and self.is_done and not self._has_failed:
            _idle_runners.append(runner)
        elif runner:  # Autograd would keep what is left of a failed pass queued on that thread.
            runner.members.put(None)
            while runner.thread.is_alive():
                self._hand_over(to_thread=True)
                runner.thread.join(0.05)
        self._error = None


@contextmanager
def interleaving(
    functions: Sequence[Callable[[], Any]], device: torch.device
) -> Iterator[list[MicroBatch]]:
    """The caller's random numbers advance by one draw for each function."""
    with ExitStack() as endings:
        if device.type == "cuda":  # Not where the CPU itself computes, with threads of its own.
            endings.enter_context(affinity.on_one_cpu())
        members = [MicroBatch(index, function, device) for index, function in enumerate(functions)]
        for generator in _generators(device):
            endings.callback(generator.set_state, generator.get_state())
        for member in members:
            endings.callback(member.end)
        try:
            yield members
        finally:
            for member in members:
                if member.is_running:  # As after Ctrl-C. It must stop before another unwinds.
                    member.end()
