"""Outside forward and backward, parameters and gradients are tensors like any other."""

import copy
import io
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fastoffload
from fastoffload import _native
from fastoffload._params.scalar import as_scalar
from support import (
    Net,
    adamw,
    assert_close_weights,
    assert_same_bits,
    batches,
    offload,
    stock,
    train,
    weights_of,
)

placements = pytest.mark.parametrize("placement", ["ram", "all-swap", "device"])


@pytest.fixture
def slow_updates():
    _native.set_jitter(2000)
    yield
    _native.set_jitter(0)


@placements
@pytest.mark.usefixtures("slow_updates")
@pytest.mark.parametrize(
    "hold",
    [
        lambda m: m.layers[3][3].weight,
        lambda m: m.layers[3][3].weight.data,
        lambda m: m.layers[3][3].weight.detach().t()[1:].unbind()[2],
        lambda m: m.state_dict()["layers.3.3.weight"],
    ],
    ids=["parameter", "data", "view", "state-dict"],
)
def test_a_reference_from_before_the_step_waits_for_it(hold, placement, device, tmp_path):
    model, optimizer = offload(Net(), device, tmp_path, placement)
    held = hold(model)
    before = held.clone()
    train(model, optimizer, batches(1, device))
    seen = held.clone()
    optimizer.synchronize()
    assert_same_bits(seen, hold(model).clone())
    assert not torch.equal(seen, before)


def swap_and_restore(model):
    weight = model.layers[0][1].weight
    backup = weight.data
    weight.data = torch.zeros_like(weight)
    assert not weight.any()
    weight.data = backup


def scale_in_place(model):
    with torch.no_grad():
        model.embed.weight.mul_(0.9)


def add_through_data(model):
    model.layers[1][1].weight.data += model.layers[2][1].weight.data * 0.1


EDITS = {
    "no-grad": scale_in_place,
    "data-iadd": add_through_data,
    "data-row": lambda m: m.embed.weight.data[3].zero_(),
    "row-data": lambda m: m.embed.weight[4].data.fill_(0.25),
    "setitem": lambda m: m.embed.weight.data.__setitem__((slice(2), 5), -0.5),
    "init": lambda m: nn.init.constant_(m.layers[0][1].bias, 0.01),
    "out": lambda m: torch.clamp(m.embed.weight.data, -0.1, 0.1, out=m.embed.weight.data),
    "foreach": lambda m: torch._foreach_mul_([p.data for p in m.layers.parameters()], 0.99),
    "assign": lambda m: setattr(m.embed.weight, "data", m.embed.weight.data.flip(0)),
    "swap-and-restore": swap_and_restore,
    "load": lambda m: m.layers[1].load_state_dict(m.layers[2].state_dict()),
    "to-its-device": lambda m: m.to("cuda" if torch.cuda.is_available() and m.on_gpu else "cpu"),
}


