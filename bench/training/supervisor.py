"""Runs one system in a child process for each rank, and holds them to the job's limits."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .activity import Activity
from .job import Budget, Job
from .memory import MemoryMonitor, settled_used_bytes
from .preloader import Forked, Preloader
from .progress import Progress, Result
from .sizes import gib

Child = subprocess.Popen[bytes] | Forked

_SAMPLE_SECONDS = 0.1
_HEARTBEAT_SECONDS = 10


def run_system(system: str, job: Job, budget: Budget, **options: Any) -> Result:
    """`options` are those of `supervise`."""
    request = {
        "system": system,
        "job": dataclasses.asdict(job),
        "budget": dataclasses.asdict(budget),
    }
    command = [sys.executable, "-m", f"{__package__}.child", json.dumps(request)]
    return supervise(system, command, ranks=job.ranks, **options)


def supervise(
    label: str,
    command: list[str],
    *,
    ram_cap: int | None,
    timeout: float,
    idle_timeout: float | None = None,
    ranks: int = 1,
    preloader: Preloader | None = None,
    on_news: Callable[[Result], None] = lambda result: None,
) -> Result:
    """Run `command` on each rank, with one more argument: the descriptor for its events.

    `on_news` is given the unfinished result whenever that has grown. A `preloader` takes the place
    of the interpreter in a `command` that runs the child module, on one rank.
    """
    baseline_bytes = settled_used_bytes()
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        children: list[Child] = []
        events, outputs, start = [], [], time.monotonic()
        for rank in range(ranks):
            # Files rather than pipes, so that a child never waits for this process.
            event_path, output_path = Path(scratch, f"events{rank}"), Path(scratch, f"output{rank}")
            with event_path.open("ab") as event_sink, output_path.open("ab") as output_sink:
                child: Child
                if preloader:
                    child = preloader.fork(command[-1], event_path, output_path, scratch)
                else:
                    child = subprocess.Popen(
                        [*command, str(event_sink.fileno())],
                        stdin=subprocess.DEVNULL,
                        stdout=output_sink,
                        stderr=output_sink,
                        pass_fds=[event_sink.fileno()],
                        env=environment(ranks, rank) | {"TMPDIR": scratch},
                        start_new_session=True,
                    )
            stack.callback(child.wait)
            children.append(child)
            events.append(stack.enter_context(event_path.open("rb")))
            outputs.append(stack.enter_context(output_path.open("rb")))
        for child in children:
            stack.callback(_kill_group, child)

        progress = Progress(label, events, outputs, start)
        progress.result.preloaded = preloader is not None
        monitor = MemoryMonitor({child.pid for child in children}, baseline_bytes, ram_cap)
        error = _watch(children, progress, monitor, timeout, idle_timeout, on_news)
        if error and not monitor.over_cap:
            _dump_stacks(children)
        return progress.finish(error)


def environment(ranks: int = 1, rank: int = 0) -> dict[str, str]:
    settings: dict[str, object] = {
        "OMP_NUM_THREADS": max(len(os.sched_getaffinity(0)) // ranks, 1),
        "PYTHONUNBUFFERED": 1,
    }
    if ranks > 1:  # As torchrun sets them. The port is never opened.
        settings |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}
        settings |= {"LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    return os.environ | {name: str(value) for name, value in settings.items()}


def _watch(
    children: Sequence[Child],
    progress: Progress,
    monitor: MemoryMonitor,
    timeout: float,
    idle_timeout: float | None,
    on_news: Callable[[Result], None],
) -> str | None:
    """Return why the job failed or has to be ended, or None once it has succeeded."""
    activity = Activity()
    next_heartbeat = _HEARTBEAT_SECONDS
    while (statuses := [child.poll() for child in children]).count(0) < len(children):
        for rank, status in enumerate(statuses):
            if status:
                return (f"rank {rank} " if len(children) > 1 else "") + _describe_exit(status)
        has_news = progress.read()
        monitor.sample(timed=progress.result.startup_seconds is not None)
        _record_memory(progress.result, progress.phase, monitor)
        activity.sample(monitor.pss_bytes, has_news=has_news)
        if monitor.over_cap:
            return (
                f"passed the RAM cap in phase {progress.phase} (PSS {gib(monitor.peak_pss_bytes)}, "
                f"fall in MemAvailable {gib(monitor.peak_fall_bytes)})"
            )
        if progress.seconds > timeout:
            return f"timed out after {timeout:g} s"
        if idle_timeout and activity.idle_seconds > idle_timeout:
            return f"showed no sign of work for {idle_timeout:g} s in phase {progress.phase}"
        if progress.seconds > next_heartbeat:
            next_heartbeat, has_news = next_heartbeat + _HEARTBEAT_SECONDS, True
            memory = f"PSS {gib(monitor.pss_bytes)}, fall {gib(monitor.fall_bytes)}"
            progress.say(f"{progress.phase}: {memory}; so far {activity.describe()}")
        if has_news:
            on_news(progress.result)
        time.sleep(_SAMPLE_SECONDS)
    return None


def _record_memory(result: Result, phase: str, monitor: MemoryMonitor) -> None:
    result.peak_pss_bytes = monitor.peak_pss_bytes
    result.peak_available_fall_bytes = monitor.peak_fall_bytes
    peaks = result.ram_by_phase.setdefault(phase, {"pss_bytes": 0, "fall_bytes": 0})
    peaks["pss_bytes"] = max(peaks["pss_bytes"], monitor.pss_bytes)
    peaks["fall_bytes"] = max(peaks["fall_bytes"], monitor.fall_bytes)


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _dump_stacks(children: Sequence[Child]) -> None:
    """Those that still run print every thread's stack."""
    if running := [child for child in children if child.poll() is None]:
        for child in running:
            child.send_signal(signal.SIGUSR1)
        time.sleep(0.5)


def _kill_group(child: Child) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
