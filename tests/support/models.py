"""Small models, and data for them."""

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

CPU = torch.device("cpu")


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


def tiny_mixtral(seed=0):
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(
        num_hidden_layers=2,
        hidden_size=48,
        intermediate_size=56,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        vocab_size=300,
        attention_dropout=0.1,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
        for name in ("dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model
