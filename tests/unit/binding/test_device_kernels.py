"""The device's kernels give the bits of the CPU's, at any length and alignment.

Without a GPU, the host back end takes the same path with the CPU's kernels.
"""

import functools
import itertools

import pytest
import torch

from fastoffload import _native

HOST, DEVICE = 1, 2
WEIGHT, LOW, GRAD, CARRY = range(4)
DTYPES = [torch.float32, torch.float16, torch.bfloat16]  # In the order of their codes.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CHUNK = 1 << 19
COUNTS = [0, 1, 7, 8, 9, 31, 33, 63, 64, 65, 255, 257, 2047, 4097, 8191, 8192, 8193, 20_000]
SETTINGS = [
    {"lr": 3e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.1},
    {"lr": 1e-5, "beta1": 0.5, "beta2": 0.9, "eps": 1e-30, "weight_decay": 0.01},
]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "fp16", "bf16"])


def settings_of(rule, which):
    """Flags and unlisted settings are on in the first set, where the rule has state for them."""
    names, state = _native.rules()[rule]
    return tuple(SETTINGS[which].get(name, 0.5 if state and not which else 0) for name in names)


@functools.cache
def supply(dtype, finite):
    """Magnitudes from subnormal to large, and zeros of both signs."""
    count, dice = CHUNK + 20_000, torch.Generator().manual_seed(4)
    values = torch.randn(count, generator=dice) * 0.05
    values[1::2] *= 10.0 ** torch.randint(-44, 6, (count // 2,), generator=dice)
    values[2::19], values[4::23] = 0.0, -0.0
    if not finite:
        values[5::301], values[70::301], values[200::301] = torch.inf, -torch.inf, torch.nan
    return values.to(dtype)


def awkward(count, dtype, dice, *, finite=True):
    start = int(torch.randint(10_000, (), generator=dice))
    return supply(dtype, finite)[start : start + count].clone()


def assert_same(actual, expected, what):
    """A NaN's sign and payload are no part of the promise."""
    actual = actual.cpu()
    if not torch.equal(actual.view(bits := BITS[actual.itemsize]), expected.view(bits)):
        same = actual.view(bits) == expected.view(bits)
        assert (same | actual.isnan() & expected.isnan()).all(), what


class Twins:
    """Each tensor twice in one pipeline: in RAM for the workers, and then on the device."""

    def __init__(self, device, dtype, rule, weight_tier=DEVICE, *, lacks_some_lows=False):
        self.device, self.dtype = device, dtype
        self.dice = torch.Generator().manual_seed(5)
        self.stream = torch.cuda.current_stream() if device.type == "cuda" else None
        self.core = _native.open_device(0 if self.stream else -1)
        self.workers = _native.create_workers(_native.detect_topology(), 2)
        self.margins = []
        self.shapes = [*itertools.product(COUNTS, (0, 1)), (CHUNK + 4173, 0)]
        self.shapes += [(CHUNK + 77, 3)] if self.stream else []
        self.in_ram = [self._arrays(count, rule) for count, _ in self.shapes]
        for arrays in self.in_ram[::3] if lacks_some_lows else ():
            arrays[LOW] = None
        self.on_device = [
            [
                None
                if array is None
                else self.copy(array, skew, weight_tier if at < GRAD else DEVICE)
                for at, array in enumerate(arrays)
            ]
            for arrays, (_, skew) in zip(self.in_ram, self.shapes, strict=True)
        ]
        tensors = [
            (
                DTYPES.index(dtype),
                len(arrays[WEIGHT]),
                rule,
                tuple(
                    None if array is None else (tiers[at >= GRAD], -1, array)
                    for at, array in enumerate(arrays)
                ),
                side is self.on_device,
            )
            for side, tiers in (
                (self.in_ram, (HOST, HOST)),
                (self.on_device, (weight_tier, DEVICE)),
            )
            for arrays in side
        ]
        self.all = range(len(tensors))
        staging = _native.create_pool(_native.staging_nbytes(CHUNK), -1, self.workers, self.core)
        names = (b"a tensor",) * len(tensors)
        streamed = torch.empty(2 * _native.staging_nbytes(CHUNK), dtype=torch.uint8, device=device)
        self.pipeline = _native.create_pipeline(
            tensors, names, self.workers, self.core, staging, 0, 1 << 12, None, 0, 1, streamed
        )

    def _arrays(self, count, rule):
        low = torch.randint(-(1 << 14), 1 << 14, (count,), generator=self.dice, dtype=torch.int16)
        halves = (None, None) if self.dtype == torch.float32 else (low, low.flip(0))
        weight, grad = (awkward(count, self.dtype, self.dice) for _ in range(2))
        state = [
            torch.zeros(-(-count // per_item), dtype=getattr(torch, item))
            for _, item, per_item in _native.rules()[rule][1]
        ]
        return [weight, halves[0], grad, halves[1], *state]

    def copy(self, array, skew, tier=DEVICE):
        """Starts `skew` items past an aligned address, between margins that must not change."""
        start = 16 + skew
        pins = tier == HOST and self.stream is not None
        whole = torch.full(
            (start + len(array) + 64,),
            77,
            dtype=array.dtype,
            pin_memory=pins,
            device=self.device if tier == DEVICE else "cpu",
        )
        self.margins += [whole[:start], whole[-64:]]
        return whole[start:-64].copy_(array)

    def put_grads(self, count, *, finite=True):
        grads = [awkward(size, self.dtype, self.dice, finite=finite) for size, _ in self.shapes]
        sent = [self.copy(grad, skew) for grad, (_, skew) in zip(grads, self.shapes, strict=True)]
        _native.put_grads(self.pipeline, self.all, sent * 2, [count] * len(self.all), self.stream)

    def check(self):
        sums = torch.tensor(_native.grad_sum_squares(self.pipeline, self.all), dtype=torch.float64)
        assert_same(*sums.chunk(2), "the sums of squares")
        for shape, actual, expected in zip(self.shapes, self.on_device, self.in_ram, strict=True):
            for at, array in enumerate(actual):
                if array is not None and len(array):
                    assert_same(array, expected[at], f"array {at} of {shape}")
        assert torch.cat([margin.cpu().float() for margin in self.margins]).eq(77).all()
        self.margins = self.margins[
            : 2 * sum(a is not None for each in self.on_device for a in each)
        ]

    def tensors_run_on_device(self):
        spans = torch.frombuffer(
            bytearray(_native.take_spans(self.pipeline, False)[0]), dtype=torch.int32
        ).view(-1, 6)
        return set(spans[spans[:, 5] == 6, 4].tolist())


@each_dtype
@pytest.mark.parametrize("rule", list(_native.rules()))
@pytest.mark.parametrize("weight_tier", [DEVICE, HOST], ids=["resident", "weight-in-ram"])
def test_updates(device, dtype, rule, weight_tier):
    twins = Twins(device, dtype, rule, weight_tier, lacks_some_lows=True)
    for step in range(1, 4):
        twins.put_grads(0, finite=step < 3)
        steps = [
            (settings_of(rule, i % 3 // 2), (0.7, -1)[i % 2], step)
            for i in range(len(twins.shapes))
        ]
        _native.wait(twins.pipeline)
        _native.take_spans(twins.pipeline, False)
        _native.update(twins.pipeline, twins.all, steps * 2, twins.stream)
        twins.check()
    assert twins.tensors_run_on_device() == set(twins.all[len(twins.shapes) + 2 :])


@each_dtype
def test_gradient_sums_and_their_squares(device, dtype):
    twins, limit = Twins(device, dtype, "adam"), _native.plain_sum_limit(DTYPES.index(dtype)) or 2
    _native.measure_grads(twins.pipeline, twins.all, twins.stream)
    twins.check()
    for finite in (True, False):
        for count in (0, 1, limit, limit + 1):
            twins.put_grads(count, finite=finite)
            twins.check()
    assert twins.tensors_run_on_device() == set(twins.all[len(twins.shapes) + 2 :])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=["fp16", "bf16"])
def test_splitting_and_joining(device, dtype):
    twins, code = Twins(device, dtype, "adam"), DTYPES.index(dtype)
    for (count, skew), here, there in zip(twins.shapes, twins.in_ram, twins.on_device, strict=True):
        master = awkward(count, torch.float32, twins.dice, finite=False)
        sent = twins.copy(master, skew)
        for convert in (_native.split_master, _native.join_master):
            convert(code, master, here[WEIGHT], here[LOW])
            convert(code, sent, there[WEIGHT], there[LOW], twins.core, twins.stream)
        if count:
            assert_same(sent, master, f"the master of {count, skew}")
    twins.check()
