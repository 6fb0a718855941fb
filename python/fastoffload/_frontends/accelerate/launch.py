"""What `fastoffload run` takes over from `accelerate launch`."""

from typing import Any

from accelerate.commands.config.config_args import load_config_from_file
from accelerate.utils import check_cuda_p2p_ib_support

from fastoffload.errors import ConfigError, UnsupportedError


def has_peer_access() -> bool:
    return bool(check_cuda_p2p_ib_support())


def read_flags(path: str) -> dict[str, Any]:
    """The flags of `accelerate launch` that a file from `accelerate config` stands for."""
    try:
        saved = load_config_from_file(path).to_dict()
    except Exception as error:  # YAML's, and those of each field's own check.
        raise ConfigError(f"--config-file {path!r} cannot be read: {error}") from error
    kind = saved["distributed_type"]
    if kind in ("MEGATRON_LM", "XLA") or saved.get("parallelism_config"):
        raise UnsupportedError(
            f"{path!r} asks for distributed_type={kind} or a parallelism_config, which fastoffload "
            "does not support. Use MULTI_GPU, DEEPSPEED or FSDP alone."
        )
    blocks = ("deepspeed_config", "fsdp_config", "dynamo_config")
    flags = {key: value for block in blocks for key, value in saved.get(block, {}).items()}
    return {**saved, **flags, "use_deepspeed": kind == "DEEPSPEED" or None}
