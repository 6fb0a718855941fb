"""The same seeded random model and batch for every system, built in seconds at any size."""

import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from .inputs import config_of
from .jobs import Job

RANK = int(os.environ.get("RANK", "0"))
GPUS = torch.cuda.device_count()
DEVICE = torch.device("cuda", RANK % GPUS) if GPUS else torch.device("cpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
SCRATCH = Path(tempfile.gettempdir())  # The ranks share it, and their parent removes it.

_CHUNK_COUNT = 1 << 24  # Drawing adds nothing worth counting to RAM or GPU memory.


def build_empty(job: Job, dtype: torch.dtype | None = None) -> Any:
    """On the default device. The weights are not touched, so they take no RAM yet."""
    config = config_of(job.model)
    config.num_hidden_layers = job.layers or config.num_hidden_layers
    config.use_cache = False
    config.dropout = 0.0  # So that the systems' losses can be compared step by step.
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype or DTYPES[job.dtype], attn_implementation="sdpa"
        )
    model.tie_weights()  # Skipped together with the initialization.
    return model


def build(job: Job, dtype: torch.dtype | None = None) -> Any:
    """A wider `dtype` holds the same values as the job's own."""
    model = build_empty(job, dtype)
    draw(model, DTYPES[job.dtype])
    return model


@torch.no_grad()
def draw(model: torch.nn.Module, dtype: torch.dtype, deviation: float = 0.02) -> None:
    """On the GPU, a chunk at a time. A tensor's values depend on its name alone."""
    generator = torch.Generator(DEVICE)
    drawn = torch.empty(_CHUNK_COUNT, dtype=dtype, device=DEVICE)
    staging = torch.empty_like(drawn, device="cpu", pin_memory=drawn.is_cuda)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.fill_(0.0 if name.endswith("bias") else 1.0)
            continue
        generator.manual_seed(zlib.crc32(name.encode()))
        for chunk in weight.view(-1).split(_CHUNK_COUNT):
            values = drawn[: len(chunk)].normal_(0.0, deviation, generator=generator)
            if chunk.device != values.device:
                # A direct copy would fault the destination's pages in on a single thread.
                values = staging[: len(chunk)].copy_(values)
            chunk.copy_(values)


def for_training(model: Any, job: Job) -> Any:
    if job.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def tokens_of(job: Job) -> torch.Tensor:
    """The sequences of one step, on all ranks. The lowest ids are padding and the like."""
    words, size = config_of(job.model).vocab_size, (job.rows, job.sequence)
    return torch.randint(4, words, size, generator=torch.Generator().manual_seed(0))


def micro_batches(job: Job) -> list[dict[str, torch.Tensor]]:
    """This rank's."""
    batches = tokens_of(job).to(DEVICE).split(job.batch)[RANK :: job.ranks]
    return [{"input_ids": tokens, "labels": tokens} for tokens in batches]
