"""What scripts written for DeepSpeed, FSDP and other optimizers touch beside their loop."""

import importlib.metadata
import sys

import accelerate
import pytest
import torch
import transformers
from torch import nn

import fastoffload
from support import (
    Net,
    adamw,
    arguments,
    assert_close_weights,
    assert_same_bits,
    batches,
    stock,
    tiny_gpt2,
    token_dataset,
    train,
    weights_of,
)
from support.launch import launch

CPU = torch.device("cpu")
AUTO = transformers.AutoModelForCausalLM
ZERO3 = {"zero_optimization": {"stage": 3}, "gradient_clipping": "auto"}
BLOCKS = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"},
    },
}


@pytest.fixture(autouse=True)
def _no_state_of_accelerates():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def trainer_with(tmp_path, edit=None, **settings):
    fastoffload.enable(verbose=False)
    args = arguments(tmp_path, CPU, max_steps=2, **settings)
    if edit:
        edit(args)
    return transformers.Trainer(tiny_gpt2(n_layer=1), args, train_dataset=token_dataset())


def test_a_script_reads_its_settings_back_and_saves_by_any_branch(tmp_path):
    def edit(args):
        args.distributed_state.distributed_type = accelerate.DistributedType.DEEPSPEED
        args.hf_deepspeed_config.config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto"}}

    trainer = trainer_with(tmp_path, edit, deepspeed=ZERO3, save_strategy="epoch")
    assert trainer.args.hf_deepspeed_config.is_zero3()
    assert trainer.args.deepspeed_plugin.deepspeed_config["gradient_clipping"] == 1.0
    assert trainer.accelerator.state.deepspeed_plugin.zero_stage == 3
    for _ in range(2):
        assert trainer.train().global_step == 2
    assert len(trainer.optimizer.param_groups) == 1
    weights = trainer.model.state_dict()
    assert_same_bits(trainer.model_wrapped._zero3_consolidated_16bit_state_dict(), weights)
    assert_same_bits(trainer.accelerator.get_state_dict(trainer.deepspeed), weights)
    trainer.deepspeed.save_checkpoint(tmp_path / "own")
    assert_same_bits(AUTO.from_pretrained(tmp_path / "own/global_step2").state_dict(), weights)


