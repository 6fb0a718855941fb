"""Converting Adam's saved moments from one format to another. The C header has the formats."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastoffload import _native
from fastoffload._planning.arrays import SCALE_COUNT, state_arrays
from fastoffload._planning.library_rules import LIBRARY_RULES

_LEVEL_SHIFT = 20
_TOP_4BIT_CODE = 7
_LEAST_RATIO, _HUGE_RATIO = 2.0**-31, 2.0**64
_PIECE_COUNT = 1 << 20

_Coder = Callable[..., Sequence[Tensor]]


def _blocks(values: Tensor) -> Tensor:
    return pad(values, (0, -len(values) % SCALE_COUNT)).view(-1, SCALE_COUNT)


def _spread(of_blocks: Tensor, count: int) -> Tensor:
    return of_blocks.repeat_interleave(SCALE_COUNT)[:count]


def _to_levels(moment: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Codes, rounded to nearest, and the offset of each block."""
    bits = moment.abs().view(torch.int32).clamp(max=0x7FC00000)
    levels = (bits + (1 << (_LEVEL_SHIFT - 1))) >> _LEVEL_SHIFT
    offsets = (_blocks(levels).amax(1) - top).clamp(min=0)
    return (levels - _spread(offsets, len(levels))).clamp(min=0), offsets


def _from_levels(codes: Tensor, offsets: Tensor) -> Tensor:
    return ((codes + _spread(offsets, len(codes))) << _LEVEL_SHIFT).view(torch.float32)


def _rough_root(v: Tensor) -> Tensor:
    return ((((v.view(torch.int32) >> 24) & 127) + 64) << 23).view(torch.float32)


def _encode_8bit(m: Tensor, v: Tensor) -> Sequence[Tensor]:
    (m_codes, m_offsets), (v_codes, v_offsets) = _to_levels(m, 127), _to_levels(v, 255)
    return m_codes | m.signbit() * 128, v_codes, m_offsets | v_offsets << 16


def _decode_8bit(first: Tensor, second: Tensor, scales: Tensor) -> Sequence[Tensor]:
    size = _from_levels(first & 127, scales & 0xFFFF).where(first & 127 > 0, 0)
    return size * (1 - 2 * (first >> 7)), _from_levels(second, scales >> 16)


def _encode_4bit(m: Tensor, v: Tensor) -> Sequence[Tensor]:
    v_codes, offsets = _to_levels(v, 255)
    ratios = _blocks(m / _rough_root(_from_levels(v_codes, offsets)))
    ratios = ratios.where(ratios.abs() < _HUGE_RATIO, 0)
    bounds = (ratios.abs().amax(1).clamp(min=_LEAST_RATIO).view(torch.int32) >> 16) + 1
    codes = (ratios / (bounds << 16).view(torch.float32)[:, None] * _TOP_4BIT_CODE).round().int()
    even, odd = (codes & 15).view(-1, 2)[: -(-len(m) // 2)].unbind(1)
    return even | odd << 4, v_codes, bounds | offsets << 16


def _decode_4bit(first: Tensor, second: Tensor, scales: Tensor) -> Sequence[Tensor]:
    v = _from_levels(second, scales >> 16)
    codes = (torch.stack([first & 15, first >> 4], 1).view(-1)[: len(v)] ^ 8) - 8
    unit = (scales << 16).view(torch.float32) * (1 / _TOP_4BIT_CODE)
    return codes * _spread(unit, len(v)) * _rough_root(v), v


# For each of Adam's rules: from its arrays to the two moments in fp32, and back.
_FORMATS: dict[str | None, tuple[_Coder, _Coder]] = {
    "adam": (lambda *both: both, lambda *both: both),
    "adam_8bit": (_decode_8bit, _encode_8bit),
    "adam_4bit": (_decode_4bit, _encode_4bit),
}


def convert(
    saved: str | None, source: Sequence[Tensor], rule: str | None, target: Sequence[Tensor]
) -> None:
    """From the flat arrays of the rule `saved`, into those of `rule`."""

    def pieces(name: str | None, arrays: Sequence[Tensor], start: int) -> list[Tensor]:
        pairs = zip(state_arrays(name).values(), arrays, strict=True)
        return [a[s.item_count(start) : s.item_count(start + _PIECE_COUNT)] for s, a in pairs]

    (decode, _), (_, encode) = _FORMATS[saved], _FORMATS[rule]
    for start in range(0, len(source[1]), _PIECE_COUNT):
        given = (
            piece.to("cpu", torch.float32 if piece.is_floating_point() else torch.int32)
            for piece in pieces(saved, source, start)
        )
        for piece, made in zip(pieces(rule, target, start), encode(*decode(*given)), strict=True):
            piece.copy_(made)


def keys_of(rule: str | None) -> list[str]:
    return [spec.name for spec in state_arrays(rule).values()]


def saved_rule(rule: str | None, keys: Collection[str]) -> str | None:
    """Which rule saved a state with these keys: one that converts to `rule`, or else that one."""
    others = (saved for saved in _FORMATS if rule in _FORMATS and saved != rule)
    return next((other for other in others if keys_of(other)[0] in keys), rule)


def all_keys() -> set[str]:
    return {key for rule in (*_native.rules(), *LIBRARY_RULES) for key in keys_of(rule)}
