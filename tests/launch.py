"""Running a function on several ranks of this machine, over loopback."""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

HANG_SECONDS = 240
GRACE_SECONDS = 1  # For the other ranks to tell their side, once one has failed.

# Forked from a server that has imported everything, a rank starts in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "transformers.trainer", "fastoffload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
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


def _run_rank(environment, backend, call, result):
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    gc.freeze()  # Or each prepare() would walk all that the server has imported.
    try:
        if backend == "nccl":
            os.environ["LOCAL_RANK"] = "0"
            torch.cuda.set_device(0)
        dist.init_process_group(backend)
        function, args = pickle.loads(call)
        result.write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
    except BaseException:
        result.with_suffix(".error").write_text(traceback.format_exc())
        sys.exit(1)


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
                    assert failed, "the ranks hung"
                    break
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = [f"{p.stem}: {p.read_text()}" for p in sorted(Path(directory).glob("*.error"))]
        assert not any(codes), "\n".join([f"exit codes {codes}", *errors])
        return [pickle.loads(result.read_bytes()) for result in results]
