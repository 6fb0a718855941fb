"""Flags of `accelerate launch`, torchrun and deepspeed that have no counterpart in the help."""

import argparse
import os

# The variable through which each reaches Accelerate.
_PASSED_ON = {
    "mixed_precision": "ACCELERATE_MIXED_PRECISION",
    "dynamo_backend": "ACCELERATE_DYNAMO_BACKEND",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_optimizer_nvme_path": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_NVME_PATH",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "offload_param_nvme_path": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH",
    "fsdp_activation_checkpointing": "FSDP_ACTIVATION_CHECKPOINTING",
    "num_cpu_threads_per_process": "OMP_NUM_THREADS",
    "use_deepspeed": "ACCELERATE_USE_DEEPSPEED",
}
# Accelerate's names for flags of our own.
RENAMED = {
    "num_machines": "nnodes",
    "machine_rank": "node_rank",
    "main_process_ip": "master_addr",
    "main_process_port": "master_port",
}
# Beyond `use_deepspeed` and `gpu_ids`, these change nothing here.
SWITCHES = (
    *("use_deepspeed", "use_fsdp", "multi_gpu", "same_network", "quiet", "standalone"),
    *("no_python", "no_ssh", "no_ssh_check", "force_multi", "bind_cores_to_rank"),
)
WITH_VALUES = (
    *(name for name in _PASSED_ON if name not in SWITCHES),
    *("gpu_ids", "zero3_init_flag", "zero3_save_16bit_model", "deepspeed_multinode_launcher"),
    *("launcher", "monitor_interval", "start_method", "role"),
)


def apply(args: argparse.Namespace) -> None:
    """A flag wins over the file."""
    if args.config_file:
        from fastoffload._frontends.accelerate.launch import read_flags

        for name, value in read_flags(args.config_file).items():
            if getattr(args, RENAMED.get(name, name), False) is None:
                setattr(args, RENAMED.get(name, name), value)
    args.nnodes, args.node_rank = args.nnodes or 1, args.node_rank or 0
    if args.nproc is None and args.num_processes:
        args.nproc = max(args.num_processes // args.nnodes, 1)
    if args.gpu_ids not in (None, "all"):
        os.environ["CUDA_VISIBLE_DEVICES"] = str(args.gpu_ids)
    for name, variable in _PASSED_ON.items():
        if (value := getattr(args, name)) not in (None, "auto"):
            os.environ[variable] = str(value).lower() if isinstance(value, bool) else str(value)
