"""The same training through each front end that leaves the loop to the script, against torch."""

import os
import warnings

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastoffload
from support import Net, adamw, assert_same_bits, batches, weights_of
from support.launch import launch
from support.ranks import shared_budget

STEPS, ACCUMULATION, CLIP, SCALE = 4, 2, 0.5, 1024.0
OVERFLOWING = 1  # In fp16, this step's loss is multiplied until its gradients overflow.


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def my_data(device, first, last, half):
    """Each micro-batch with the factor of its loss."""
    size = dist.get_world_size()
    mine = batches(STEPS * ACCUMULATION * size, device)[dist.get_rank() :: size]
    factors = [1e5 if half and i // ACCUMULATION == OVERFLOWING else 1.0 for i in range(len(mine))]
    return list(zip(mine, factors, strict=True))[first * ACCUMULATION : last * ACCUMULATION]


def in_torch(model, device, data, half):
    optimizer, skipped = adamw(model.to(device)), []
    schedule, scaler = halving(optimizer), torch.amp.GradScaler(device.type, SCALE, enabled=half)
    wrapped = nn.parallel.DistributedDataParallel(model)
    for index, (batch, factor) in enumerate(data, 1):
        with torch.autocast(device.type, torch.float16, enabled=half):
            scaler.scale(wrapped(batch) * factor / ACCUMULATION).backward()
        if index % ACCUMULATION == 0:
            scaler.unscale_(optimizer)
            skipped.append(not nn.utils.clip_grad_norm_(model.parameters(), CLIP).isfinite())
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
    return skipped


def in_accelerate(model, device, data, half, load, save, calls=1, **options):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(
        mixed_precision="fp16" if half else "no",
        gradient_accumulation_steps=ACCUMULATION,
        dataloader_config=accelerate.DataLoaderConfiguration(split_batches=True),
        **options or {"cpu": device.type == "cpu"},
    )
    optimizer, skipped = adamw(model), []
    parts = (model, optimizer, halving(optimizer))
    prepared = accelerator.prepare(*parts) if calls == 1 else map(accelerator.prepare, parts)
    wrapped, optimizer, schedule = prepared
    if load:
        accelerator.load_state(load)
    for batch, factor in data:
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(batch) * factor)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(wrapped.parameters(), CLIP)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            skipped += [accelerator.optimizer_step_was_skipped] * accelerator.sync_gradients
    accelerator.save_state(save)
    assert accelerator.unwrap_model(wrapped) is model
    assert accelerator.get_state_dict(wrapped).keys() == model.state_dict().keys()
    return skipped, optimizer.optimizer


def in_several_calls(*args):
    return in_accelerate(*args, calls=3)


def file_for(half):
    return {
        "train_batch_size": 4 * ACCUMULATION * dist.get_world_size(),
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": CLIP,
        "fp16": {"enabled": half},
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
    }


def with_plugin(model, device, data, half, *paths):
    file = file_for(half) | {"gradient_accumulation_steps": "auto"}
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=file)
    return in_accelerate(model, device, data, half, *paths, deepspeed_plugin=plugin)


def in_deepspeed(model, device, data, half, load, save):
    import deepspeed

    adam = deepspeed.ops.adam.DeepSpeedCPUAdam(model.parameters(), 1e-2, eps=1e-5, weight_decay=0.1)
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, optimizer=adam, lr_scheduler=halving, config=file_for(half)
    )
    if load:
        assert engine.load_checkpoint(load)[1]["note"] == "kept"
    skipped = []
    for batch, factor in data:
        engine.backward(engine(batch) * factor)
        is_boundary = engine.is_gradient_accumulation_boundary()
        engine.step()
        skipped += [not engine.was_step_applied()] * is_boundary
    engine.save_checkpoint(save, client_state={"note": "kept"})
    assert engine.global_steps == len(skipped) + (2 if load else 0)
    return skipped, optimizer


def in_lightning(model, device, data, half, load, save):
    import lightning

    skipped = []

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(batch[0]) * batch[1]

        def configure_optimizers(self):
            optimizer = adamw(self)
            return [optimizer], [{"scheduler": halving(optimizer), "interval": "step"}]

        def on_before_zero_grad(self, optimizer):
            skipped.append(optimizer.step_was_skipped)

    module = Module()
    module.model = model
    os.environ.update(LOCAL_RANK="0", NODE_RANK=os.environ["RANK"])  # The ranks share a device.
    precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", device.type)
    trainer = lightning.Trainer(
        strategy=fastoffload.LightningStrategy(model.config),
        accelerator=device.type,
        devices=1,
        num_nodes=dist.get_world_size(),
        plugins=[precision] if half else None,
        accumulate_grad_batches=ACCUMULATION,
        gradient_clip_val=CLIP,
        max_epochs=-1,
        max_steps=len(data) // ACCUMULATION + (2 if load else 0),
        barebones=True,
    )
    trainer.fit(module, iter(data), ckpt_path=load)
    trainer.save_checkpoint(save)
    return [*skipped[1:], trainer.optimizers[0].step_was_skipped], trainer.optimizers[0]


def compare(front_end, device, folder):
    def train(name, first=0, last=STEPS, half=False, load=None):
        model = Net(depth=2, seed=first)  # A resumed run owes nothing to these weights.
        dtype = torch.float16 if half else torch.float32
        model.config = shared_budget(
            "part-swap", model, device, folder, dtype, initial_loss_scale=SCALE
        )
        fastoffload.enable(model.config)
        data = my_data(device, first, last, half)
        skipped, optimizer = front_end(model, device, data, half, load, str(folder / name))
        assert isinstance(optimizer, fastoffload.OffloadOptimizer)
        fastoffload.disable()
        return weights_of(model), skipped

    warnings.filterwarnings("error", ".*train without the engine")
    stock = Net(depth=2)
    in_torch(stock, device, my_data(device, 0, STEPS, False), half=False)
    unbroken, _ = train("unbroken")
    torch.testing.assert_close(unbroken, weights_of(stock), rtol=1e-4, atol=2e-5)
    train("half-way", last=2)
    assert_same_bits(train("resumed", first=2, load=str(folder / "half-way"))[0], unbroken)
    skipped = in_torch(Net(depth=2), device, my_data(device, 0, STEPS, True), half=True)
    assert train("fp16", half=True)[1] == skipped == [False, True, False, False]


@pytest.mark.parametrize(
    ("front_end", "ranks"),
    [
        *(
            (each, ranks)
            for each in (in_accelerate, in_deepspeed, in_lightning)
            for ranks in (1, 2)
        ),
        (in_several_calls, 1),
        (with_plugin, 1),
    ],
)
def test_it_matches_torch_resumes_to_the_bit_and_skips_alike(front_end, ranks, device, tmp_path):
    if front_end is in_lightning:
        pytest.importorskip("lightning")
    if front_end in (in_deepspeed, with_plugin) and torch.cuda.is_available() != bool(
        device.index == 0
    ):
        pytest.skip("DeepSpeed's API takes the GPU if there is one")
    launch(compare, ranks, front_end, device, tmp_path, device=device)
