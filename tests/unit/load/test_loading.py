import threading
import time

import pytest
import torch
import transformers

import fastoffload
from fastoffload._sizes import MIB
from fastoffload._system.pages import resident_nbytes
from support import adamw, assert_same_bits, tiny_gpt2, weights_of
from support.launch import launch

SHAPE = {"n_layer": 24, "n_embd": 512, "n_head": 4, "vocab_size": 300}  # 290 MiB in fp32.


def builds_and_prepares(how, folder):
    """In its own process, so that memory freed by other tests cannot hide an allocation."""

    def watch():
        while True:
            peak[0] = max(peak[0], resident_nbytes("RssAnon") - start)
            time.sleep(0.002)

    adamw(tiny_gpt2())
    config = fastoffload.Config(swap_dir=folder, host_memory="48MiB")
    start, peak = resident_nbytes("RssAnon"), [0]
    threading.Thread(target=watch, daemon=True).start()
    with fastoffload.loading(config):
        if how == "from_config":
            model = tiny_gpt2(**SHAPE)
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    fastoffload.prepare(model, adamw(model), config, dtype=torch.bfloat16, device="cpu")
    return peak[0]


@pytest.mark.parametrize("how", ["from_config", "from_pretrained"])
@pytest.mark.slow
def test_a_model_six_times_the_budget_is_never_held_whole(how, tmp_path):
    if how == "from_pretrained":  # In fp16, so that every tensor is cast and none can be mapped.
        tiny_gpt2(**SHAPE).half().save_pretrained(tmp_path)
    [peak] = launch(builds_and_prepares, 1, how, tmp_path)
    print(f"{how}: peak {peak / MIB:.0f} MiB")
    assert peak < (48 + 64) * MIB  # The allowance is for the tensor in hand and the allocator.


def test_spilling_changes_no_value_and_leaves_no_file(tmp_path):
    with fastoffload.loading(fastoffload.Config(swap_dir=tmp_path, host_memory=0)):
        spilled = tiny_gpt2()
    assert not spilled.transformer.wte.weight.untyped_storage().resizable()
    assert_same_bits(weights_of(spilled), weights_of(tiny_gpt2()))
    assert list(tmp_path.iterdir()) == []


def test_without_swap_a_model_over_the_budget_is_refused():
    config = fastoffload.Config(host_memory="200KiB")
    with pytest.raises(fastoffload.BudgetError, match="swap_dir"), fastoffload.loading(config):
        tiny_gpt2()
    assert tiny_gpt2().num_parameters() == 171_328


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_fp32_checkpoint_gives_the_masters_its_precision(dtype, device, tmp_path):
    tiny_gpt2().save_pretrained(tmp_path)
    config = fastoffload.Config(swap_dir=tmp_path, host_memory="1MiB")
    with fastoffload.loading(config):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    fastoffload.prepare(model, None, config, device=device)  # As an evaluation before training.
    _, optimizer = fastoffload.prepare(model, adamw(model), config, dtype=dtype, device=device)
    masters = {name: optimizer.master_weight(param) for name, param in model.named_parameters()}
    torch.testing.assert_close(masters, weights_of(tiny_gpt2()), rtol=0, atol=0)
    assert model.dtype == torch.float32
