"""The engine's threads that take micro-batches through each block together."""

import gc
import os
import threading
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

import fastoffload
from fastoffload._compute import microbatch_checks, microbatch_threads
from fastoffload._system import affinity
from support import (
    CPU,
    PLACEMENTS,
    Net,
    assert_same_bits,
    batches,
    offload,
    stock,
)
from support import ranks as rank_support
from support.compare import gradients_of
from support.launch import launch
from support.mishaps import press_ctrl_c, run_out_of_memory


def backward(model, batch, skip=()):
    model(batch, skip).backward()


def run_group(model, optimizer, steps):
    return optimizer._engine.run_microbatches(list(steps), model)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_are_torchs_when_layers_are_skipped_and_placement_changes_no_bit(
    reentrant, device, tmp_path
):
    start, data, skips = Net(reentrant=reentrant), batches(4, device), [(), {1}, {0, 3}, {1, 2}]
    reference, _ = stock(start, device)
    for batch, skip in zip(data, skips, strict=True):
        backward(reference, batch, skip)
    results = []
    for placement in PLACEMENTS:
        model, optimizer = offload(start, device, tmp_path, placement)
        run_group(model, optimizer, map(partial, [backward] * 4, [model] * 4, data, skips))
        results.append(gradients_of(model))
        assert_same_bits(results[-1], results[0])
    torch.testing.assert_close(results[0], gradients_of(reference))


def test_sixteen_bit_gradients_are_summed_in_fp32(device, tmp_path):
    model, optimizer = offload(Net(), device, tmp_path, dtype=torch.bfloat16)
    steps, singly = [partial(backward, model, batch) for batch in batches(8, device)], []
    for step in steps:
        step()
        singly.append(gradients_of(model))
        optimizer.zero_grad()
    run_group(model, optimizer, steps)
    exact = {name: sum(each[name] for each in singly).bfloat16().float() for name in singly[0]}
    assert_same_bits(gradients_of(model), exact)


def test_a_checkpoint_recomputes_with_each_micro_batchs_own_dropout(device, tmp_path):
    results = []
    for reentrant in (None, False, True):
        start = Net(reentrant=reentrant)
        for layer in start.layers:
            layer[2] = nn.Sequential(nn.GELU(), nn.Dropout(0.5))
        model, optimizer = offload(start, device, tmp_path, "all-swap")
        torch.manual_seed(0)
        batch = batches(1, device)[0]
        run_group(model, optimizer, [partial(backward, model, batch)] * 3)
        results.append(gradients_of(model))
        assert (
            len(set(run_group(model, optimizer, [lambda m=model, b=batch: m(b).item()] * 3))) == 3
        )
    torch.testing.assert_close(results[1:], results[:1] * 2)


def test_micro_batches_run_under_the_callers_autocast(device, tmp_path):
    model, optimizer = offload(Net(), device, tmp_path)
    steps = [lambda: model.head(model.hidden(batches(1, device)[0])).dtype] * 2
    with torch.autocast(device.type, torch.bfloat16):
        assert run_group(model, optimizer, steps) == [torch.bfloat16] * 2
    assert run_group(model, optimizer, steps) == [torch.float32] * 2


def hook_count(model):
    tables = microbatch_checks.global_hooks()
    tables += [hooks for each in model.modules() for hooks in microbatch_checks.module_hooks(each)]
    tables += [
        hooks for each in model.parameters() for hooks in microbatch_checks.parameter_hooks(each)
    ]
    return sum(map(len, tables))


def do_nothing(*_):
    pass


HOOKS = {
    "forward": ("layers.1", lambda model: model.layers[1].register_forward_hook(do_nothing)),
    "pre": ("layers.1", lambda model: model.layers[1].register_forward_pre_hook(do_nothing)),
    "backward": ("layers.1", lambda m: m.layers[1].register_full_backward_pre_hook(do_nothing)),
    "global": (
        "every module",
        lambda _: nn.modules.module.register_module_forward_hook(do_nothing),
    ),
    "weight": ("embed.weight", lambda model: model.embed.weight.register_hook(do_nothing)),
}


@pytest.mark.parametrize("hooked", [{0, 1, 2}, {0}, {2}], ids=str)
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_for_one_micro_batch_is_refused_and_none_is_left(kind, hooked, tmp_path):
    model, optimizer = offload(Net(), CPU, tmp_path, "ram")
    (holder, register), before = HOOKS[kind], hook_count(model)
    originals = dict(vars(RemovableHandle))

    def step(index, batch):
        handle = register(model) if index in hooked else None
        backward(model, batch)
        if handle:
            handle.remove()

    steps = [partial(step, *each) for each in enumerate(batches(3, CPU))]
    with pytest.raises(fastoffload.UnsupportedError, match=f"a hook on {holder}, .*group=1"):
        run_group(model, optimizer, steps)
    assert hook_count(model) == before
    assert dict(vars(RemovableHandle), next_id=0) == dict(originals, next_id=0)


