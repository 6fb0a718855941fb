"""The systems that can be measured. Only a rank imports their modules."""

# By name, the module and its function, which takes a Job and a StepClock.
SYSTEMS = {
    "compute": "compute.run",  # Forward and backward alone.
    "fastoffload": "offload.run",
    "stock": "stock.run",
    "zero2": "zero_offload.run_stage2",
    "zero3": "zero_offload.run_stage3",
    "zero3-nvme": "zero_offload.run_stage3_nvme",
    "reflow": "zero_offload.run_reflow",
    "fsdp2": "fsdp2.run",
}
DEEPSPEED = ("zero2", "zero3", "zero3-nvme", "reflow")
ONE_RANK_ONLY = (*DEEPSPEED, "fsdp2")
WRITER = {"checkpoint": "offload.write_checkpoint"}  # Runs first in a job that loads its weights.
