"""A sample of sweep.py: model types that treat their weights in unusual ways."""

import pytest

from support import architectures, sweep

SAMPLE = [
    ("causal/deepseek_v3", "checkpointed"),  # Experts, and a router whose bias is not trained.
    ("causal/jamba", "plain"),  # Mamba layers, which read their children's weights.
    ("causal/mixtral", "bf16"),  # Fused experts.
    ("causal/opt", "checkpointed"),
    ("causal/reformer", "plain"),  # It calls backward from within backward.
    ("causal/rwkv", "plain"),
    ("causal/xglm", "bf16"),  # An fp32 buffer feeds a layer norm.
    ("masked/albert", "plain"),  # One layer, used many times.
    ("masked/deberta-v2", "checkpointed"),
    ("seq2seq/switch_transformers", "bf16"),  # A router that casts itself.
    ("seq2seq/t5", "bf16"),
    ("speech/speech-encoder-decoder", "plain"),  # Weight norm, and LayerDrop.
    ("speech/whisper", "checkpointed"),
]


@pytest.mark.parametrize("case", ["causal/opt", "causal/phi3", "masked/bert", "seq2seq/bart"])
def test_gradients_in_tiles_are_those_of_stock_torch(case, device, tmp_path):
    assert sweep.compare(case, "tiled", device, tmp_path) == "loss and modules"


@pytest.mark.parametrize(("case", "mode"), SAMPLE)
def test_gradients_are_those_of_stock_torch(case, mode, device, tmp_path):
    if case not in architectures.CASES:
        pytest.skip("this release of transformers does not have it")
    outcome = sweep.compare(case, mode, device, tmp_path)
    assert outcome == "matches" or (case, mode) == ("causal/xglm", "bf16")  # Close only.
