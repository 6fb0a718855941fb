"""What does not fit, or cannot be honoured, is refused before anything changes."""

import re

import pytest
import torch
from torch import nn

import fastoffload
from fastoffload import BudgetError, Config, ConfigError, UnsupportedError, _native
from fastoffload._sizes import GIB
from fastoffload._system.limits import host_budget
from support import CPU, Net, adamw, assert_same_bits, batches, offload, train, weights_of


def assert_untouched(model):
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    assert_same_bits(weights_of(model), weights_of(Net()))


def test_too_little_ram_is_refused_with_the_amount_that_works(monkeypatch):
    model = Net()
    with monkeypatch.context() as patch, pytest.raises(BudgetError) as refusal:
        patch.delattr(_native, "create_pool")
        fastoffload.prepare(model, adamw(model), Config(host_memory=500_000), device=CPU)
    assert "500,000 bytes" in str(refusal.value)
    assert "swap_dir" in str(refusal.value)
    assert_untouched(model)

    advice = re.search(r"host_memory='(.+?)'", str(refusal.value))[1]
    _, optimizer = fastoffload.prepare(model, adamw(model), Config(host_memory=advice), device=CPU)
    assert f"{optimizer.stats()['host_bytes']:,} bytes" in str(refusal.value)


def test_too_small_a_device_is_refused():
    model = Net()
    with pytest.raises(BudgetError, match=r"needs 40\.0 KiB .* Raise gpu_memory"):
        fastoffload.prepare(model, adamw(model), Config(gpu_memory="30KiB"), device=CPU)
    assert_untouched(model)


def test_a_swap_directory_that_is_gone_is_named(tmp_path):
    (tmp_path / "swap").mkdir()
    config = Config(swap_dir=tmp_path / "swap", host_memory="300KiB")
    (tmp_path / "swap").rmdir()
    model = Net()
    with pytest.raises(fastoffload.EngineError, match=re.escape(str(tmp_path / "swap"))):
        fastoffload.prepare(model, adamw(model), config, device=CPU)
    assert_untouched(model)


def test_a_disk_too_small_for_the_swap_is_refused_with_both_sizes(tmp_path, monkeypatch):
    open_swap = _native.open_swap
    monkeypatch.setattr(
        _native, "open_swap", lambda dirs, _, *rest: open_swap(dirs, 1 << 55, *rest[:-1])
    )
    model = Net()
    config = Config(swap_dir=tmp_path, host_memory="300KiB")
    with pytest.raises(BudgetError, match=rf"{1 << 35} MiB in swap_dir .* \d+ MiB free"):
        fastoffload.prepare(model, adamw(model), config, device=CPU)
    assert_untouched(model)


def test_auto_and_percentages_respect_the_cgroup(tmp_path, monkeypatch):
    files = {
        "proc/meminfo": f"MemTotal: {256 << 20} kB\nMemAvailable: {200 << 20} kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        "sys/fs/cgroup/job/memory.max": f"{64 * GIB}\n",
        "sys/fs/cgroup/job/memory.current": f"{4 * GIB}\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    limits = _native.read_limits(str(tmp_path))
    monkeypatch.setattr(_native, "read_limits", lambda: limits)

    assert 56 * GIB < host_budget(Config(), held=0).nbytes < 58 * GIB
    assert host_budget(Config(host_memory="50%"), held=0).nbytes == 32 * GIB
    too_much = host_budget(Config(host_memory="100GiB"), held=0)
    assert too_much.nbytes == 59 * GIB
    assert "only 60.0 GiB is free" in too_much.source


def test_several_swap_directories_give_the_same_bits(tmp_path):
    dirs = [tmp_path / name for name in ("a", "b", "ç d")]
    for directory in dirs:
        directory.mkdir()
    results = []
    for where, block in ((dirs[0], "1MiB"), (dirs, "12KiB")):
        start = Net(vocabulary=20_000)
        model, optimizer = offload(start, CPU, where, "all-swap", swap_block_size=block)
        train(model, optimizer, batches(3, CPU))
        results.append(weights_of(model))
    assert_same_bits(*results)


def test_gpu_memory_is_a_hard_limit_until_the_model_is_dropped(device, tmp_path):
    if device.type == "cpu":
        pytest.skip("only a GPU's allocator has a limit")
    model, _ = offload(Net(), device, tmp_path)
    model.layers[0].register_forward_hook(
        lambda *_: torch.empty(9 * GIB, device=device, dtype=torch.uint8)
    )
    with pytest.raises(torch.OutOfMemoryError, match="activation_memory"):
        model(batches(1, device)[0])
    fastoffload.prepare(model, None, device=device)
    assert torch.cuda.get_per_process_memory_fraction(device) == 1


class OwnStep(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (torch.optim.RMSprop, "RMSprop"),
        (torch.optim.NAdam, "NAdam"),
        (lambda params: torch.optim.AdamW(params, amsgrad=True), "amsgrad"),
        (OwnStep, "OwnStep"),
    ],
)
def test_another_optimizer_is_refused_by_name(make, named):
    model = Net()
    with pytest.raises(UnsupportedError, match=named):
        fastoffload.prepare(model, make(model.parameters()), device=CPU)
    assert_untouched(model)


def test_a_subclass_that_keeps_adams_step_is_accepted():
    class Tuned(torch.optim.AdamW):
        pass

    model = Net()
    _, optimizer = fastoffload.prepare(model, Tuned(model.parameters(), lr=0.5), device=CPU)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_models_that_cannot_be_offloaded_are_refused_by_name():
    with pytest.raises(UnsupportedError, match="meta device"):
        fastoffload.prepare(Net().to("meta"), None, device=CPU)
    with pytest.raises(UnsupportedError, match=r"torch\.compile"):
        fastoffload.prepare(torch.compile(Net(), backend="eager"), None, device=CPU)
    model = Net().double()
    with pytest.raises(UnsupportedError, match="float64"):
        fastoffload.prepare(model, adamw(model), device=CPU)
    with pytest.raises(ConfigError, match="that the model has not"):
        fastoffload.prepare(Net(), adamw(Net()), device=CPU)
