"""Trainer's checkpoints: stopping, resuming, rotating, and the best model."""

import json
import os
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

import fastoffload
from fastoffload._checkpoint import checks
from support import (
    CPU,
    assert_close_weights,
    assert_same_bits,
    logged,
    tiny_gpt2,
    tiny_mixtral,
    weights_of,
)
from support.checkpoints import Look, make_trainer, state_of

AUTO = transformers.AutoModelForCausalLM


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def gpt2(seed=0):
    model = tiny_gpt2(n_layer=1)
    with torch.no_grad():  # A resumed run must owe nothing to the weights that it starts with.
        for param in model.parameters():
            param.add_(seed)
    return model


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The folder of a run with checkpoint-2 and checkpoint-4, and the state at each."""
    folder, look = tmp_path_factory.mktemp("finished"), Look()
    make_trainer(gpt2(), folder, bf16=True, callbacks=[look]).train()
    return folder, look.at


@pytest.fixture
def out(finished, tmp_path):
    return Path(shutil.copytree(finished[0] / "out", tmp_path / "out"))


@pytest.mark.parametrize(
    ("make", "moments", "saved_from", "resumed_in", "precision"),
    [
        (gpt2, "fp32", "ram", "all-swap", "bf16"),
        (gpt2, "fp32", "all-swap", "ram", "fp16"),
        (gpt2, "8bit", "ram", "all-swap", "fp16"),
        (gpt2, "8bit", "all-swap", "device-state", "bf16"),
        (gpt2, "fp32", "device-state", "part-swap", None),
        (tiny_mixtral, "fp32", "ram", "all-swap", "bf16"),
        (tiny_mixtral, "8bit", "all-swap", "ram", None),
    ],
)
def test_stop_and_resume_gives_the_bits_of_an_unbroken_run(
    make, moments, saved_from, resumed_in, precision, device, tmp_path
):
    settings = {"moments": moments} | ({precision: True} if precision else {})
    unbroken = make_trainer(make(), tmp_path, saved_from, device, **settings)
    unbroken.train()
    config = unbroken.model.config
    assert getattr(config, "attention_dropout", None) or config.resid_pdrop
    shutil.rmtree(tmp_path / "out" / "checkpoint-4")
    shutil.rmtree(tmp_path / f"swap-{saved_from}", ignore_errors=True)
    resumed = make_trainer(make(seed=1), tmp_path, resumed_in, device, **settings)
    resumed.train(resume_from_checkpoint=True)
    assert_same_bits(state_of(resumed), state_of(unbroken))
    assert logged(resumed, "loss") == logged(unbroken, "loss")
    assert any("8bit" in key for key in state_of(resumed)) == (moments == "8bit")


@pytest.mark.parametrize("make", [gpt2, tiny_mixtral])
def test_a_checkpoint_is_what_stock_save_pretrained_writes(make, tmp_path):
    trainer = make_trainer(make(), tmp_path, "all-swap", bf16=True, max_steps=2)
    trainer.train()
    checkpoint = tmp_path / "out" / "checkpoint-2"
    loaded = AUTO.from_pretrained(checkpoint, dtype="auto")
    assert_same_bits(weights_of(loaded), weights_of(trainer.model))
    fastoffload.release(trainer.model).save_pretrained(tmp_path / "stock")
    files = (load_file(each / "model.safetensors") for each in (checkpoint, tmp_path / "stock"))
    assert_same_bits(*files)


def test_the_state_is_safetensors_by_name(finished):
    folder, states = finished
    checkpoint = folder / "out" / "checkpoint-2"
    assert names_in(folder / "out") == ["checkpoint-2", "checkpoint-4"]
    assert "optimizer.pt" not in names_in(checkpoint)
    saved = load_file(checkpoint / "optimizer" / "state-00001-of-00001.safetensors")
    expected = {key: value for key, value in states[2].items() if "/" in key}
    torch.testing.assert_close(saved, expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("make", [gpt2, tiny_mixtral])
def test_a_stock_checkpoint_resumes_with_all_its_precision(make, tmp_path):
    make_trainer(make(), tmp_path, cls=transformers.Trainer, max_steps=2).train()
    checkpoint, look = tmp_path / "out" / "checkpoint-2", Look()
    ours = make_trainer(
        make(seed=1), tmp_path, "all-swap", bf16=True, max_steps=2, callbacks=[look]
    )
    masters = {}
    look.on_train_begin = lambda *_, model, optimizer, **__: masters.update(
        {name: optimizer.master_weight(param) for name, param in model.named_parameters()},
        state=[
            optimizer.state[p]["exp_avg_sq"].clone() for p in optimizer.param_groups[0]["params"]
        ],
    )
    saved = torch.load(checkpoint / "optimizer.pt")
    expected = weights_of(AUTO.from_pretrained(checkpoint))
    expected["state"] = [
        saved["state"][i]["exp_avg_sq"] for i in saved["param_groups"][0]["params"]
    ]
    ours.train(resume_from_checkpoint=str(checkpoint))
    assert_same_bits(masters, expected)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("spoil", [flip_a_bit, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "optimizer/state-00001-of-00001.safetensors",
        "rng_state.pth",
        "trainer_state.json",
    ],
)
def test_a_truncated_or_corrupted_file_is_refused_by_name(name, spoil, out, tmp_path):
    spoil(out / "checkpoint-4" / name)
    trainer = make_trainer(gpt2(seed=1), tmp_path, bf16=True)
    with pytest.raises(fastoffload.ConfigError, match=f"checkpoint-4/{name}"):
        trainer.train(resume_from_checkpoint=True)
    assert_same_bits(weights_of(trainer.model), weights_of(gpt2(seed=1)))


@pytest.mark.parametrize("lost", ["fastoffload.json", "trainer_state.json", "model.safetensors"])
def test_a_partial_checkpoint_is_never_picked(lost, finished, out, tmp_path):
    (out / "checkpoint-4" / lost).unlink()
    trainer = make_trainer(gpt2(seed=1), tmp_path, bf16=True)
    with pytest.raises(fastoffload.ConfigError, match=lost):
        trainer.train(resume_from_checkpoint=str(out / "checkpoint-4"))
    with pytest.warns(UserWarning, match=f"checkpoint-4: it has no {lost}"):
        trainer.train(resume_from_checkpoint=True)
    assert_same_bits(state_of(trainer), finished[1][4])
    assert (out / "checkpoint-4" / lost).exists()


def test_a_kill_at_any_moment_of_a_save_leaves_a_checkpoint_to_resume(
    finished, out, tmp_path, monkeypatch
):
    """Before each change to the disk, a copy of it stands for what a kill would have left."""
    shutil.rmtree(out / "checkpoint-4")
    left = []

    def after_a_copy(call):
        def patched(*args, **kwargs):
            if not left or left[-1]:
                left.append(None)
                left[-1] = shutil.copytree(out, tmp_path / f"kill-{len(left)}" / "out")
            return call(*args, **kwargs)

        return patched

    trainer = make_trainer(gpt2(), tmp_path, "ram", bf16=True, save_total_limit=1)
    with monkeypatch.context() as patches:
        for name in ("pwrite", "fsync", "rename", "replace", "unlink", "rmdir"):
            patches.setattr(os, name, after_a_copy(getattr(os, name)))
        trainer.train(resume_from_checkpoint=True)
    assert names_in(out) == ["checkpoint-4"]
    lasts = {transformers.trainer_utils.get_last_checkpoint(each): each for each in left}
    assert {Path(last).name for last in lasts} == {"checkpoint-2", "checkpoint-4"}
    for last in lasts:
        extra = fastoffload.load_checkpoint(last, trainer.model, trainer.optimizer)
        assert extra == {}
        assert_same_bits(state_of(trainer), finished[1][int(last[-1])])
    half_way = [each for each in left if (each / "_incomplete-checkpoint-4").exists()][5]
    again = make_trainer(gpt2(seed=1), half_way.parent, bf16=True)
    again.train(resume_from_checkpoint=True)
    assert_same_bits(state_of(again), finished[1][4])
    assert names_in(half_way) == ["checkpoint-2", "checkpoint-4"]


def test_a_disk_that_fills_names_the_path_and_keeps_the_last_checkpoint(finished, out, tmp_path):
    resource = pytest.importorskip("resource")
    shutil.rmtree(out / "checkpoint-4")
    trainer = make_trainer(gpt2(), tmp_path, "ram", bf16=True, save_total_limit=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (512 << 10, limits[1]))
    try:
        with pytest.raises(fastoffload.BudgetError, match=r"state-00001.*Free some space"):
            trainer.train(resume_from_checkpoint=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names_in(out) == ["checkpoint-2"]
    fastoffload.load_checkpoint(out / "checkpoint-2", trainer.model, trainer.optimizer)
    assert_same_bits(state_of(trainer), finished[1][2])


def test_too_little_room_is_refused_before_the_first_step(finished, tmp_path, monkeypatch):
    one = checks.disk_nbytes(finished[0] / "out" / "checkpoint-2")
    disk = os.statvfs_result((1, 1, 100 * one, 0, int(2.5 * one), 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: disk)
    settings = {"bf16": True, "save_steps": 1.0}
    trainer = make_trainer(gpt2(), tmp_path, save_total_limit=2, **settings)
    with pytest.raises(fastoffload.BudgetError, match=r"3 checkpoints.*2 kept.*beside swap"):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises(fastoffload.BudgetError, match="4 checkpoints"):
        make_trainer(gpt2(), tmp_path, **settings).train()
    make_trainer(gpt2(), tmp_path, save_total_limit=1, **settings).train()
    make_trainer(gpt2(), tmp_path, save_only_model=True, **settings).train()


@pytest.mark.parametrize(
    ("existing", "save_count", "kept", "growth"),
    [([], 5, None, 50), ([], 5, 2, 30), ([], 1, 2, 10), ([10, 10], 5, 2, 10), ([1, 1], 5, 2, 28)],
)
def test_checkpoints_that_will_be_rotated_out_count_as_room(existing, save_count, kept, growth):
    assert checks.peak_growth(existing, 10, save_count, kept) == growth


def lora(seed=0):
    base = gpt2()
    torch.manual_seed(seed)
    config = LoraConfig(r=4, fan_in_fan_out=True, modules_to_save=["ln_f"], lora_dropout=0.1)
    return get_peft_model(base, config)


@pytest.mark.parametrize(
    ("make", "only_model"), [(gpt2, False), (tiny_mixtral, True), (lora, False)]
)
def test_the_best_model_is_reloaded_and_kept(make, only_model, device, tmp_path):
    look = Look()
    look.on_evaluate = lambda _, state, *__, metrics, **___: metrics.update(
        eval_score=float(state.global_step == 2)
    )
    best = {"metric_for_best_model": "score", "eval_strategy": "steps"}
    saving = {
        "save_steps": 1,
        "eval_steps": 1,
        "save_total_limit": 2,
        "save_only_model": only_model,
    }
    trainer = make_trainer(
        make(),
        tmp_path,
        "part-swap",
        device,
        bf16=True,
        load_best_model_at_end=True,
        callbacks=[look],
        **best,
        **saving,
    )
    trainer.train()
    step = trainer.state.best_global_step
    path = tmp_path / "out" / f"checkpoint-{step}"
    assert step == 2
    assert names_in(tmp_path / "out") == [path.name, "checkpoint-4"]
    assert ("optimizer" in names_in(path)) != only_model
    saved_state = json.loads((path / "trainer_state.json").read_text())
    assert saved_state["best_model_checkpoint"] == trainer.state.best_model_checkpoint == str(path)
    now = state_of(trainer)
    for key in (key for key in now if "low" not in key):
        assert_same_bits(now[key], look.at[4 if "/" in key else step][key])
    assert trainer.evaluate()["eval_loss"] == logged(trainer, "eval_loss")[step - 1]


def test_a_checkpoint_of_only_the_model_resumes_with_a_warning(tmp_path):
    first, second = Look(), Look()
    make_trainer(gpt2(), tmp_path, save_only_model=True, max_steps=2, callbacks=[first]).train()
    with pytest.warns(UserWarning, match="only the model"):
        make_trainer(gpt2(seed=1), tmp_path, callbacks=[second]).train(resume_from_checkpoint=True)
    assert_same_bits(second.at[2], {k: v for k, v in first.at[2].items() if "/" not in k})


@pytest.mark.parametrize("kind", ["cosine", "reduce_lr_on_plateau", "exponential"])
@pytest.mark.parametrize("only_model", [False, True])
def test_without_its_file_the_schedule_goes_on_from_the_step(kind, only_model, tmp_path):
    def train(resume):
        settings = {"lr_scheduler_type": kind.replace("exponential", "cosine"), "warmup_steps": 1}
        if kind == "reduce_lr_on_plateau":
            settings |= {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "age"}
            settings["lr_scheduler_kwargs"] = {"patience": 0}
        # Stock saves no manifest, which would miss the file.
        cls = None if resume else transformers.Trainer
        trainer = make_trainer(gpt2(), tmp_path, cls=cls, save_only_model=only_model, **settings)
        trainer.compute_metrics = lambda _: {"age": trainer.state.global_step}
        if kind == "exponential":  # Each rate is made from the last.
            trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
            trainer.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.5)
        trainer.train(resume)
        return trainer

    unbroken = train(None)
    (tmp_path / "out/checkpoint-2/scheduler.pt").unlink(missing_ok=True)
    with pytest.warns(UserWarning, match="only the model") if only_model else nullcontext():
        resumed = train(str(tmp_path / "out/checkpoint-2"))
    rates = logged(resumed, "learning_rate")
    assert rates == logged(unbroken, "learning_rate") and rates[2] != rates[0]
    steps = {int(state["step"]) for state in resumed.optimizer.state.values()}
    assert steps == {2 if only_model else 4}


def test_a_checkpoint_of_deepspeeds_is_known_for_what_it_is(tmp_path):
    make_trainer(gpt2(), tmp_path, cls=transformers.Trainer).train()
    shutil.rmtree(tmp_path / "out/checkpoint-4")
    saved = tmp_path / "out/checkpoint-2"
    (saved / "global_step2").mkdir()
    (saved / "optimizer.pt").rename(saved / "global_step2/mp_rank_00_model_states.pt")
    resumed = make_trainer(gpt2(), tmp_path, save_strategy="no")
    with pytest.warns(UserWarning, match="DeepSpeed's shards.*moments start afresh"):
        resumed.train(resume_from_checkpoint=True)
    assert logged(resumed, "learning_rate") == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    (saved / "model.safetensors").unlink()
    with pytest.raises(fastoffload.ConfigError, match=rf"python {saved}/zero_to_fp32\.py"):
        make_trainer(gpt2(), tmp_path).train(resume_from_checkpoint=True)


def test_lora_saves_only_its_adapter_which_resumes_and_opens_in_plain_peft(device, tmp_path):
    unbroken = make_trainer(lora(), tmp_path, "all-swap", device, bf16=True)
    unbroken.train()
    resumed = make_trainer(lora(seed=1), tmp_path, "ram", device, bf16=True)
    resumed.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-2"))
    assert_same_bits(state_of(resumed), state_of(unbroken))

    resumed.save_model(tmp_path / "saved")
    for folder in (tmp_path / "saved", tmp_path / "out" / "checkpoint-4"):
        assert "model.safetensors" not in names_in(folder)
        saved = load_file(folder / "adapter_model.safetensors")
        assert all(tensor.numel() for tensor in saved.values())
        assert any("ln_f" in name for name in saved)
        plain = PeftModel.from_pretrained(gpt2(), folder)
        assert_same_bits(weights_of(plain), weights_of(resumed.model))


@pytest.mark.parametrize("make", [gpt2, lora])
def test_a_stock_checkpoint_resumes_to_stocks_weights(make, tmp_path):
    theirs = make_trainer(make(), tmp_path, cls=transformers.Trainer, adam_epsilon=1e-5)
    theirs.train()
    ours = make_trainer(make(seed=1), tmp_path, adam_epsilon=1e-5)
    ours.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-2"))
    assert_close_weights(ours.model, theirs.model)


def test_a_subclass_wraps_saving_and_loading_as_it_does_in_stock(finished, tmp_path):
    seen = []

    class Theirs(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            folder.mkdir(exist_ok=True)
            for name in ("before", "optimizer.pt"):  # The second, as an earlier run left it.
                (folder / name).touch()
            super()._save_checkpoint(model, trial)
            (folder / "after").touch()

        def _load_from_checkpoint(self, *args):
            super()._load_from_checkpoint(*args)
            seen.append(weights_of(self.model))

    class Mine(fastoffload.TrainerMixin, Theirs):
        pass

    make_trainer(gpt2(), tmp_path, cls=Mine, bf16=True).train()
    resumed = make_trainer(gpt2(seed=1), tmp_path, cls=Mine, bf16=True)
    resumed.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-2"))
    names = set(names_in(tmp_path / "out" / "checkpoint-4"))
    assert names & {"before", "after", "optimizer.pt"} == {"before", "after"}
    assert_same_bits(seen, [{name: finished[1][2][name] for name in seen[0]}])
    assert_same_bits(state_of(resumed), finished[1][4])


def test_a_subclass_that_skips_the_optimizer_still_gets_the_weights(finished, out, tmp_path):
    class Mine(fastoffload.Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

    look = Look()
    trainer = make_trainer(gpt2(seed=1), tmp_path, cls=Mine, bf16=True, callbacks=[look])
    trainer.train(resume_from_checkpoint=str(out / "checkpoint-2"))
    assert_same_bits(look.at[2], {k: v for k, v in finished[1][2].items() if "/" not in k})


def test_another_model_is_refused_by_the_tensor_that_differs(out, tmp_path):
    for shape, named in (({"n_layer": 2}, "has no transformer.h.1"), ({"n_embd": 32}, "of shape")):
        trainer = make_trainer(tiny_gpt2(**{"n_layer": 1} | shape), tmp_path, "ram", CPU)
        with pytest.raises(fastoffload.ConfigError, match=named):
            trainer.train(resume_from_checkpoint=True)
