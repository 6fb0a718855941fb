"""The same seeded random model and batch for every system, built in seconds at any size."""

import zlib

import torch
from transformers import AutoModelForCausalLM, OPTConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from .job import Job

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# Small enough that filling a model adds nothing worth counting to RAM or GPU memory.
_CHUNK_COUNT = 1 << 24


def build_model(job: Job, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """Build on the default device. A wider `dtype` holds the same values as the job's own."""
    shape = job.shape
    config = OPTConfig(
        vocab_size=shape.vocabulary,
        max_position_embeddings=shape.positions,
        hidden_size=shape.width,
        ffn_dim=4 * shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        dropout=0.0,  # So that the systems' losses can be compared step by step.
        use_cache=False,
    )
    with no_init_weights():
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            config, dtype=dtype or DTYPES[job.dtype], attn_implementation="sdpa"
        )
    model.tie_weights()  # Skipped together with the initialization.
    count = sum(parameter.numel() for parameter in model.parameters())
    if count != shape.parameters:
        raise RuntimeError(f"built {count} parameters, but the floor assumes {shape.parameters}")
    _fill(model, job, config.init_std)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()
    return model


def build_batch(job: Job) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(job.seed)
    first_word = 4  # Lower ids are padding and the like.
    tokens = torch.randint(
        first_word, job.shape.vocabulary, (job.batch, job.sequence), generator=generator
    )
    return {"input_ids": tokens, "labels": tokens}


def build_device_batch(job: Job) -> dict[str, torch.Tensor]:
    return {name: tensor.to(DEVICE) for name, tensor in build_batch(job).items()}


@torch.no_grad()
def _fill(model: PreTrainedModel, job: Job, deviation: float) -> None:
    generator = torch.Generator(DEVICE)
    drawn = torch.empty(_CHUNK_COUNT, dtype=DTYPES[job.dtype], device=DEVICE)
    staging = torch.empty_like(drawn, device="cpu", pin_memory=drawn.is_cuda)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.fill_(0.0 if name.endswith("bias") else 1.0)
            continue
        generator.manual_seed(job.seed + zlib.crc32(name.encode()))
        for chunk in parameter.detach().view(-1).split(_CHUNK_COUNT):
            values = drawn[: len(chunk)].normal_(0.0, deviation, generator=generator)
            if chunk.device != values.device:
                # A direct copy would fault the destination's pages in on a single thread.
                values = staging[: len(chunk)].copy_(values)
            chunk.copy_(values)
