"""Adam in stock torch operations, for state that is on the GPU.

It gives the bits of csrc/adam, by the same IEEE operations in the same order. That rules out
fused ones on floats (addcmul, lerp, an `alpha`) and division by a scalar, which is a multiplication
on a GPU. Memory traffic is its whole cost, so integers are kept as narrow as they can be.
"""

import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastoffload._planning.layout import SCALE_COUNT, Array, scale_count
from fastoffload._store.pipeline import AdamStep

SCRATCH_PER_ELEMENT = 40  # The bytes of temporaries, at most.

_EXPONENT = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF
_LEVEL_SHIFT = 20
_FRACTION = 0xFFFF << (_LEVEL_SHIFT - 16)
_INDEX_FACTOR, _STEP_FACTOR, _MIX_FACTOR = 0xC13FA9A9, 0x9E3779B9, 0x2C1B3C6D


def _fp32(value: float) -> float:
    try:
        rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)
    return rounded


def _int32(value: int) -> int:
    return (value + (1 << 31)) % (1 << 32) - (1 << 31)


class _Coefficients(NamedTuple):
    grad_scale: float
    l2: float
    decay: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    inv_sqrt_bias2: float
    eps: float
    step_size: float

    @classmethod
    def of(cls, adam: AdamStep) -> "_Coefficients":
        exact = (
            adam.grad_scale,
            0 if adam.decoupled else adam.weight_decay,
            1 - adam.lr * adam.weight_decay if adam.decoupled else 1,
            1 - adam.beta1,
            adam.beta2,
            1 - adam.beta2,
            1 / math.sqrt(1 - adam.beta2**adam.step),
            adam.eps,
            adam.lr / (1 - adam.beta1**adam.step),
        )
        return cls(*map(_fp32, exact))


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _with_quiet_nan(values: Tensor) -> Tensor:
    """In place. Rounding a NaN's bits could carry into the sign."""
    return values.nan_to_num_(math.nan, math.inf, -math.inf)


def _half_exponent(weight: Tensor) -> Tensor:
    return (_bits(weight) & _EXPONENT).clamp_(min=113 << 23)


def _load_master(weight: Tensor, low: Tensor | None) -> Tensor:
    if low is None:
        return weight
    high = weight.float()
    if weight.dtype == torch.float16:
        unit = _floats(_half_exponent(high).sub_(25 << 23))
        # 0 - low and not -low, which would make a -0 of the core's +0.
        return high.sub_(torch.rsub(low.float(), 0).mul_(unit))
    return _floats(_bits(high).add_(torch.where(weight == 0, low.clamp(min=0), low)))


def _store_master(master: Tensor, weight: Tensor, low: Tensor | None) -> None:
    if low is None:
        return
    if weight.dtype == torch.float16:
        high = weight.copy_(master).float()
        per_unit = _floats(torch.rsub(_half_exponent(high), _int32(279 << 23)))
        low.copy_(master.sub_(high).mul_(per_unit).nan_to_num_(0, 0, 0).round_())
    else:
        bits = _bits(_with_quiet_nan(master))
        low.copy_(bits)
        weight.view(torch.int16).copy_(bits.add_(0x8000).bitwise_right_shift_(16))


def _in_blocks(codes: Tensor) -> Tensor:
    """As int16, a block to a row. The last is padded with zeros, as the core pads it."""
    wide = codes.to(torch.int16)
    if missing := -len(codes) % SCALE_COUNT:
        wide = torch.nn.functional.pad(wide, (0, missing))
    return wide.view(-1, SCALE_COUNT)


