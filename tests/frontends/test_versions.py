"""A release that drops something private is refused at start-up, by name."""

import pkgutil

import accelerate
import pytest
import safetensors
import torch
import transformers

import fastoffload
from fastoffload._frontends import hooks
from support import CPU, arguments, tiny_gpt2, token_dataset


def start(tmp_path, cls=fastoffload.Trainer):
    return cls(tiny_gpt2(), arguments(tmp_path, CPU), train_dataset=token_dataset())


def test_every_private_override_is_checked():
    classes = [cls for cls in fastoffload.Trainer.__mro__ if "fastoffload" in cls.__module__]
    ours = {name for cls in classes for name in vars(cls)}
    overridden = {name for name in ours if hasattr(transformers.Trainer, name)}
    private = {name for name in overridden if name[0] == "_" and name[1] != "_"}
    # Older releases lack the last, and do not read the gradients there.
    assert private <= {*hooks.TRAINER, "_has_mixed_mesh_grads"}


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((transformers.Trainer, name) for name in hooks.TRAINER),
        (accelerate.Accelerator, "prepare_optimizer"),
        (torch.nn.Module, "_compiled_call_impl"),
    ],
)
def test_a_removed_hook_is_named_before_anything_is_loaded(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    for begin in (fastoffload.enable, fastoffload.Trainer):
        with pytest.raises(fastoffload.UnsupportedError, match=rf"has no \S+\.{name}.*pip install"):
            begin()


@pytest.mark.parametrize("target", hooks.PATCHES)
def test_a_patch_finds_its_target_and_is_undone(target):
    if target.endswith("revert_weight_conversion") and transformers.__version__ < "5":
        pytest.skip("it came with transformers 5")
    stock = pkgutil.resolve_name(target)
    fastoffload.enable()
    is_for_later = target.startswith(("safetensors", "torch", "accelerate:Accelerator.prepare"))
    assert (pkgutil.resolve_name(target) == stock) == is_for_later
    fastoffload.disable()
    assert pkgutil.resolve_name(target) == stock


def test_a_streamed_file_has_metadata_only_if_it_was_given_some(tmp_path):
    fastoffload.enable()
    model, _ = fastoffload.prepare(torch.nn.Linear(8, 8), None, device=CPU)
    transformers.modeling_utils.safe_save_file(model.state_dict(), tmp_path / "weights")
    with safetensors.safe_open(tmp_path / "weights", "pt") as file:
        assert file.metadata() is None


@pytest.mark.parametrize("through_enable", [False, True])
def test_a_hook_that_is_no_longer_called_is_noticed(through_enable, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "__init__", lambda self, *args, **kwargs: None)
    if through_enable:
        fastoffload.enable()
    with pytest.raises(fastoffload.UnsupportedError, match=r"did not call Trainer\.create_accel"):
        start(tmp_path, transformers.Trainer if through_enable else fastoffload.Trainer)
    fastoffload.disable()


def test_an_optimizer_that_went_past_the_engine_makes_no_step(tmp_path):
    trainer = start(tmp_path)
    trainer.accelerator.prepare = lambda *objects: objects if objects[1:] else objects[0]
    with pytest.raises(fastoffload.UnsupportedError, match="did not pass its optimizer"):
        trainer.train()
    assert trainer.state.global_step == 0
