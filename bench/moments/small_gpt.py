"""A GPT with few tensors and few kernels, so that Python can launch many steps a second."""

import torch
from torch import nn
from torch.nn import functional

HEAD_WIDTH = 64


class _Linear(nn.Linear):
    """Most CPUs multiply 16-bit matrices ten times more slowly than they do fp32 ones."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_cpu:
            return functional.linear(x.float(), self.weight.float()).to(x.dtype)
        return super().forward(x)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.qkv = _Linear(width, 3 * width)
        self.out = _Linear(width, width)
        self.feed_norm = nn.LayerNorm(width, bias=False)
        self.up = _Linear(width, 4 * width)
        self.down = _Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        fed: torch.Tensor = x + self.down(functional.gelu(self.up(self.feed_norm(x))))
        return fed


class SmallGPT(nn.Module):
    """Its embedding is not tied, so the rows of rare tokens go many steps without a gradient."""

    def __init__(self, vocabulary: int, positions: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(positions, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = _Linear(width, vocabulary)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each token but the first."""
        inputs, targets = batch[:, :-1], batch[:, 1:]
        places = torch.arange(inputs.shape[1], device=batch.device)
        logits = self.head(self.norm(self.blocks(self.tokens(inputs) + self.positions(places))))
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