@pytest.mark.parametrize("placement", ["part-swap", "all-swap"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_each_step_takes_effect_as_in_torch(edit, placement, device, tmp_path):
    start = Net()
    start.on_gpu = device.type == "cuda"
    pairs = stock(start, device), offload(start, device, tmp_path, placement)
    for model, optimizer in pairs:
        train(model, optimizer, batches(3, device), after_step=lambda m, _: EDITS[edit](m))
    assert_close_weights(pairs[1][0], pairs[0][0])


def reassign(model, _):
    for param in model.parameters():
        param.grad = torch.nan_to_num(param.grad)


def rebind_data(model, _):
    model.embed.weight.grad.data = model.embed.weight.grad.flip(0)


def drop_and_clip_again(model, _):
    model.embed.weight.grad *= 2
    model.layers[0][1].bias.grad = torch.ones_like(model.layers[0][1].bias)
    model.layers[1][1].bias.grad = None
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def replace_moments(model, optimizer):
    optimizer.state[model.embed.weight].update(
        step=torch.tensor(9.0),
        exp_avg=torch.zeros_like(model.embed.weight),
        exp_avg_sq=torch.ones_like(model.embed.weight),
    )


@placements
@pytest.mark.parametrize(
    "meddle",
    [reassign, rebind_data, drop_and_clip_again, replace_moments, lambda _, o: o.state.clear()],
)
def test_meddling_between_clipping_and_the_step(meddle, placement, device, tmp_path):
    def make(model):
        optimizer = adamw(model)
        optimizer.register_step_pre_hook(lambda stepping, *_: meddle(model, stepping))
        return optimizer

    pairs = stock(Net(), device, make), offload(Net(), device, tmp_path, placement, make)
    for model, optimizer in pairs:
        train(model, optimizer, batches(3, device), clip=0.01)
    assert_close_weights(pairs[1][0], pairs[0][0])


def test_code_written_for_one_device_works(device, tmp_path):
    seen = []
    for model, optimizer in (stock(Net(), device), offload(Net(), device, tmp_path)):
        first, second = batches(2, "cpu")
        model(first.to(next(model.parameters()).device)).backward()
        norms = torch.stack([param.grad.norm() for param in model.parameters()])
        held = model.embed.weight.grad
        direction = 0.1 * held / (held.norm() + 1e-8)
        snapshot = [value.cpu() for value in model.state_dict().values()]
        optimizer.step()
        optimizer.zero_grad()
        model(second.to(device)).backward()
        seen.append((norms, held.cpu(), direction.cpu(), snapshot))
    torch.testing.assert_close(seen[1], seen[0], rtol=1e-4, atol=2e-5)


def test_a_norm_that_goes_with_either_device_is_otherwise_a_plain_tensor(device):
    norm = as_scalar(torch.tensor(2.0, device=device))
    for place in ("cpu", device):
        assert_same_bits(torch.ones(3, device=place) / norm**2, torch.full([3], 0.25, device=place))
    norm += 1
    assert (f"{norm:.2f}", repr(norm)) == ("3.00", repr(torch.tensor(3.0, device=device)))
    assert b"fastoffload" not in pickle.dumps(norm)
    learnt = nn.Parameter(norm)
    (learnt * learnt).backward()
    assert learnt.grad == 6
    assert norm.unsqueeze_(0).shape == norm.shape == (1,)


def test_threads_may_run_one_model_that_is_all_on_the_device(tmp_path):
    cpu, usual = torch.device("cpu"), sys.getswitchinterval()
    (model, _), (batch,) = offload(Net(), cpu, tmp_path, "device"), batches(1, cpu)
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            losses = set(pool.map(torch.no_grad()(lambda x: model(x).item()), [batch] * 600))
    finally:
        sys.setswitchinterval(usual)
    assert losses == {Net()(batch).item()}


def shrink(module, _):
    module.weight.data.mul_(0.9)


def rebind(module, _):
    module.weight.data = module.weight.data.clamp(-0.05, 0.05)


def call_with_another_bias(module, inputs):
    if not getattr(module, "nested", False):
        module.nested = True
        torch.func.functional_call(module, {"bias": module.bias * 2}, inputs)
        module.nested = False


@pytest.mark.parametrize("placement", ["all-swap", "device"])
@pytest.mark.parametrize("hook", [shrink, rebind, call_with_another_bias])
def test_edits_inside_the_forward_pass(hook, placement, device, tmp_path):
    start = Net()
    start.layers[1][1].register_forward_pre_hook(hook)
    pairs = stock(start, device), offload(start, device, tmp_path, placement)
    for model, optimizer in pairs:
        train(model, optimizer, batches(4, device), accumulate=2)
    assert_close_weights(pairs[1][0], pairs[0][0])


def test_autograd_grad_and_parameter_hooks(device, tmp_path):
    [batch] = batches(1, device)
    results = []
    for model, _ in (stock(Net(), device), offload(Net(), device, tmp_path)):
        direct = torch.autograd.grad(model(batch), [model.embed.weight])[0]
        assert model.embed.weight.grad is None
        noticed = []
        model.embed.weight.register_hook(lambda grad: grad * 3)
        model.embed.weight.register_post_accumulate_grad_hook(
            lambda p, noticed=noticed: noticed.append(p.grad.cpu().clone())
        )
        model(batch).backward()
        results.append((direct, noticed))
    assert_same_bits(results[1], results[0])


def test_a_hook_registered_during_the_forward_pass_fires(device, tmp_path):
    def register(module, _):
        module.weight.register_hook(lambda grad: grad * 3)

    start = Net()
    start.layers[1][1].register_forward_pre_hook(register)
    gradients = []
    for model, _ in (stock(start, device), offload(start, device, tmp_path)):
        model(*batches(1, device)).backward()
        gradients.append(model.layers[1][1].weight.grad.cpu())
    assert_same_bits(*gradients)


@placements
def test_copies_and_pickles_are_plain_models(placement, device, tmp_path):
    model, optimizer = offload(Net(), device, tmp_path, placement)
    train(model, optimizer, batches(1, device))
    expected = weights_of(model)
    files = io.BytesIO(), io.BytesIO()
    torch.save(model, files[0])
    torch.save(model.state_dict(), files[1])
    for file in files:
        file.seek(0)
    copies = [copy.deepcopy(model), torch.load(files[0], weights_only=False), Net(seed=5)]
    copies[2].load_state_dict(torch.load(files[1], weights_only=True))
    train(model, optimizer, batches(1, device))

    for plain in copies:
        assert {type(p) for p in plain.parameters()} == {nn.Parameter}
        assert plain.head.weight is plain.embed.weight
        assert_same_bits(weights_of(plain), expected)
        plain.cpu()(batches(1, "cpu")[0]).backward()
        assert plain.embed.weight.grad.any()


def test_a_new_dtype_is_refused_in_training_and_allowed_before(device, tmp_path):
    model, _ = offload(Net(), device, tmp_path)
    with pytest.raises(fastoffload.UnsupportedError, match=r"embed\.weight .* torch\.float16"):
        model.half()
    assert_same_bits(weights_of(model), weights_of(Net()))

    with pytest.raises(fastoffload.UnsupportedError, match=r"set_\(\)"), torch.no_grad():
        model.embed.weight.set_(model.embed.weight.clone())
    released = fastoffload.release(model).half()
    assert {(type(p), p.device.type) for p in released.parameters()} == {(nn.Parameter, "cpu")}
    assert_same_bits(weights_of(released), weights_of(Net().half()))

    model, _ = offload(Net(), device, tmp_path, "ram", make=lambda _: None)
    assert_same_bits(weights_of(model.half()), weights_of(Net().half()))


def test_what_needs_the_memory_itself_raises(device, tmp_path):
    model, _ = offload(Net(), device, tmp_path, "ram", dtype=torch.bfloat16)
    for tensor in (model.embed.weight, model.embed.weight.data):
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.utils.dlpack.to_dlpack(tensor)
    with pytest.raises(fastoffload.UnsupportedError, match=r"share_memory_\(\) .* embed\.weight"):
        model.share_memory()


def test_a_parameter_keeps_its_hooks_through_prepare_and_release(device):
    model, seen = Net(), []
    model.embed.weight.register_hook(lambda _: seen.append("before"))
    model.embed.weight.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    earlier = model(*batches(1, "cpu"))  # Its graph refers to the parameters.
    fastoffload.prepare(model, adamw(model), fastoffload.Config(verbose=False), device=device)
    model(*batches(1, device)).backward()
    fastoffload.release(model)(*batches(1, "cpu")).backward()
    assert seen == ["before", "after"] * 2
    assert earlier.grad_fn


@pytest.mark.skipif(not hasattr(torch._C, "_storage_Use_Count"), reason="this torch cannot tell")
def test_a_tensor_that_was_given_as_data_is_freed_once_nobody_holds_it(device, tmp_path):
    model, _ = offload(Net(), device, tmp_path, "ram")
    given = []
    for param in model.parameters():
        param.data = values = param.data * 2
        given.append(StorageWeakRef(values.untyped_storage()))
    del values
    assert all(each.expired() for each in given[:-2])
    model(*batches(1, device))
    assert all(each.expired() for each in given)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@placements
def test_a_weights_storage_has_its_values_or_is_refused(placement, dtype, tmp_path):
    model, _ = offload(Net(), torch.device("cpu"), tmp_path, placement, dtype=dtype)
    weight, expected = model.embed.weight, Net().embed.weight.detach().view(-1)
    for storage in (weight.untyped_storage(), weight.data.untyped_storage()):
        assert storage.nbytes() >= expected.nbytes
        if dtype:
            with pytest.raises(RuntimeError, match="meta"):
                torch.empty(0).set_(storage).sum()
            with pytest.raises(fastoffload.UnsupportedError, match="Edit the tensor itself"):
                storage.copy_(expected.untyped_storage())
        else:
            assert_same_bits(torch.empty(0).set_(storage)[: len(expected)], expected)


def test_two_weights_may_swap_their_data_and_not_share_it(device, tmp_path):
    model, _ = offload(Net(), device, tmp_path, "ram")
    first, second = (layer[1].weight for layer in model.layers[:2])
    first.data, second.data = second.data, first.data
    model(*batches(1, device))
    first.data = second.data
    with pytest.raises(fastoffload.UnsupportedError, match=r"layers\.0.* layers\.1.* share"):
        model(*batches(1, device))


def read_in_child(param, pipe):
    try:
        pipe.send(param.tolist())
    except fastoffload.EngineError as error:
        pipe.send(str(error))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_harms_nothing(tmp_path):
    cpu = torch.device("cpu")
    reference, reference_optimizer = stock(Net(), cpu)
    train(reference, reference_optimizer, batches(1, cpu))
    model, optimizer = offload(Net(), cpu, tmp_path)
    ours, theirs = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=read_in_child, args=(model.embed.weight, theirs))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert "forked process" in ours.recv()
    train(model, optimizer, batches(1, cpu))
    assert_close_weights(model, reference)
