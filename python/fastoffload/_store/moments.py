"""Converting saved state from one rule's arrays to another's. The C header has the formats."""

from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from fastoffload import _native
from fastoffload._planning.arrays import state_arrays

_SCALE_COUNT = 64  # The elements of 8-bit moments that share a scale.
_LEVEL_SHIFT = 20
_PIECE_BLOCKS = 1 << 14

# Each takes the flat arrays of the first rule, and fills those of the second.
Convert = Callable[[Sequence[Tensor], Sequence[Tensor]], None]


def _pieces(count: int) -> Iterator[tuple[slice, slice]]:
    """Elements, and their scales."""
    for block in range(0, -(-count // _SCALE_COUNT), _PIECE_BLOCKS):
        end = block + _PIECE_BLOCKS
        yield slice(block * _SCALE_COUNT, min(end * _SCALE_COUNT, count)), slice(block, end)


def _encode(moment: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Codes, rounded to nearest, and the offset of each block."""
    bits = moment.abs().view(torch.int32).clamp(max=0x7FC00000)
    levels = (bits + (1 << (_LEVEL_SHIFT - 1))) >> _LEVEL_SHIFT
    padded = torch.nn.functional.pad(levels, (0, -len(levels) % _SCALE_COUNT))
    blocks = padded.view(-1, _SCALE_COUNT)
    offsets = (blocks.amax(1) - top).clamp(min=0)
    return (blocks - offsets[:, None]).clamp(min=0).view(-1)[: len(levels)], offsets


def pack(source: Sequence[Tensor], target: Sequence[Tensor]) -> None:
    first_codes, second_codes, scales = target
    for elements, blocks in _pieces(len(first_codes)):
        m, v = (moment[elements].to("cpu", torch.float32) for moment in source)
        (m_codes, m_offsets), (v_codes, v_offsets) = _encode(m, 127), _encode(v, 255)
        first_codes[elements].copy_(m_codes | m.signbit() * 128)
        second_codes[elements].copy_(v_codes)
        scales[blocks].copy_(m_offsets | v_offsets << 16)


def unpack(source: Sequence[Tensor], target: Sequence[Tensor]) -> None:
    (*codes, scales), (first, second) = source, target
    for elements, blocks in _pieces(len(first)):
        m, v = (each[elements].to("cpu", torch.int32) for each in codes)
        scale = scales[blocks].cpu().repeat_interleave(_SCALE_COUNT)[: len(m)]
        size = (((m & 127) + (scale & 0xFFFF)) * (m & 127 > 0)) << _LEVEL_SHIFT
        first[elements].copy_(size.view(torch.float32) * (1 - 2 * (m >> 7)))
        second[elements].copy_(((v + (scale >> 16)) << _LEVEL_SHIFT).view(torch.float32))


CONVERSIONS: dict[tuple[str | None, str | None], Convert] = {
    ("adam", "adam_8bit"): pack,
    ("adam_8bit", "adam"): unpack,
}


def keys_of(rule: str | None) -> list[str]:
    return [spec.name for spec in state_arrays(rule).values()]


def saved_rule(rule: str | None, keys: Collection[str]) -> str | None:
    """Which rule saved a state with these keys: one that converts to `rule`, or else that one."""
    others = (saved for saved, own in CONVERSIONS if own == rule)
    return next((other for other in others if set(keys_of(other)) & set(keys)), rule)


def all_keys() -> set[str]:
    return {key for rule in _native.rules() for key in keys_of(rule)}
