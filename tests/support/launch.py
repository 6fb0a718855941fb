"""Running a function on several ranks of this machine, over loopback."""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

HANG_SECONDS = 240
GRACE_SECONDS = 1  # For the other ranks to tell their side, once one has failed.

# Forked from a server that has imported everything, a rank starts in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("pytest", "torch", "torch._dynamo", "torch.testing._comparison"),
        *("transformers.trainer", "transformers.models.gpt2.modeling_gpt2"),
        *("fastoffload._frontends.trainer.mixin", "fastoffload._frontends.saving"),
    ]
)


def free_port():
    """Below the ports that the kernel hands out, which another test could get meanwhile."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", secrets.choice(range(10_000, 30_000))))
            return probe.getsockname()[1]


def _environment(rank, ranks, machines, port):
    per_machine = ranks // machines
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": rank % per_machine,
        "LOCAL_WORLD_SIZE": per_machine,
        "GROUP_RANK": rank // per_machine,
        "OMP_NUM_THREADS": 1,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_HOSTID": f"rank-{rank}",  # NCCL then lets several ranks use one GPU.
    }


def _become_rank(environment):
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    gc.freeze()  # Or each prepare() would walk all that the server has imported.


def _run_rank(environment, backend, call, result):
    _become_rank(environment)
    faulthandler.register(signal.SIGUSR2, file=result.with_suffix(".error").open("a"))
    try:
        if backend == "nccl":
            os.environ["LOCAL_RANK"] = "0"
            torch.cuda.set_device(0)
        dist.init_process_group(backend)
        function, args = pickle.loads(call)
        result.write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
        if backend == "nccl":  # A rank that left now could cut off NCCL's last message.
            dist.barrier(dist.new_group(backend="gloo"))
    except BaseException:
        result.with_suffix(".error").write_text(traceback.format_exc())
        sys.exit(1)


def _dump_stacks(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR2)
        time.sleep(0.5)


def launch(function, ranks, *args, machines=1, device=None):
    """Each rank's `function(*args)`. Ranks of different `machines` share no memory."""
    port, call = free_port(), pickle.dumps((function, args))
    backend = "nccl" if device is not None and device.type == "cuda" else "gloo"
    with tempfile.TemporaryDirectory() as directory:
        results = [Path(directory, f"{rank}.pickle") for rank in range(ranks)]
        processes = []
        for rank, result in enumerate(results):
            environment = os.environ | _environment(rank, ranks, machines, port)
            processes.append(
                _context.Process(target=_run_rank, args=(environment, backend, call, result))
            )
            processes[-1].start()
        deadline = time.monotonic() + HANG_SECONDS
        try:
            while alive := [process.sentinel for process in processes if process.is_alive()]:
                failed = any(process.exitcode for process in processes)
                if not wait(alive, GRACE_SECONDS if failed else deadline - time.monotonic()):
                    if not failed:
                        _dump_stacks(process.pid for process in processes if process.is_alive())
                    break
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = [f"{p.stem}: {p.read_text()}" for p in sorted(Path(directory).glob("*.error"))]
        assert set(codes) == {0}, "\n".join([f"exit codes {codes}", *errors])
        return [pickle.loads(result.read_bytes()) for result in results]


def _run_script(environment, call, errors):
    os.setsid()
    os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    _become_rank(environment)
    multiprocessing.set_start_method("fork", force=True)  # For data loaders, as in a script.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.register(signal.SIGUSR2, file=2)
    code = 0
    try:
        if int(environment["WORLD_SIZE"]) > 1:
            dist.init_process_group("gloo")
        function, args = pickle.loads(call)
        sys.modules["__main__"].kept = function(*args)
    except BaseException as error:
        traceback.print_exc()
        sys.modules["__main__"].kept, code = error, 1
        sys.last_value = error  # As the interpreter does.
    ctypes.pythonapi.Py_Exit(code)  # multiprocessing would skip exit handlers and destructors.


def sessions(leaders):
    """The live processes that `leaders` are, or have started."""
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            state, _, _, session = Path(f"/proc/{pid}/stat").read_text().split(")")[-1].split()[:4]
            if state != "Z" and int(session) in leaders:
                found.append(int(pid))
    return found


def until(condition, what, seconds=HANG_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.01)


class Job:
    """Ranks that nobody looks after: each has its own session, and ends as a script does.

    What `function` returns lives until the interpreter exits, like a script's globals.
    """

    def __init__(self, function, ranks, *args, machines=1):
        port, call = free_port(), pickle.dumps((function, args))
        self._directory = tempfile.TemporaryDirectory()
        self._errors = [Path(self._directory.name, f"{rank}.txt") for rank in range(ranks)]
        self._processes = []
        for rank, errors in enumerate(self._errors):
            errors.touch()
            environment = os.environ | _environment(rank, ranks, machines, port)
            process = _context.Process(target=_run_script, args=(environment, call, errors))
            process.start()
            self._processes.append(process)
        self.pids = [process.pid for process in self._processes]

    def is_running(self, rank):
        return self._processes[rank].is_alive()

    def end_of(self, rank, seconds=HANG_SECONDS):
        """Its exit code, and all that it wrote to stderr."""
        self._processes[rank].join(seconds)
        assert not self.is_running(rank), f"rank {rank} still runs after {seconds} s"
        return self._processes[rank].exitcode, self._errors[rank].read_text()

    def _stacks(self):
        """Each rank's stderr, ending with where it and its children are now."""
        _dump_stacks(sessions(self.pids))
        return "\n".join(f"rank {path.stem}:\n{path.read_text()}" for path in self._errors)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure is AssertionError:
            sys.stderr.write(self._stacks())
        for process in self._processes:
            process.kill()
            process.join()
        for pid in sessions(self.pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._directory.cleanup()
