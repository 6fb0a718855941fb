"""Converting saved moments between fp32 and 8 bits. include/fastoffload.h has the format."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from fastoffload._planning.layout import SCALE_COUNT, Array, scale_count

FP32_KEYS = {"exp_avg": Array.EXP_AVG, "exp_avg_sq": Array.EXP_AVG_SQ}
PACKED_KEYS = {
    "exp_avg_8bit": Array.EXP_AVG,
    "exp_avg_sq_8bit": Array.EXP_AVG_SQ,
    "scales_8bit": Array.SCALES,
}

_LEVEL_SHIFT = 20
_PIECE_BLOCKS = 1 << 14


def _pieces(count: int) -> Iterator[tuple[slice, slice]]:
    """Elements, and their scales."""
    for block in range(0, scale_count(count), _PIECE_BLOCKS):
        end = block + _PIECE_BLOCKS
        yield slice(block * SCALE_COUNT, min(end * SCALE_COUNT, count)), slice(block, end)


def _encode(moment: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Codes, rounded to nearest, and the offset of each block."""
    bits = moment.abs().view(torch.int32).clamp(max=0x7FC00000)
    levels = (bits + (1 << (_LEVEL_SHIFT - 1))) >> _LEVEL_SHIFT
    blocks = torch.nn.functional.pad(levels, (0, -len(levels) % SCALE_COUNT)).view(-1, SCALE_COUNT)
    offsets = (blocks.amax(1) - top).clamp(min=0)
    return (blocks - offsets[:, None]).clamp(min=0).view(-1)[: len(levels)], offsets


def pack(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    first, second = (source[key].reshape(-1) for key in FP32_KEYS)
    first_codes, second_codes, scales = (target[key].view(-1) for key in PACKED_KEYS)
    for elements, blocks in _pieces(len(first)):
        m, v = (moment[elements].to("cpu", torch.float32) for moment in (first, second))
        (m_codes, m_offsets), (v_codes, v_offsets) = _encode(m, 127), _encode(v, 255)
        first_codes[elements].copy_(m_codes | m.signbit() * 128)
        second_codes[elements].copy_(v_codes)
        scales[blocks].copy_(m_offsets | v_offsets << 16)


def unpack(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    first_codes, second_codes, scales = (source[key].reshape(-1) for key in PACKED_KEYS)
    first, second = (target[key].view(-1) for key in FP32_KEYS)
    for elements, blocks in _pieces(len(first)):
        m, v = (codes[elements].to("cpu", torch.int32) for codes in (first_codes, second_codes))
        scale = scales[blocks].cpu().repeat_interleave(SCALE_COUNT)[: len(m)]
        size = (((m & 127) + (scale & 0xFFFF)) * (m & 127 > 0)) << _LEVEL_SHIFT
        first[elements].copy_(size.view(torch.float32) * (1 - 2 * (m >> 7)))
        second[elements].copy_(((v + (scale >> 16)) << _LEVEL_SHIFT).view(torch.float32))
