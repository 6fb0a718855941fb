"""Published model configurations, so that nothing has to be downloaded, and tiny ones for a CPU."""

from typing import Any

Shape = dict[str, Any]  # The arguments of AutoConfig.for_model.


def _decoder(kind: str, width: int, layers: int, heads: int, **rest: Any) -> Shape:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return {"model_type": kind, **sizes, **rest}


def _opt(width: int, layers: int, heads: int) -> Shape:
    return _decoder("opt", width, layers, heads, ffn_dim=4 * width)


def _whisper(width: int, layers: int, heads: int, vocabulary: int) -> Shape:
    stack = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    both = {f"{side}_{key}": stack[key] for side in ("encoder", "decoder") for key in stack}
    sizes = {"d_model": width, "vocab_size": vocabulary}
    return {"model_type": "whisper", "decoder_start_token_id": 1, **sizes, **both}


def _flan_t5(width: int, layers: int, heads: int, inner: int, vocabulary: int) -> Shape:
    sizes = {"d_model": width, "num_layers": layers, "num_heads": heads, "d_ff": inner}
    kind = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    return {"vocab_size": vocabulary, "decoder_start_token_id": 0, **sizes, **kind}


SHAPES: dict[str, Shape] = {
    "opt-125m": _opt(768, 12, 12),
    "opt-1.3b": _opt(2048, 24, 32),
    "opt-2.7b": _opt(2560, 32, 32),
    "opt-6.7b": _opt(4096, 32, 32),
    "opt-13b": _opt(5120, 40, 40),
    "opt-30b": _opt(7168, 48, 56),
    "llama-3.1-8b": _decoder("llama", 4096, 32, 32, num_key_value_heads=8, vocab_size=128256)
    | {"intermediate_size": 14336, "max_position_embeddings": 131072},
    "qwen3-30b-a3b": _decoder("qwen3_moe", 2048, 48, 32, num_key_value_heads=4, head_dim=128)
    | {"num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "glm-4-9b": {"model_type": "glm", "dtype": "bfloat16"},  # transformers' defaults.
    "whisper-large-v2": _whisper(1280, 32, 20, 51865),
    "flan-t5-xxl": _flan_t5(4096, 24, 64, 10240, 32128),
    "opt-tiny": _decoder("opt", 64, 2, 4, ffn_dim=128, vocab_size=256),
    "glm-tiny": _decoder("glm", 64, 2, 4, intermediate_size=128, head_dim=16, vocab_size=256),
    "whisper-tiny": _whisper(16, 1, 1, 256),
    # A GPU draws other dropout for each dtype, and this one's runs are compared across dtypes.
    "flan_t5-tiny": _flan_t5(64, 2, 1, 128, 256) | {"dropout_rate": 0.0},
}