@pytest.mark.parametrize(
    "settings",
    [
        {"optim": "paged_adamw_32bit"},
        {"fsdp": "full_shard offload", "fsdp_config": {"activation_checkpointing": True}},
    ],
)
def test_another_name_trains_the_same(settings, tmp_path):
    trainers = [trainer_with(tmp_path, **each) for each in ({}, settings)]
    for trainer in trainers:
        torch.manual_seed(0)
        trainer.train()
    assert_close_weights(*(trainer.model for trainer in trainers))
    assert trainers[1].model.transformer.gradient_checkpointing == ("fsdp" in settings)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("bitsandbytes.optim", "PagedAdamW32bit"),
        ("bitsandbytes.optim", "AdamW8bit"),
        ("torchao.optim", "AdamW8bit"),
    ],
)
def test_another_librarys_adamw_is_computed_by_the_engine(module, name):
    kind = getattr(pytest.importorskip(module), name)
    trained = []
    for make, moments in ((kind, "fp32"), (torch.optim.AdamW, "8bit" if "8" in name else "fp32")):
        model = Net(depth=1, width=64)
        theirs = make(model.parameters(), lr=2**-7, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(theirs, 1, 0.5)
        config = fastoffload.Config(moments=moments, verbose=False)
        _, optimizer = fastoffload.prepare(model, theirs, config, device=CPU)
        train(model, optimizer, batches(3, CPU), after_step=lambda *_, s=schedule: s.step())
        trained.append(weights_of(model))
    assert_same_bits(*trained)


@pytest.mark.parametrize("device_map", ["auto", {"": 0}, "cuda:0"])
def test_a_device_map_is_left_to_the_engine(device_map, device, tmp_path):
    tiny_gpt2(n_layer=1).save_pretrained(tmp_path)
    fastoffload.enable()
    model = AUTO.from_pretrained(tmp_path, device_map=device_map)
    assert model.device == CPU and not getattr(model, "hf_device_map", None)
    assert model(torch.tensor([[1, 2]], device=device)).logits.device == device  # Unprepared.


def test_a_step_without_the_engine_says_so():
    fastoffload.enable()
    with pytest.warns(UserWarning, match="train without the engine, because their AdamW went"):
        train(*stock(Net(depth=1), CPU), batches(1, CPU))


def test_deepspeed_exists_only_while_enabled_and_refuses_the_rest_by_name():
    fastoffload.enable()
    import deepspeed
    from deepspeed.pipe import PipelineModule
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    assert importlib.metadata.version("deepspeed") == deepspeed.__version__
    assert ZeroParamStatus.AVAILABLE != ZeroParamStatus.NOT_AVAILABLE
    assert deepspeed.ops.op_builder.CPUAdamBuilder().is_compatible()
    assert not isinstance(nn.Linear(1, 1), PipelineModule)
    with pytest.raises(fastoffload.UnsupportedError, match=r"deepspeed\.pipe\.PipelineModule is"):
        PipelineModule([])
    fastoffload.disable()
    assert sys.modules.get("deepspeed") is not deepspeed


def touch_tensors(device, folder):
    fastoffload.enable(verbose=False)
    import deepspeed
    from deepspeed import utils

    with deepspeed.zero.Init():
        model = nn.Linear(3, 3, bias=False)
    weight, rank = model.weight, deepspeed.comm.get_rank()
    with deepspeed.zero.GatheredParameters(weight, modifier_rank=1):
        if rank == 1:
            weight.data.fill_(1.001)
    file = {"train_batch_size": 2, "bf16": {"enabled": True}, "optimizer": {"type": "Adam"}}
    engine, _, loader, _ = deepspeed.initialize(model=model, config=file, training_data=[1.0, 3.0])
    ones = torch.ones(3, 3, device=device)
    assert_same_bits(utils.safe_get_full_fp32_param(weight), 1.001 * ones)
    (value,) = loader
    engine.backward(engine(value.to(device, weight.dtype).expand(3)).sum())
    assert_same_bits(utils.safe_get_full_grad(weight), 2 * ones)
    utils.safe_set_full_grad(weight, ones / 4)
    engine.step()
    torch.testing.assert_close(utils.safe_get_full_optimizer_state(weight, "exp_avg"), ones / 40)
    utils.safe_set_local_optimizer_state(weight, torch.full([5], float(rank)), "exp_avg")
    assert (
        utils.safe_get_full_optimizer_state(weight, "exp_avg").flatten().tolist()
        == [0] * 5 + [1] * 4
    )
    utils.safe_set_full_fp32_param(weight, 2.002 * ones)
    assert_same_bits(utils.safe_get_local_fp32_param(weight)[:4], 2.002 * ones.flatten()[:4])
    engine.save_16bit_model(folder)
    assert_same_bits(
        torch.load(folder / "pytorch_model.bin")["weight"].cpu(), 2 * ones.cpu().bfloat16()
    )


def dummies(device, _):
    fastoffload.enable(verbose=False)
    from accelerate.utils import DummyOptim, DummyScheduler

    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=ZERO3 | BLOCKS)
    accelerator, model = accelerate.Accelerator(deepspeed_plugin=plugin), Net(depth=1)
    optimizer = DummyOptim(model.parameters(), lr=0.5)
    schedule = DummyScheduler(optimizer, total_num_steps=6, warmup_num_steps=2)
    model, optimizer, _ = accelerator.prepare(model, optimizer, schedule)
    rates = []
    for batch in batches(5, device):
        rates.append(optimizer.param_groups[0]["lr"])
        accelerator.backward(model(batch))
    assert rates == [0, 0, 0.5, 0.5, 0.375]


