"""What loading, saving and resuming hold in RAM, by the kernel's count, each in a new process."""

import json
import os
import zlib
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import fastoffload
from fastoffload._sizes import MIB
from support import arguments, token_dataset
from support.launch import launch

AUTO = transformers.AutoModelForCausalLM
MODEL_MIB = 192  # In 16 bits.
SPARE_MIB = 64  # For buffers, the tensor in hand and the allocator.


def mib(file, *fields):
    rows = (line.split() for line in Path("/proc/self", file).read_text().splitlines())
    return sum(int(row[1]) for row in rows if row[0].rstrip(":") in fields) / 1024


@contextmanager
def peak(into, name):
    """How far RSS rose, mapped files included."""
    Path("/proc/self/clear_refs").write_text("5")
    start = mib("status", "VmRSS")
    yield
    into[name] = mib("status", "VmHWM") - start


def build(layers, width):
    config = transformers.MixtralConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=4,
        vocab_size=300,
    )
    return AUTO.from_config(config, dtype=torch.float16)


def digest(model):
    pieces = (param.detach().view(torch.uint8).numpy() for param in model.parameters())
    return [zlib.crc32(piece.data) for piece in pieces]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A mixture of experts in fp16, in both kinds of shards, and a tiny one to warm up with."""
    folder = tmp_path_factory.mktemp("published")
    build(1, 16).save_pretrained(folder / "tiny")
    with torch.device("meta"):
        model = build(24, 512)
    for param in model.to_empty(device="cpu").parameters():
        param.detach().view(torch.int16).random_(0x1000, 0x2000)
    assert abs(model.num_parameters() * 2 / MIB - MODEL_MIB) < 2
    model.save_pretrained(folder / "safetensors", max_shard_size="70MB")
    model.config.save_pretrained(folder / "bin")
    weight_map = {}
    for shard in (folder / "safetensors").glob("*.safetensors"):
        tensors, name = load_file(shard), f"pytorch_{shard.stem}.bin"
        torch.save({key: each.clone() for key, each in tensors.items()}, folder / "bin" / name)
        weight_map |= dict.fromkeys(tensors, name)
    index = json.dumps({"metadata": {}, "weight_map": weight_map})
    (folder / "bin" / "pytorch_model.bin.index.json").write_text(index)
    return folder, digest(model.bfloat16())


def load(folder, name, config, dtype=torch.bfloat16):
    with fastoffload.loading(config):
        return AUTO.from_pretrained(folder / name, dtype=dtype)


def casts_and_fuses(folder, name):
    config, peaks = fastoffload.Config(swap_dir=folder, host_memory="32MiB"), {}
    load(folder, "tiny", config)
    with peak(peaks, "load"):
        model = load(folder, name, config)
    return peaks["load"], digest(model)


@pytest.mark.parametrize("name", ["safetensors", "bin"])
def test_shards_are_cast_and_fused_within_the_budget(name, published):
    [(rose, values)] = launch(casts_and_fuses, 1, published[0], name)
    assert rose < 32 + SPARE_MIB
    assert values == published[1]


def prepares_without_swap(folder):
    # Each worker has buffers of its own.
    config, peaks = fastoffload.Config(gpu_memory="32MiB", threads=1, verbose=False), {}
    fastoffload.prepare(load(folder, "tiny", config), None, config, device="cpu")
    shards = [torch.load(each, mmap=True) for each in folder.glob("bin/*.bin")]
    model = torch.nn.ParameterList(each for shard in shards for each in shard.values())
    edited = max(model, key=torch.numel).detach().view(-1)
    edited[::30_000] = 7  # On private pages, which must not be dropped with the file's own.
    expected = edited.clone()
    with peak(peaks, "prepare"):
        fastoffload.prepare(model, None, config, device="cpu")
    assert torch.equal(edited, expected)
    assert torch.equal(max(model, key=torch.numel).detach().view(-1), expected)
    return peaks["prepare"]


def test_a_mapped_checkpoint_is_not_held_beside_its_copy(published):
    [rose] = launch(prepares_without_swap, 1, published[0])
    assert MODEL_MIB - SPARE_MIB < rose < MODEL_MIB + SPARE_MIB


def loads_with_the_others(folder, host_memory, swap_dir, store):
    config = fastoffload.Config(host_memory=host_memory, swap_dir=swap_dir, verbose=False)
    load(folder, "tiny", config)
    dist.barrier()
    start, rank = mib("smaps_rollup", "Pss"), dist.get_rank()
    if store:  # As when TrainingArguments is made after the model.
        dist.destroy_process_group()
    model = load(folder, "safetensors", config)
    if store:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    dist.barrier()
    rose = mib("smaps_rollup", "Pss") - start
    dist.barrier()
    values = digest(model)
    dist.barrier()
    if dist.get_rank() == 0:  # Each rank's tensors are still its own.
        for param in model.parameters():
            param.detach()[..., 0, :1].zero_() if param.ndim > 1 else param.detach().zero_()
    dist.barrier()
    assert (digest(model) == values) == (dist.get_rank() > 0)
    return rose, values


@pytest.mark.parametrize("host_mib", [MODEL_MIB + 8, 32])
def test_two_ranks_load_in_the_memory_of_one(host_mib, published, tmp_path):
    swap_dir = tmp_path if host_mib < MODEL_MIB else None
    store = None if swap_dir else published[0] / "store"
    results = launch(loads_with_the_others, 2, published[0], host_mib * MIB, swap_dir, store)
    assert sum(rose for rose, _ in results) < host_mib + SPARE_MIB
    assert [values for _, values in results] == [published[1]] * 2
    assert os.listdir(tmp_path) == []


def test_ranks_that_build_a_model_each_share_the_budget(monkeypatch):
    config = fastoffload.Config(host_memory="3MiB")
    with fastoffload.loading(config):
        build(1, 256)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(fastoffload.BudgetError, match="on 2 ranks"), fastoffload.loading(config):
        build(1, 256)


def saves_and_resumes(folder, out):
    config = fastoffload.Config(swap_dir=out, host_memory="64MiB", gpu_memory="48MiB")
    peaks = {}

    class Watched(fastoffload.Trainer):
        def _save_checkpoint(self, *args):
            with peak(peaks, "save"):
                super()._save_checkpoint(*args)

        def _load_best_model(self):
            with peak(peaks, "best"):
                super()._load_best_model()

        def _load_optimizer_and_scheduler(self, checkpoint):
            with peak(peaks, "resume"):
                super()._load_optimizer_and_scheduler(checkpoint)

    for resume in (None, True):
        every = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True}
        args = arguments(out, torch.device("cpu"), bf16=True, max_steps=1, **every)
        data = dict.fromkeys(("train_dataset", "eval_dataset"), token_dataset(rows=1, length=2))
        trainer = Watched(load(folder, "safetensors", config), args, **data, offload=config)
        trainer.train(resume_from_checkpoint=resume)
    with peak(peaks, "export"):
        fastoffload.export_fp32(out / "fp32", trainer.model)
    fastoffload.enable(config)
    with peak(peaks, "direct"):
        trainer.model.save_pretrained(out / "direct")
    return peaks


def test_saving_and_resuming_from_swap_take_only_a_few_buffers(published, tmp_path):
    [peaks] = launch(saves_and_resumes, 1, published[0], tmp_path)
    assert peaks.keys() == {"save", "best", "resume", "export", "direct"}
    assert max(peaks.values()) < SPARE_MIB + 16, peaks


def saves_an_adapter(folder, out):
    import peft

    config, peaks = fastoffload.Config(swap_dir=out, host_memory="64MiB", gpu_memory="48MiB"), {}
    base = load(folder, "safetensors", config)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    args = arguments(out, torch.device("cpu"), bf16=True, max_steps=1)
    data = token_dataset(rows=1, length=2)
    trainer = fastoffload.Trainer(model, args, train_dataset=data, offload=config)
    trainer.train()
    with peak(peaks, "save"):
        trainer._save_checkpoint(model, None)
    return peaks["save"]


def test_an_adapter_is_saved_without_a_copy_of_its_base(published, tmp_path):
    [rise] = launch(saves_an_adapter, 1, published[0], tmp_path)
    assert (tmp_path / "checkpoint-1/adapter_model.safetensors").exists()
    assert rise < SPARE_MIB
