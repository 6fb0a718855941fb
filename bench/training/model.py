"""The same seeded random model and batch for every system, built in seconds at any size."""

import zlib

import torch
from transformers import AutoModelForCausalLM, OPTConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from .job import Job
from .ranks import DEVICE, RANK

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_DEVIATION = 0.02  # OPT's own.
# Small enough that filling a model adds nothing worth counting to RAM or GPU memory.
_CHUNK_COUNT = 1 << 24


def build_model(job: Job, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """Build on the default device. A wider `dtype` holds the same values as the job's own."""
    model = build_empty_model(job, dtype)
    filler = Filler(job)
    for name, parameter in model.named_parameters():
        filler.fill(name, parameter.detach())
    return model


def load_model(job: Job) -> PreTrainedModel:
    assert job.checkpoint is not None
    return _for_training(AutoModelForCausalLM.from_pretrained(job.checkpoint), job)


def build_empty_model(job: Job, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """Its weights are never touched, so they take no RAM."""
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
    return _for_training(model, job)


def _for_training(model: PreTrainedModel, job: Job) -> PreTrainedModel:
    if job.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()
    return model


def build_tokens(job: Job) -> torch.Tensor:
    """The sequences of one step, on all ranks."""
    generator = torch.Generator().manual_seed(job.seed)
    first_word = 4  # Lower ids are padding and the like.
    size = job.ranks * job.accumulate * job.batch, job.sequence
    return torch.randint(first_word, job.shape.vocabulary, size, generator=generator)


def build_device_batch(job: Job, index: int = 0) -> dict[str, torch.Tensor]:
    """One of this rank's micro-batches."""
    tokens = build_tokens(job).split(job.batch)[index * job.ranks + RANK].to(DEVICE)
    return {"input_ids": tokens, "labels": tokens}


class Filler:
    """Draws weights on the GPU. A tensor's values depend on the seed and on its name alone."""

    def __init__(self, job: Job) -> None:
        self._seed = job.seed
        self._generator = torch.Generator(DEVICE)
        self._drawn = torch.empty(_CHUNK_COUNT, dtype=DTYPES[job.dtype], device=DEVICE)
        self._staging = torch.empty_like(self._drawn, device="cpu", pin_memory=self._drawn.is_cuda)

    def fill(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        if weight.dim() == 1:
            return weight.fill_(0.0 if name.endswith("bias") else 1.0)
        self._generator.manual_seed(self._seed + zlib.crc32(name.encode()))
        for chunk in weight.view(-1).split(_CHUNK_COUNT):
            values = self._drawn[: len(chunk)].normal_(0.0, _DEVIATION, generator=self._generator)
            if chunk.device != values.device:
                # A direct copy would fault the destination's pages in on a single thread.
                values = self._staging[: len(chunk)].copy_(values)
            chunk.copy_(values)
        return weight
