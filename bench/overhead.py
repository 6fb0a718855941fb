"""What the engine adds to the training thread's work for each layer. It needs no GPU.

The model has OPT-2.7B's 32 layers at a width of 16, so arithmetic and copies take no time, and
what is left is the Python that bounds a small batch on a GPU.
"""

import argparse
import statistics
import time

import torch
import transformers

import fastoffload

_LAYERS = 32
_VOCABULARY = 64
_STREAMING = "600 KiB"  # Of device memory: too little to keep the layers.


def _build() -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.OPTConfig(
        vocab_size=_VOCABULARY,
        hidden_size=16,
        ffn_dim=64,
        num_hidden_layers=_LAYERS,
        num_attention_heads=2,
        use_cache=False,
    )
    model: transformers.PreTrainedModel = transformers.AutoModelForCausalLM.from_config(config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()
    return model


def _seconds_per_layer(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    """Of this thread alone, so neither the workers nor other programs count."""
    start = time.thread_time()
    model(input_ids=tokens, labels=tokens).loss.backward()
    seconds = time.thread_time() - start
    model.zero_grad()
    return seconds / _LAYERS


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overhead", description=__doc__)
    parser.add_argument("--passes", type=int, default=50, help="of each model, in turns")
    passes = parser.parse_args(argv).passes
    if passes < 1:
        parser.error(f"--passes {passes} must be at least 1")
    torch.set_num_threads(1)
    stock, ours = _build(), _build()
    config = fastoffload.Config(gpu_memory=_STREAMING, threads=1, verbose=False)
    _, optimizer = fastoffload.prepare(
        ours, torch.optim.AdamW(ours.parameters()), config, device="cpu"
    )
    tokens = torch.randint(_VOCABULARY, (1, 4))
    rounds = [[_seconds_per_layer(m, tokens) for m in (stock, ours)] for _ in range(passes + 1)]
    plain, offloaded = map(statistics.median, zip(*rounds[1:], strict=True))
    moved = optimizer.stats()["h2d_bytes"] // (passes + 1)
    print(
        f"A layer's forward and backward: {plain * 1e3:.2f} ms in stock torch, "
        f"{offloaded * 1e3:.2f} ms with fastoffload ({offloaded / plain:.2f}x). "
        f"A pass fetches {moved} bytes."
    )


if __name__ == "__main__":
    main()
