import copy

import pytest
import torch
from torch import nn

from fastoffload import CPUAdam, UnsupportedError
from support import assert_same_bits

SHAPES = [(), (0,), (1,), (31,), (33, 7), (700_001,)]
SETTINGS = {"lr": 3e-3, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.2}


def parameters(dtype=torch.float32):
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in SHAPES] + [torch.randn(5, 9).t()]
    return [nn.Parameter(tensor.to(dtype)) for tensor in tensors]


def run(optimizer, steps, grad_dtype=torch.float32):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for index, param in enumerate(optimizer.param_groups[0]["params"]):
            grad = torch.randn(param.shape, generator=generator).to(grad_dtype).to(param.dtype)
            param.grad = None if (index, step) == (3, 1) else grad
        optimizer.step()


@pytest.mark.parametrize("maximize", [False, True])
def test_it_matches_adamw_in_weights_and_state(maximize):
    ours, theirs = (
        cls(parameters(), **SETTINGS, maximize=maximize) for cls in (CPUAdam, torch.optim.AdamW)
    )
    run(ours, range(5))
    run(theirs, range(5))
    for view in (lambda o: o.param_groups[0]["params"], lambda o: o.state_dict()["state"]):
        torch.testing.assert_close(view(ours), view(theirs), rtol=2e-6, atol=2e-7)


@pytest.mark.parametrize(
    ("first", "second"), [(CPUAdam, torch.optim.AdamW), (torch.optim.AdamW, CPUAdam)]
)
def test_state_moves_to_and_from_adamw(first, second):
    unbroken = torch.optim.AdamW(parameters(), **SETTINGS)
    run(unbroken, range(4))
    params = parameters()
    before, after = first(params, **SETTINGS), second(params)
    run(before, range(2))
    after.load_state_dict(before.state_dict())
    run(after, range(2, 4))
    torch.testing.assert_close(params, unbroken.param_groups[0]["params"], rtol=2e-6, atol=2e-7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_weights_follow_an_fp32_master_through_a_reload(dtype):
    # Far too small a step for the 16-bit weight alone to register.
    settings = {"lr": 1e-5, "weight_decay": 5.0}
    masters = [nn.Parameter(param.detach().float()) for param in parameters(dtype)]
    run(CPUAdam(masters, **settings), range(40), dtype)
    params = parameters(dtype)
    first, second = CPUAdam(params, **settings), CPUAdam(params)
    run(first, range(20), dtype)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    run(second, range(20, 40), dtype)
    for param, master in zip(params, masters, strict=True):
        half_a_place = torch.finfo(dtype).eps / 2
        torch.testing.assert_close(param.float(), master, rtol=half_a_place, atol=2**-24)
    assert not torch.equal(params[-2], parameters(dtype)[-2])


def test_flushing_subnormals_in_torch_changes_no_bit():
    def second_moment():
        param = nn.Parameter(torch.zeros(8))
        param.grad = torch.full((8,), 1e-19)
        optimizer = CPUAdam([param])
        optimizer.step()
        return optimizer.state[param]["exp_avg_sq"].view(torch.int32)

    expected = second_moment()
    torch.set_flush_denormal(True)
    try:
        assert_same_bits(second_moment(), expected)
    finally:
        torch.set_flush_denormal(False)
    assert 0 < expected[0] < 1 << 23


def test_a_refusal_changes_nothing():
    with pytest.raises(UnsupportedError, match="amsgrad"):
        CPUAdam(parameters(), amsgrad=True)
    params = [*parameters(), nn.Parameter(torch.zeros(2, dtype=torch.float64))]
    with pytest.raises(UnsupportedError, match="float64"):
        run(CPUAdam(params), range(1))
    assert_same_bits(params[:-1], parameters())
