"""Small models, budgets that force each placement, and training loops to compare."""

import copy
import dataclasses

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastoffload
from fastoffload import _native
from fastoffload._system import limits

PLACEMENTS = ("ram", "part-swap", "all-swap", "device", "device-state")
_GPU_ACTIVATIONS = 8 << 30


def _whatever_else_is_on_the_gpu(*args, real=limits.device_budget):
    """A stock model beside ours would take all of a tiny budget. It counts as activations."""
    found = real(*args)
    return dataclasses.replace(found, taken=0) if found.activations == _GPU_ACTIVATIONS else found


limits.device_budget = _whatever_else_is_on_the_gpu


def budget(placement, model, device, swap_dir, dtype=torch.float32, **settings):
    """A Config under which `model`, trained in `dtype`, gets `placement`."""
    counts = [param.numel() for param in model.parameters()]
    padding = 4096 * len(counts)
    weights = sum(counts) * dtype.itemsize + padding
    everything = 16 * sum(counts) + 5 * padding
    streaming = 2 * (max(counts) * 4 + 4096)
    staging = 2 * _native.staging_nbytes(max(counts)) + everything // 1024  # With checksums.
    on_device, in_ram = {
        "ram": (streaming, "auto"),
        "part-swap": (streaming + weights // 2, staging + everything // 2),
        "all-swap": (streaming, staging),
        "device": (3 * weights, "auto"),
        "device-state": (2 * everything, staging),
    }[placement]
    activations = _GPU_ACTIVATIONS if device.type == "cuda" else 0
    return fastoffload.Config(
        swap_dir=swap_dir if "swap" in placement else None,
        host_memory=in_ram,
        gpu_memory=on_device + activations,
        activation_memory=activations,
        verbose=False,
        **settings,
    )


class Net(nn.Module):
    """A small language model with a tied head, in plain torch."""

    def __init__(self, width=48, depth=4, vocabulary=101, reentrant=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.reentrant = reentrant
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 2 * width),
                nn.GELU(),
                nn.Linear(2 * width, width),
            )
            for _ in range(depth)
        )
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)

    def hidden(self, tokens, skip=()):
        x = self.embed(tokens)
        for index, layer in enumerate(self.layers):
            if index in skip:
                continue
            if self.reentrant is None:
                x = x + layer(x)
            else:
                x = x + checkpoint(layer, x, use_reentrant=self.reentrant)
        return x

    def forward(self, tokens, skip=()):
        return next_token_loss(self.head(self.hidden(tokens, skip)), tokens)


def next_token_loss(logits, tokens):
    return nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten()
    )


def batches(count, device, vocabulary=101, shape=(4, 12)):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocabulary, shape, generator=generator).to(device) for _ in range(count)]


def adamw(model):
    # A large eps, since Adam would blow rounding noise in a near-zero gradient up to a full step.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1, eps=1e-5)


def offload(model, device, swap_dir, placement="part-swap", make=adamw, dtype=None, **settings):
    """A copy of `model` on the engine, with its optimizer."""
    model = copy.deepcopy(model)
    config = budget(placement, model, device, swap_dir, dtype or torch.float32, **settings)
    return fastoffload.prepare(model, make(model), config, dtype=dtype, device=device)


def stock(model, device, make=adamw):
    """A copy of `model` in plain torch, with its optimizer."""
    model = copy.deepcopy(model).to(device)
    return model, make(model)


def train(model, optimizer, data, *, accumulate=1, clip=0.5, loss_of=None, after_step=None):
    """The same loop for either. Returns the losses and the gradient norms."""
    offloaded = isinstance(optimizer, fastoffload.OffloadOptimizer)
    losses, norms = [], []
    for index, batch in enumerate(data):
        loss = (loss_of(model, batch) if loss_of else model(batch)) / accumulate
        (optimizer.scale(loss) if offloaded else loss).backward()
        losses.append(loss.item())
        if (index + 1) % accumulate:
            continue
        if offloaded:
            norms.append(optimizer.clip_grad_norm_(clip).item())
        else:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(model, optimizer)
    return losses, norms


def weights_of(model):
    return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def assert_close_weights(model, reference):
    torch.testing.assert_close(weights_of(model), weights_of(reference), rtol=1e-4, atol=2e-5)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def tiny_gpt2(**overrides):
    torch.manual_seed(0)
    shape = {"n_layer": 3, "n_embd": 64, "n_head": 4, "vocab_size": 300, "n_positions": 32}
    config = transformers.GPT2Config(**(shape | overrides), bos_token_id=0, eos_token_id=1)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def tiny_t5():
    torch.manual_seed(0)
    shape = {"num_layers": 2, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_heads": 4}
    config = transformers.T5Config(**shape, vocab_size=300, decoder_start_token_id=0)
    return transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")


def token_dataset(rows=80, length=16, vocabulary=300):
    tokens = torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(2))
    return [{"input_ids": row, "labels": row} for row in tokens]


def arguments(output_dir, device, cls=transformers.TrainingArguments, **overrides):
    settings = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "use_cpu": device.type == "cpu",
    }
    return cls(str(output_dir), **(settings | overrides))


def logged(trainer, key):
    return [float(row[key]) for row in trainer.state.log_history if key in row]
