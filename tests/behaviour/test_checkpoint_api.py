"""save_checkpoint, load_checkpoint and export_fp32, and what they make of a damaged file."""

import copy
import os

import pytest
import torch
import transformers
from torch import nn

import fastoffload
from fastoffload._files import jobs
from support import (
    CPU,
    PLACEMENTS,
    Net,
    assert_same_bits,
    batches,
    offload,
    tiny_gpt2,
    tiny_mixtral,
    tiny_t5,
    train,
    weights_of,
)
from support.checkpoints import whole_state

AUTO = transformers.AutoModelForCausalLM


def trained(tmp_path, placement="part-swap", device=CPU, model=None, steps=2, **settings):
    settings = {"dtype": torch.bfloat16, "initial_loss_scale": 512} | settings
    model, optimizer = offload(model or Net(), device, tmp_path, placement, **settings)
    is_hf = isinstance(model, transformers.PreTrainedModel)
    loss_of = (lambda m, batch: m(input_ids=batch, labels=batch).loss) if is_hf else None
    train(model, optimizer, batches(steps, device), loss_of=loss_of)
    return model, optimizer


def masters_of(model, optimizer):
    return {name: optimizer.master_weight(param) for name, param in model.named_parameters()}


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_loop_carries_on_with_the_same_bits(placement, device, tmp_path):
    first = trained(tmp_path, placement, device, dtype=torch.float16)
    first[1].param_groups[0].update(lr=3e-3, betas=(0.8, 0.9))
    fastoffload.save_checkpoint(tmp_path / "saved", *first)
    # It has a past of its own, a stale weight on the device and state that was read ahead.
    second = trained(
        tmp_path, placement, device, Net(seed=1), 3, dtype=torch.float16, initial_loss_scale=64
    )
    second[0](batches(1, device)[0]).backward()
    fastoffload.load_checkpoint(tmp_path / "saved", *second)
    second[1].zero_grad()
    assert second[1].param_groups[0]["betas"] == (0.8, 0.9)
    assert train(*first, batches(2, device)) == train(*second, batches(2, device))
    assert_same_bits(whole_state(*second), whole_state(*first))


@pytest.mark.parametrize(
    ("before", "after"), [("fp32", "8bit"), ("8bit", "fp32"), ("8bit", "8bit")]
)
def test_tensors_of_many_pieces_load_under_other_moments(before, after, tmp_path):
    """`load_state_dict`, which converts whole tensors in memory, is the reference."""
    net = Net(width=33, depth=1, vocabulary=70_001)
    data = batches(1, CPU, shape=(1, 4))
    first = offload(net, CPU, tmp_path, "all-swap", dtype=torch.bfloat16, moments=before)
    train(*first, data)
    fastoffload.save_checkpoint(tmp_path / "saved", *first)
    loaded = offload(net, CPU, tmp_path, "all-swap", dtype=torch.bfloat16, moments=after)
    fastoffload.load_checkpoint(tmp_path / "saved", *loaded)
    reference = offload(net, CPU, tmp_path, "ram", dtype=torch.bfloat16, moments=after)
    reference[0].load_state_dict(first[0].state_dict())
    reference[1].load_state_dict(first[1].state_dict())
    assert_same_bits(whole_state(*loaded), whole_state(*reference))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_another_dtype_keeps_the_master_weights(dtype, tmp_path):
    first = trained(tmp_path)
    fastoffload.save_checkpoint(tmp_path / "saved", *first)
    second = trained(tmp_path, "all-swap", dtype=dtype, steps=0)
    fastoffload.load_checkpoint(tmp_path / "saved", *second)
    torch.testing.assert_close(masters_of(*second), masters_of(*first), rtol=0, atol=2**-40)


def test_a_parameter_that_never_had_a_gradient_starts_from_zeros(tmp_path):
    first = offload(Net(), CPU, tmp_path, dtype=torch.bfloat16)
    train(*first, batches(1, CPU), loss_of=lambda model, batch: model(batch, skip=[1]))
    fastoffload.save_checkpoint(tmp_path / "saved", *first)
    second = trained(tmp_path, "all-swap")
    fastoffload.load_checkpoint(tmp_path / "saved", *second)
    for each in (first, second):
        train(*each, batches(1, CPU))
    assert_same_bits(whole_state(*second), whole_state(*first))


def test_buffers_frozen_weights_and_extras_come_back(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 1))
        model[0].requires_grad_(False)
        model.register_parameter("nothing", nn.Parameter(torch.empty(0, 3)))
        model.register_parameter("scalar", nn.Parameter(torch.randn(())))
        return offload(model, CPU, tmp_path, "all-swap")

    model, optimizer = build()
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    train(model, optimizer, [torch.randn(4, 5)], loss_of=lambda m, x: m(x).sum() * m.scalar)
    extra = {"schedule": schedule.state_dict(), "rng": torch.get_rng_state(), "at": (1, None, "a")}
    fastoffload.save_checkpoint(tmp_path / "saved", model, optimizer, extra=extra)
    other = build()
    loaded = fastoffload.load_checkpoint(tmp_path / "saved", *other)
    assert_same_bits(loaded.pop("rng"), extra.pop("rng"))
    assert loaded == extra
    assert_same_bits(copy.deepcopy(other[0].state_dict()), copy.deepcopy(model.state_dict()))


