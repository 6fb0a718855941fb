"""A tiny model and a batch for any model type of transformers.

Each loses its width, and keeps enough depth for every kind of layer in a hybrid to be there.
"""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

_TASKS = {
    "causal": (transformers.AutoModelForCausalLM, "CAUSAL_LM"),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, "SEQ_TO_SEQ_CAUSAL_LM"),
    "masked": (transformers.AutoModelForMaskedLM, "MASKED_LM"),
    "speech": (transformers.AutoModelForSpeechSeq2Seq, "SPEECH_SEQ_2_SEQ"),
}
CASES = [
    f"{task}/{name}"
    for task, (_, table) in _TASKS.items()
    for name in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES")
]

WIDTH, HEADS, VOCABULARY, LENGTH, DEPTH = 64, 4, 128, 16, 8

# The most that a setting may be, by its name. The first pattern that matches wins.
_LIMITS = {
    r".*vocab(_size.*)?": VOCABULARY,
    r"(qk_rope|qk_nope|rotary)(_head)?_dim": 8,
    r".*(head_dim|head_size|d_head|d_kv|dim_head|kv_channels)": WIDTH // HEADS,
    r".*(heads|n_head|num_head)": HEADS,
    r".*(experts_per_tok(en)?|top_?k(_experts)?|moe_k|num_selected_experts)": 2,
    r"(n_group|topk_group|n_groups|mamba_n_?groups|.*shared_experts?)": 1,
    r".*(num_experts|num_local_experts|routed_experts|expert_num)": 4,
    r".*(rank|d_state|state_size)|(mamba_)?chunk_size": 8,
    r".*(intermediate|ffn|d_ff|dff|dim_ff|d_inner|n_inner|feed_forward_size|mlp_dim).*": WIDTH,
    r".*(hidden_(size|dim).*|d_model|d_latents|n_embd|emb(ed|edding)?_(dim|size)|_width)": WIDTH,
    r"adapter_(in_dim|out_dim|input_size)": WIDTH,
    r"dim|d_embed|.*conv_channels|.*_conv_channels|projection_dim|output_dim": WIDTH,
}
# For settings that a default config leaves as None, or lacks, although its model needs them.
_REQUIRED = {
    "vocab_size": VOCABULARY,
    "head_dim": WIDTH // HEADS,
    "num_key_value_heads": HEADS,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_BERT = {
    "model_type": "bert",
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
}
_DECODER = _BERT | {"is_decoder": True, "add_cross_attention": True}
_WAV2VEC = _BERT | {"model_type": "wav2vec2", "conv_dim": [16] * 7, "mask_time_prob": 0.0}
_MAMBA = {"mamba_n_heads": 8}
_INDEXER = {
    "indexer_n_heads": HEADS,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
_LATENT_ATTENTION = {
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "head_dim": 16,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
# By model type, wherever it is nested: what the rules above leave inconsistent.
_SETTINGS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 5]},
    "blenderbot": {"decoder_layers": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": HEADS}},
    "dory": {"n_input_layers": 2, "n_output_layers": 2, "n_recurrent_layers": DEPTH - 4},
    "dots3_note_text": {f"swa_{name}": size for name, size in _LATENT_ATTENTION.items()},
    "encoder-decoder": {"encoder": _BERT, "decoder": _DECODER},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 2 * WIDTH, "mamba_d_head": 16},
    "fun_asr_nano": {"adaptor_config": {"hidden_size": WIDTH, "intermediate_size": WIDTH // 4}},
    "gemma3n_text": {"intermediate_size": WIDTH, "num_kv_shared_layers": 2},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * (DEPTH // 2)},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (DEPTH // 2)},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimi": {"upsample_groups": WIDTH},
    "moonshine_streaming": {"num_key_value_heads": HEADS},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER,
    "perceiver": {"max_position_embeddings": LENGTH, "num_latents": 8},
    "reformer": {"axial_pos_embds_dim": (16, 48), "axial_pos_shape": (4, 4), "hash_seed": 0}
    # Its layers reseed the generator from the clock.
    | {f"{kind}_dropout_prob": 0.0 for kind in ("hidden", "local_attention_probs")},
    "speech-encoder-decoder": {"encoder": _WAV2VEC, "decoder": _DECODER},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2, "depths": (1,) * 7},
    "vibevoice_acoustic_tokenizer": {"num_filters": 2, "depths": (1,) * 7},
    "whisper": {"max_source_positions": 32},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * WIDTH // HEADS},
}


def _narrow(name, value, shallow):
    if type(value) is not int or value <= 0:
        return value
    if re.fullmatch(r".*(token_id|token_index|_idx)", name):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 16
    if shallow and re.fullmatch(r"(num_hidden|num|n|(num_)?(en|de)coder)_layers?", name):
        return min(value, DEPTH)
    limits = (limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))
    return min(value, next(limits, value))


def _settings(config, shallow):
    """The arguments that make a narrow config of the same kind. Derived ones follow from them."""
    settings = {}
    for name, parameter in inspect.signature(type(config).__init__).parameters.items():
        value = vars(config).get(config.attribute_map.get(name, name))
        if isinstance(value, transformers.PretrainedConfig):
            kind = {"model_type": value.model_type} if value.model_type else {}
            settings[name] = _settings(value, shallow) | kind
        elif value is None and name in _REQUIRED:
            settings[name] = _REQUIRED[name]
        elif type(value) in (int, bool) and _narrow(name, value, shallow) != parameter.default:
            settings[name] = _narrow(name, value, shallow)
    return settings | _SETTINGS.get(config.model_type, {})


def build(case, shallow=True):
    task, name = case.split("/")
    kind = transformers.CONFIG_MAPPING[name]
    is_composite = name.endswith("encoder-decoder")
    settings = _SETTINGS[name] if is_composite else _settings(kind(), shallow)
    config = kind(**copy.deepcopy(settings))
    if name == "reformer":
        config.is_decoder = task == "causal"
    if name.startswith("musicgen"):
        config = config.decoder
    if getattr(config, "use_mamba_kernels", False):
        config.use_mamba_kernels = False
    if name == "blt":
        config.use_cache = False
    if task in ("seq2seq", "speech"):
        for token in ("pad_token_id", "decoder_start_token_id"):
            if getattr(config, token, None) is None:
                setattr(config, token, 0)
    torch.manual_seed(0)
    if name.startswith("musicgen"):
        return getattr(transformers, type(config).__name__.replace("DecoderConfig", "ForCausalLM"))(
            config
        )
    return _TASKS[task][0].from_config(config).float().train()


def batch(case, model):
    task, name = case.split("/")
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(2, *shape, generator=generator)

    def tokens(*shape):
        return torch.randint(4, VOCABULARY - 16, (2, *shape), generator=generator)

    config = model.config
    text = tokens(LENGTH) % min(getattr(config, "vocab_size", None) or VOCABULARY, VOCABULARY)
    if name.startswith("musicgen"):
        return {"labels": tokens(LENGTH, config.num_codebooks)}
    if name == "git":
        size = config.vision_config.image_size
        return {"input_ids": text, "labels": text, "pixel_values": noise(3, size, size)}
    if name == "dia":
        codes = tokens(LENGTH, config.decoder_config.num_channels)
        return {"input_ids": text, "decoder_input_ids": codes, "labels": codes.mT.flatten(0, 1)}
    if name == "kyutai_speech_to_text":
        return {"input_ids": tokens(LENGTH, config.num_codebooks + 1), "labels": text}
    if name == "voxtral_realtime":
        return {"input_ids": text, "labels": text, "input_features": noise(128, 8 * LENGTH)}
    if task != "speech" or model.main_input_name == "input_ids":
        return {"input_ids": text, "attention_mask": torch.ones_like(text), "labels": text}
    if model.main_input_name != "input_features":
        return {model.main_input_name: noise(4000), "labels": text}
    bins = {"seamless_m4t": 160, "seamless_m4t_v2": 160, "speech_to_text": 80, "whisper": 80}
    features = noise(64, bins.get(name) or config.encoder_config.num_mel_bins)
    return {"input_features": features.mT if name == "whisper" else features, "labels": text}
