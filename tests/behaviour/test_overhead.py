"""What a layer costs in Python. It counts calls, so it needs no clock."""

import sys
from pathlib import Path

import pytest
import torch
import transformers

import fastoffload
from support import Net, adamw, batches, offload, train

PACKAGE = str(Path(fastoffload.__file__).parent)
LAYER_NBYTES = 2 * 12 * 64 * 64


def calls_in_a_step(layer_count, checkpointing):
    shape = {"hidden_size": 64, "ffn_dim": 256, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.OPTConfig(
        **shape, num_hidden_layers=layer_count, max_position_embeddings=8, use_cache=False
    )
    model = transformers.OPTForCausalLM(config).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    budget = fastoffload.Config(gpu_memory="600KiB", verbose=False)
    model, optimizer = fastoffload.prepare(
        model, adamw(model), budget, dtype=torch.bfloat16, device="cpu"
    )
    tokens, count = torch.randint(64, (1, 8)), 0

    def note(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_code.co_filename.startswith(PACKAGE)

    for profile in (None, None, note):
        fetched = optimizer.stats()["h2d_bytes"]
        sys.setprofile(profile)
        try:
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.clip_grad_norm_(1.0, parameters=model.parameters())
            optimizer.step()
            model.zero_grad()
        finally:
            sys.setprofile(None)
    return count, optimizer.stats()["h2d_bytes"] - fetched


@pytest.mark.parametrize("checkpointing", [True, False])
def test_a_streamed_opt_layer_costs_at_most_300_calls(checkpointing, record_property):
    few, many = (calls_in_a_step(count, checkpointing) for count in (8, 16))
    calls, fetched = ((more - less) / 8 for less, more in zip(few, many, strict=True))
    record_property("calls", calls)
    assert fetched > 1.5 * LAYER_NBYTES  # For forward and for backward.
    assert calls <= 300


def test_a_resident_layer_makes_no_tensor_or_node_for_its_weights(device, tmp_path):
    model, optimizer = offload(Net(reentrant=False), device, tmp_path, "device")
    linear, seen = model.layers[1][1], []
    linear.register_forward_pre_hook(lambda module, _: seen.append(module.weight))
    train(model, optimizer, batches(2, device))
    assert len(seen) == 4  # Forward and recomputation, twice.
    assert all(weight is seen[0] for weight in seen)