def test_hooks_that_no_other_micro_batch_meets_are_allowed(tmp_path):
    model, optimizer = offload(Net(), CPU, tmp_path, "ram")
    reference, data = Net(), batches(3, CPU)

    def step(net, batch):
        net.layers[1].register_forward_hook(do_nothing).remove()
        loss = net(batch)
        loss.register_hook(lambda grad: grad * batch.float().mean())
        loss.backward()

    for batch in data:
        step(reference, batch)
    run_group(model, optimizer, [partial(step, model, batch) for batch in data])
    torch.testing.assert_close(gradients_of(model), gradients_of(reference))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleDict({str(index): nn.Linear(64, 64) for index in range(8)})

    def forward(self, x, chosen):
        return sum(self.experts[index](x) for index in chosen)


def test_a_budget_that_splits_a_layer_of_experts_changes_no_bit(tmp_path):
    def step(model, seed, chosen):
        x = torch.randn(3, 64, generator=torch.Generator().manual_seed(seed)).bfloat16()
        model[1](model[0](x, chosen), chosen).square().sum().backward()

    results, block_counts = [], []
    for placement in ("all-swap", "device-state"):
        start = nn.ModuleList([Routed(), Routed()])
        model, optimizer = offload(start, CPU, tmp_path, placement, dtype=torch.bfloat16)
        routes = enumerate(["0127", "27", "134567", "7"])
        run_group(model, optimizer, [partial(step, model, *route) for route in routes])
        results.append(gradients_of(model))
        block_counts.append(len({record.spec.block for record in optimizer._engine.store.records}))
    assert block_counts[0] > block_counts[1]
    assert_same_bits(*results)


@pytest.mark.usefixtures("heeding_ctrl_c")
@pytest.mark.parametrize("phase", ["forward_hook", "full_backward_hook"])
@pytest.mark.parametrize(
    ("mishap", "error"),
    [(run_out_of_memory, torch.OutOfMemoryError), (press_ctrl_c, KeyboardInterrupt)],
)
def test_an_error_in_one_micro_batch_ends_all_and_harms_nothing(mishap, error, phase, tmp_path):
    model, optimizer = offload(Net(), CPU, tmp_path, "all-swap")
    steps = [partial(backward, model, batch) for batch in batches(3, CPU)]
    run_group(model, optimizer, steps)
    expected, calls = gradients_of(model), iter(range(9))
    hook = getattr(model.layers[2], f"register_{phase}")(
        lambda *_: mishap() if next(calls) == 1 else None
    )
    with pytest.raises(error):
        run_group(model, optimizer, steps)
    runners = [thread for thread in threading.enumerate() if thread.name == "fo-micro-batch"]
    assert set(runners) == {runner.thread for runner in microbatch_threads._idle_runners}
    hook.remove()
    optimizer.zero_grad()
    run_group(model, optimizer, steps)
    assert_same_bits(gradients_of(model), expected)


def _reduce_the_loss_after_backward(folder):
    def step(model, batch):
        loss = model(batch, {0, 1} if dist.get_rank() else ())
        loss.backward()
        dist.all_reduce(loss.detach())

    results = []
    for grouped in (False, True):
        model, optimizer = rank_support.offload(Net(), CPU, folder, "ram")
        steps = [partial(step, model, batch) for batch in rank_support.my_batches(2, CPU)]
        for group in [steps] if grouped else ([each] for each in steps):
            run_group(model, optimizer, group)
        results.append([optimizer.gradient(param) for param in model.parameters()])
    return results


def test_ranks_that_skip_other_layers_may_use_a_collective_after_backward(tmp_path):
    for apart, grouped in launch(_reduce_the_loss_after_backward, 2, tmp_path):
        torch.testing.assert_close(grouped, apart)


def test_a_thread_that_starts_during_a_group_is_not_left_on_its_one_cpu():
    allowed, done = os.sched_getaffinity(0), threading.Event()
    thread = threading.Thread(target=done.wait, daemon=True)
    with affinity.on_one_cpu():
        thread.start()
        assert len(os.sched_getaffinity(thread.native_id)) == 1
    assert os.sched_getaffinity(thread.native_id) == os.sched_getaffinity(0) == allowed
    done.set()


def test_a_group_ages_no_objects_and_frees_its_cycles_at_the_end(tmp_path):
    model, optimizer = offload(Net(), CPU, tmp_path, "ram")
    thresholds, generations, cycles = gc.get_threshold(), set(), []

    def note(phase, info):
        if microbatch_threads.current():
            generations.add(info["generation"])

    def step(batch):
        cycle = torch.zeros(1)
        cycle.held = cycle, [[] for _ in range(100_000)]
        cycles.append(weakref.ref(cycle))
        backward(model, batch)

    gc.collect()
    gc.callbacks.append(note)
    try:
        run_group(model, optimizer, (partial(step, batch) for batch in batches(2, CPU)))
    finally:
        gc.callbacks.remove(note)
    assert generations == {0}
    assert [cycle() for cycle in cycles] == [None, None]
    assert gc.get_threshold() == thresholds
