"""A tiny Llama, and LoRA adapters for it."""

import peft
import torch
import transformers

TOKENS = torch.arange(8, 24)[None]


def llama():
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.LlamaConfig(**shape, **ids, num_hidden_layers=3, vocab_size=300)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def lora(**settings):
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **settings)


def logits_of(model, device):
    with torch.no_grad():
        return model.eval()(TOKENS.to(device)).logits.float().cpu()
