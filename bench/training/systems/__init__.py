"""The systems that can be measured. Their modules are imported by child processes only."""

from typing import NamedTuple


class System(NamedTuple):
    title: str
    module: str
    function: str


# In running order: fastoffload's budget comes from the two before it.
SYSTEMS = {
    "compute": System("Forward and backward alone", "compute", "run"),
    "zero2": System("DeepSpeed ZeRO-2 offload", "zero", "run_stage2"),
    "fastoffload": System("fastoffload", "offload", "run"),
    "zero3": System("DeepSpeed ZeRO-3 offload", "zero", "run_stage3"),
    "fsdp2": System("PyTorch FSDP2 offload", "fsdp2", "run"),
    "stock": System("Stock Trainer", "stock", "run"),
}
CHECKPOINT_WRITER = System("The checkpoint", "checkpoint", "run")
