"""The systems that can be measured. Their modules are imported by child processes only."""

from typing import NamedTuple


class System(NamedTuple):
    title: str
    module: str
    function: str
    moments: str | None = None  # In place of the job's.


# In running order: fastoffload's budget comes from those before it.
SYSTEMS = {
    "compute": System("Forward and backward alone", "compute", "run"),
    "zero2": System("DeepSpeed ZeRO-2 offload", "zero", "run_stage2"),
    "zero3-disk": System("DeepSpeed ZeRO-3, pipelined disk", "zero", "run_stage3_on_disk"),
    "fastoffload": System("fastoffload", "offload", "run"),
    "fastoffload-8bit": System("fastoffload, 8-bit moments", "offload", "run", "8bit"),
    "zero3": System("DeepSpeed ZeRO-3 offload", "zero", "run_stage3"),
    "fsdp2": System("PyTorch FSDP2 offload", "fsdp2", "run"),
    "stock": System("Stock Trainer", "stock", "run"),
}
OURS = ("fastoffload", "fastoffload-8bit")
OFFLOADING_PEERS = ("zero2", "zero3-disk")  # The first that ran sets fastoffload's budget.
PEERS = (*OFFLOADING_PEERS, "stock")  # The first that ran is what fastoffload is compared with.
CHECKPOINT_WRITER = System("The checkpoint", "checkpoint", "run")
