"""fp16 and bf16 against master weights kept in plain torch."""

import copy
import math

import pytest
import torch

import fastoffload
from support import PLACEMENTS, Net, adamw, assert_same_bits, batches, offload, train
from support.mixed_precision import (
    CLIP,
    SCALE,
    PlainMixedPrecision,
    masters_of,
)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_master_weights_match_plain_torch_element_by_element(dtype, placement, device, tmp_path):
    start = Net()
    plain = PlainMixedPrecision(start, dtype, device)
    # Stock AdamW gets the same gradients, and shows that the reference is AdamW.
    witness = copy.deepcopy(start)
    stock_adamw = adamw(witness)
    model, optimizer = offload(
        start, device, tmp_path, placement, dtype=dtype, initial_loss_scale=SCALE
    )
    assert_same_bits(masters_of(model, optimizer), list(start.parameters()))

    data = batches(12, device)
    for step in range(6):
        micro_batches = data[2 * step : 2 * step + 2]
        for param, grad in zip(witness.parameters(), plain.step(micro_batches), strict=True):
            param.grad = grad
        stock_adamw.step()
        train(model, optimizer, micro_batches, accumulate=2, clip=CLIP)
        assert_same_bits(masters_of(model, optimizer), plain.masters)
    assert_same_bits([p.detach().cpu().clone() for p in model.parameters()], plain.masters)
    torch.testing.assert_close(plain.masters, list(witness.parameters()), rtol=1e-6, atol=1e-7)


def snapshot(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict()["state"])
    return masters_of(model, optimizer), state


@pytest.mark.parametrize("poison", [math.inf, math.nan])
@pytest.mark.parametrize("placement", ["ram", "all-swap", "device"])
def test_an_overflow_skips_the_step_and_changes_nothing(placement, poison, device, tmp_path):
    def start(scale):
        settings = {"dtype": torch.float16, "initial_loss_scale": scale}
        return offload(Net(), device, tmp_path, placement, **settings)

    def spoil(grad):
        grad = grad.clone()
        grad[-1, -1] = poison
        return grad

    data = batches(4, device)
    model, optimizer = start(SCALE)
    train(model, optimizer, data[:2])
    before = snapshot(model, optimizer)
    hook = model.layers[2][1].weight.register_hook(spoil)
    _, [norm] = train(model, optimizer, data[2:3])
    hook.remove()

    assert not math.isfinite(norm)
    assert optimizer.step_was_skipped
    assert optimizer.loss_scale == SCALE / 2
    assert_same_bits(snapshot(model, optimizer), before)

    train(model, optimizer, data[3:])
    assert not optimizer.step_was_skipped
    twin, twin_optimizer = start(SCALE)
    train(twin, twin_optimizer, data[:2])
    twin_optimizer._loss_scale.value /= 2
    train(twin, twin_optimizer, data[3:])
    assert_same_bits(snapshot(model, optimizer), snapshot(twin, twin_optimizer))


def test_a_loss_that_is_never_finite_stops_with_advice(tmp_path):
    cpu = torch.device("cpu")
    model, optimizer = offload(Net(depth=1), cpu, tmp_path, "ram", dtype=torch.float16)
    with pytest.raises(fastoffload.EngineError, match="bf16 or fp32"):
        train(model, optimizer, batches(50, cpu), loss_of=lambda m, batch: m(batch) * math.nan)


def test_preparing_again_keeps_the_master_weights(device, tmp_path):
    model, optimizer = offload(Net(), device, tmp_path, dtype=torch.bfloat16)
    train(model, optimizer, batches(2, device))
    masters = masters_of(model, optimizer)
    _, second = fastoffload.prepare(model, adamw(model), fastoffload.Config(), device=device)
    assert_same_bits(masters_of(model, second), masters)
    with pytest.raises(fastoffload.UnsupportedError, match="prepared again"):
        optimizer.step()