def test_a_group_setting_that_needs_pickle_is_left_out_and_said_so(tmp_path):
    model, optimizer = trained(tmp_path, "ram")
    optimizer.param_groups[0]["decay_of"] = print
    with pytest.warns(UserWarning, match="decay_of"):
        fastoffload.save_checkpoint(tmp_path / "saved", model, optimizer)
    fastoffload.load_checkpoint(tmp_path / "saved", model, optimizer)
    assert optimizer.param_groups[0]["decay_of"] is print


def test_the_weights_load_into_a_model_that_no_engine_has(tmp_path):
    model, _ = trained(tmp_path)
    fastoffload.save_checkpoint(tmp_path / "saved", model)
    plain = Net(seed=1)
    fastoffload.load_checkpoint(tmp_path / "saved", plain)
    assert_same_bits(weights_of(plain), weights_of(model))


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(tiny_gpt2, torch.bfloat16), (tiny_mixtral, torch.bfloat16), (tiny_t5, torch.float16)],
)
def test_fp32_weights_export_from_training_and_from_a_checkpoint(make, dtype, device, tmp_path):
    model, optimizer = trained(tmp_path, "part-swap", device, make(), dtype=dtype)
    fastoffload.export_fp32(tmp_path / "live", model)
    fastoffload.save_checkpoint(tmp_path / "saved", model, optimizer)
    reloaded = type(model).from_pretrained(tmp_path / "saved", dtype="auto")
    fastoffload.export_fp32(tmp_path / "later", reloaded, checkpoint=tmp_path / "saved")
    for name in ("live", "later"):
        exported = type(model).from_pretrained(tmp_path / name, dtype="auto")
        assert_same_bits(weights_of(exported), masters_of(model, optimizer))
        is_tied = exported.lm_head.weight is exported.get_input_embeddings().weight
        assert is_tied == (make is not tiny_mixtral)


def test_shards_and_bin_files_load(tmp_path):
    expected = tiny_gpt2()
    expected.save_pretrained(tmp_path / "shards", max_shard_size="200KB")
    (tmp_path / "bin").mkdir()
    torch.save(expected.state_dict(), tmp_path / "bin" / "pytorch_model.bin")
    for name in ("shards", "bin"):
        model, optimizer = trained(tmp_path, "all-swap", model=tiny_gpt2())
        fastoffload.load_checkpoint(tmp_path / name, model)
        assert_same_bits(masters_of(model, optimizer), weights_of(expected))


def test_bad_arguments_are_named_and_nothing_is_replaced(tmp_path):
    model, optimizer = trained(tmp_path, "ram")
    (tmp_path / "notes").touch()
    fastoffload.save_checkpoint(tmp_path / "model", model)
    save, load, new = fastoffload.save_checkpoint, fastoffload.load_checkpoint, tmp_path / "new"
    for call, named in [
        (lambda: save(tmp_path, model), "is not a checkpoint"),
        (lambda: save(model, new), "directory is a Net"),
        (lambda: save(new, model, torch.optim.SGD(Net().parameters())), "optimizer is a SGD"),
        (lambda: save(new, model, extra={"f": [print]}), r"extra\['f'\]\[0\]"),
        (lambda: load(new, model), "not a directory"),
        (lambda: load(tmp_path, model), "has no model.safetensors"),
        (lambda: load(tmp_path / "model", model, optimizer), "only the model"),
        (lambda: fastoffload.export_fp32(new, model, checkpoint=tmp_path / "model"), "low halves"),
    ]:
        with pytest.raises(fastoffload.ConfigError, match=named):
            call()
    assert sorted(os.listdir(tmp_path)) == ["model", "notes"]


def test_saving_again_replaces_the_checkpoint_and_keeps_what_was_added(tmp_path):
    model, optimizer = trained(tmp_path, "ram")
    fastoffload.save_checkpoint(tmp_path / "saved", model, optimizer, extra={"step": 2})
    (tmp_path / "saved" / "notes").write_text("mine")
    for _ in range(2):
        fastoffload.save_checkpoint(tmp_path / "saved", model)
    assert sorted(os.listdir(tmp_path / "saved")) == [
        "fastoffload.json",
        "model.safetensors",
        "notes",
    ]
    assert os.listdir(tmp_path) == ["saved"]


def test_only_a_long_save_or_load_shows_progress(tmp_path, monkeypatch, capsys):
    model, optimizer = trained(tmp_path, "ram")
    fastoffload.save_checkpoint(tmp_path / "saved", model, optimizer)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(jobs, "_PROGRESS_SECONDS", 0)
    fastoffload.save_checkpoint(tmp_path / "saved", model, optimizer)
    fastoffload.load_checkpoint(tmp_path / "saved", model, optimizer)
    shown = capsys.readouterr().err
    for stage in ("writing model.safetensors", "writing state-", "checking saved", "loading the"):
        assert stage in shown