def accumulates(device, _):
    """Each of these loops moves a weight by the mean of its micro-batches' gradients."""
    fastoffload.enable(verbose=False)
    import deepspeed

    file = {"train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
    file["zero_optimization"] = {"stage": 2}
    for clearer, is_plain in ((0, False), (1, False), (0, True)):
        model = nn.Linear(1, 1, bias=False)
        before, sgd = model.weight.item(), torch.optim.SGD(model.parameters(), 1)
        engine, *_ = made = deepspeed.initialize(model=model, optimizer=sgd, config=file)
        for value in (1.0, 3.0, 5.0, 7.0):
            made[clearer].zero_grad()
            loss = engine(torch.tensor([value], device=device)).sum()
            loss.backward() if is_plain else engine.backward(loss)
            engine.step()
        assert before - model.weight.item() == pytest.approx(2 + 6)


def test_lightning_keeps_a_loaders_order_on_one_device_and_refuses_what_it_cannot_save(tmp_path):
    lightning, seen = pytest.importorskip("lightning"), []

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            seen.append(int(batch))
            return self.layer(batch.float()).sum()

        def configure_optimizers(self):
            return adamw(self)

    def fit(*callbacks):
        (module := Module()).layer = nn.Linear(1, 1)
        options = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "logger": False}
        options |= {"strategy": fastoffload.LightningStrategy(), "default_root_dir": tmp_path}
        trainer = lightning.Trainer(callbacks=list(callbacks), **options)
        trainer.fit(module, torch.utils.data.DataLoader(range(8)))

    fit()
    assert seen == list(range(8))
    with pytest.raises(fastoffload.UnsupportedError, match="WeightAveraging"):
        fit(lightning.pytorch.callbacks.WeightAveraging())


@pytest.mark.parametrize(("script", "ranks"), [(touch_tensors, 2), (dummies, 1), (accumulates, 1)])
def test_deepspeeds_other_calls(script, ranks, tmp_path):
    device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
    launch(script, ranks, device, tmp_path, device=device)


@pytest.mark.parametrize("order", ["ours first", "theirs first", "optimizer first"])
def test_prepare_and_an_accelerator_work_together_in_any_order(order):
    reference, model = Net(depth=1), Net(depth=1)
    train(reference, adamw(reference), batches(2, CPU), clip=1e9)
    if order == "optimizer first":
        fastoffload.enable()
    accelerator, optimizer = accelerate.Accelerator(cpu=True), adamw(model)
    if order == "ours first":
        _, optimizer = fastoffload.prepare(model, optimizer, device=CPU)
    if order == "optimizer first":
        optimizer = accelerator.prepare(optimizer)
    model, optimizer = accelerator.prepare(model, optimizer)
    if order == "theirs first":
        _, optimizer = fastoffload.prepare(model, optimizer, device=CPU)
    for batch in batches(2, CPU):
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.stats()["gpu_bytes"] > 0
    assert_close_weights(model, reference)


def test_a_state_of_stock_accelerates_loads_and_one_optimizer_may_train_two_models(tmp_path):
    def start(count):
        accelerator, models = (
            accelerate.Accelerator(cpu=True),
            [nn.Linear(4, 4) for _ in range(count)],
        )
        *_, optimizer = accelerator.prepare(*models, adamw(nn.Sequential(*models)))
        return accelerator, nn.Sequential(*models), optimizer

    def step(accelerator, model, optimizer):
        accelerator.backward(model(torch.ones(4)).square().sum())
        optimizer.step()
        optimizer.zero_grad()

    for count in (1, 2):
        step(*(first := start(count)))
        first[0].save_state(tmp_path / str(count))
        fastoffload.enable()
        (second := start(count))[0].load_state(tmp_path / str(count))
        step(*first)
        step(*second)
        assert_close_weights(second[1], first[1])
