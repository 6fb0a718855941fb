"""The process group that the peers need even on one GPU."""

import os
import tempfile

import torch.distributed

from ..ranks import DEVICE


def init_process_group(cuda_backend: str) -> None:
    # Without all of these DeepSpeed looks for an MPI launcher. The port is never opened.
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # A file, unlike a port, cannot clash with another job. The parent removes TMPDIR.
    store = os.path.join(tempfile.mkdtemp(), "store")
    torch.distributed.init_process_group(
        cuda_backend if DEVICE.type == "cuda" else "gloo",
        init_method=f"file://{store}",
        rank=0,
        world_size=1,
    )