def _load_moments(m_codes: Tensor, v_codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """A level and a sign are the top bits of a bfloat16."""
    offsets = scales.view(torch.int16).view(-1, 2)
    size = _in_blocks(m_codes & 0x7F)
    m = size.addcmul_(size.clamp(max=1), offsets[:, :1]).bitwise_left_shift_(4)
    m.add_(_in_blocks(m_codes & 0x80), alpha=256)
    v = _in_blocks(v_codes).add_(offsets[:, 1:]).bitwise_left_shift_(4)
    return m.view(torch.bfloat16).float().view(-1), v.view(torch.bfloat16).float().view(-1)


def _noise(start: int, count: int, step: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each moment, a random fraction of a level."""
    bits = torch.arange(count, dtype=torch.int32, device=device).mul_(_int32(_INDEX_FACTOR))
    bits += _int32(start * _INDEX_FACTOR + step * _STEP_FACTOR)
    bits.bitwise_xor_((bits >> 15).bitwise_and_(0x1FFFF)).mul_(_MIX_FACTOR)
    second = (bits >> 12).bitwise_and_(_FRACTION)
    return bits.bitwise_left_shift_(4).bitwise_and_(_FRACTION).bitwise_xor_(second), second


def _encode(moment: Tensor, fraction: Tensor, top: int, offsets: Tensor) -> Tensor:
    """Consumes `moment`, fills `offsets` and returns the codes."""
    magnitude = _bits(moment).bitwise_and_(_MAGNITUDE).add_(fraction)
    levels = magnitude.bitwise_right_shift_(_LEVEL_SHIFT).to(torch.int16).view(-1, SCALE_COUNT)
    offsets.copy_(levels.amax(1, keepdim=True).sub_(top).clamp_(min=0))
    return levels.sub_(offsets).clamp_(min=0).view(-1).to(torch.uint8)


def _store_moments(m: Tensor, v: Tensor, piece: Mapping[Array, Tensor], at: int, step: int) -> None:
    count = len(piece[Array.EXP_AVG])
    offsets = piece[Array.SCALES].view(torch.int16).view(-1, 2)
    m_noise, v_noise = _noise(at, len(m), step, m.device)
    signs = _with_quiet_nan(m).signbit().view(torch.uint8)
    m_codes = _encode(m, m_noise, 127, offsets[:, :1])
    torch.add(m_codes[:count], signs[:count], alpha=128, out=piece[Array.EXP_AVG])
    piece[Array.EXP_AVG_SQ].copy_(_encode(_with_quiet_nan(v), v_noise, 255, offsets[:, 1:])[:count])


def _update_piece(c: _Coefficients, piece: Mapping[Array, Tensor], at: int, step: int) -> None:
    weight, low = piece[Array.WEIGHT], piece.get(Array.LOW)
    m, v = piece[Array.EXP_AVG], piece[Array.EXP_AVG_SQ]
    p = _load_master(weight, low)
    g = piece[Array.GRAD].to(torch.float32, copy=True).mul_(c.grad_scale)
    if c.l2:
        g += p * c.l2
    if Array.SCALES in piece:
        m, v = _load_moments(m, v, piece[Array.SCALES])
        if len(g) < len(m):
            g = torch.cat([g, torch.zeros_like(m[len(g) :]).mul_(c.grad_scale)])
    m += (g - m).mul_(c.one_minus_beta1)
    v.mul_(c.beta2).add_((g * c.one_minus_beta2).mul_(g))
    if v.is_cpu:  # There torch's fp32 square root is not always the nearest.
        g.copy_(v.double().sqrt_())
    else:
        torch.sqrt(v, out=g)
    change = torch.div(m, g.mul_(c.inv_sqrt_bias2).add_(c.eps), out=g).mul_(c.step_size)
    if c.decay != 1:
        p *= c.decay
    _store_master(p.sub_(change[: len(p)]), weight, low)
    del p, g, change
    if Array.SCALES in piece:
        _store_moments(m, v, piece, at, step)


def piece_of(arrays: Mapping[Array, Tensor], first: int, count: int) -> dict[Array, Tensor]:
    """Of flat arrays. `first` is a multiple of SCALE_COUNT."""
    elements = slice(first, first + count)
    scales = slice(scale_count(first), scale_count(first + count))
    return {a: tensor[scales if a is Array.SCALES else elements] for a, tensor in arrays.items()}


def update(adam: AdamStep, arrays: Mapping[Array, Tensor], at_once: int, first: int) -> None:
    """Update flat `arrays` in place, `at_once` elements at a time. `first` is where they start."""
    coefficients = _Coefficients.of(adam)
    count = scale_count(at_once) * SCALE_COUNT
    for start in range(0, len(arrays[Array.WEIGHT]), count):
        _update_piece(coefficients, piece_of(arrays, start, count), first + start, adam.step)
