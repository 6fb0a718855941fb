"""Streamed safetensors files, and the conversions between a model's tensors and a file's."""

import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

import fastoffload
from fastoffload._files import manifest, sources, tensor_file
from fastoffload._files.layout import Layout
from support import (
    assert_same_bits,
)


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: {"a.T": t["a"].T.contiguous()} if "a" in t else {},
        lambda t: dict(zip("xy", (c.contiguous() for c in t["a"].chunk(2, 1)), strict=True)),
        lambda t: {"flat": t["a"].T.contiguous().view(-1)},
        lambda t: {"fused": torch.cat([t["b"], t["a"]])},
        lambda t: {"a": t["a"].flip(0)},
    ],
)
def test_a_conversion_that_moves_values_is_streamed_and_undone(convert):
    tensors = {"a": torch.randn(4, 6), "b": torch.randn(3, 6)}
    layout = Layout(convert, {name: sources.from_tensor(each) for name, each in tensors.items()})
    saved = layout.saved()
    assert_same_bits({name: each.whole() for name, each in saved.items()}, convert(tensors))
    assert_same_bits(layout.restored("a", saved).whole().view(4, 6), tensors["a"])


def test_a_conversion_that_computes_is_not_undone_wrongly():
    layout = Layout(lambda t: {"a": t["a"] / 2}, {"a": sources.from_tensor(torch.ones(3))})
    with pytest.raises(fastoffload.UnsupportedError, match="a cannot be rebuilt"):
        layout.restored("a", layout.saved()).whole()


def refuse_direct(descriptor, command, flags):
    if flags:
        raise OSError(22, "Invalid argument")


@pytest.mark.parametrize("direct", [True, False])
def test_files_agree_with_the_safetensors_library_and_zlib(direct, tmp_path, monkeypatch):
    if not direct:
        monkeypatch.setattr("fastoffload._files.files.fcntl.fcntl", refuse_direct)
    tensors = {
        f"{dtype}-{count}": torch.randint(2 if dtype is torch.bool else 99, (count,)).to(dtype)
        for dtype in (torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64)
        for count in (0, 1, 511, 513, 4096, (1 << 20) + 1)
    }
    given = {name: sources.from_tensor(each) for name, each in tensors.items()}
    tensor_file.write(tmp_path / "ours.safetensors", given, {"format": "pt"})
    assert_same_bits(load_file(tmp_path / "ours.safetensors"), tensors)
    data = (tmp_path / "ours.safetensors").read_bytes()
    sums = [f"{zlib.crc32(data[at : at + (4 << 20)]):08x}" for at in range(0, len(data), 4 << 20)]
    assert manifest.take_remembered(tmp_path) == {"ours.safetensors": (len(data), "".join(sums))}
    save_file(tensors, tmp_path / "theirs.safetensors")
    found, _ = tensor_file.read(tmp_path / "theirs.safetensors")
    assert_same_bits({name: each.whole() for name, each in found.items()}, tensors)
