"""The block formats of GGUF files.

A decoder takes blocks as rows of bytes, and gives small integers in groups, with each group's scale and offset.
Those are fp32, so the results equal the `gguf` package's to the bit.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.backends import casts_in_kernels
from headrace.quantization.packed import Packed, Plane
from headrace.tensors.source import Source

Decoded = tuple[Tensor, Tensor, Tensor | None]
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Of every `run` bytes, the lowest field of each comes first, then the next one of each, and so on."""
    data = data.contiguous()
    mask, shifts = (1 << bits) - 1, range(0, 8, bits)
    if run % 8 == 0 and data.storage_offset() % 8 == 0 and data.data_ptr() % 8 == 0:  # Eight bytes at a time.
        data, mask, run = data.view(torch.int64), mask * 0x0101010101010101, run // 8
    fields = torch.stack([(data >> shift if shift else data).view(-1, run) for shift in shifts], 1)
    return fields.bitwise_and_(mask).view(torch.uint8).view(len(data), -1)


def _bits_in_order(data: Tensor) -> Tensor:
    return _fields(data, 1, 1)


def _less(codes: Tensor, middle: int) -> Tensor:
    return codes.view(torch.int8).sub_(middle)


def _q8_0(blocks: Tensor) -> Decoded:
    return blocks[:, 2:].view(torch.int8), _half(blocks, 0), None


def _q4_0(blocks: Tensor) -> Decoded:
    return _less(_fields(blocks[:, 2:], 4, 16), 8), _half(blocks, 0), None


def _q4_1(blocks: Tensor) -> Decoded:
    return _fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: Tensor) -> Decoded:
    codes = _fields(blocks[:, 6:], 4, 16).add_(_bits_in_order(blocks[:, 2:6]), alpha=16)
    return _less(codes, 16), _half(blocks, 0), None


def _q5_1(blocks: Tensor) -> Decoded:
    codes = _fields(blocks[:, 8:], 4, 16).add_(_bits_in_order(blocks[:, 4:8]), alpha=16)
    return codes, _half(blocks, 0), _half(blocks, 2)


def _q2_k(blocks: Tensor) -> Decoded:
    both = blocks[:, :16]
    return _fields(blocks[:, 16:80], 2, 32), _half(blocks, 80) * (both & 15), -_half(blocks, 82) * (both >> 4)


def _q3_k(blocks: Tensor) -> Decoded:
    codes = _fields(blocks[:, 32:96], 2, 32).add_(_fields(blocks[:, :32], 1, 32), alpha=4)
    scales = _fields(blocks[:, 96:104], 4, 8).add_(_fields(blocks[:, 104:108], 2, 4), alpha=16)
    return _less(codes, 4), _half(blocks, 108) * _less(scales, 32), None


def _scales_and_offsets(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight 6-bit numbers of each in twelve bytes, taken as three words. The last four borrow the others' top bits."""
    words = blocks[:, 4:16].unflatten(1, (3, 4)).transpose(0, 1).flatten().clone().view(torch.int32).view(3, -1)
    first, low = words[:2], torch.stack([words[2], words[2] >> 4]) & 0x0F0F0F0F
    numbers = torch.stack([first & 0x3F3F3F3F, low | (first >> 2) & 0x30303030], 2).view(torch.uint8)
    return _half(blocks, 0) * numbers[0], -_half(blocks, 2) * numbers[1]


def _q4_k(blocks: Tensor) -> Decoded:
    return _fields(blocks[:, 16:], 4, 32), *_scales_and_offsets(blocks)


def _q5_k(blocks: Tensor) -> Decoded:
    codes = _fields(blocks[:, 48:], 4, 32).add_(_fields(blocks[:, 16:48], 1, 32), alpha=16)
    return codes, *_scales_and_offsets(blocks)


def _q6_k(blocks: Tensor) -> Decoded:
    codes = _fields(blocks[:, :128], 4, 64).add_(_fields(blocks[:, 128:192], 2, 32), alpha=16)
    return _less(codes, 32), _half(blocks, 208) * blocks[:, 192:208].view(torch.int8), None


@functools.cache
def _iq4_levels(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(_IQ4_LEVELS, dtype=torch.int8).to(device)


def _iq4(data: Tensor) -> Tensor:
    return _iq4_levels(data.device)[_fields(data, 4, 16).int()]


def _iq4_nl(blocks: Tensor) -> Decoded:
    return _iq4(blocks[:, 2:]), _half(blocks, 0), None


def _iq4_xs(blocks: Tensor) -> Decoded:
    scales = _fields(blocks[:, 4:8], 4, 1).add_(_fields(blocks[:, 2:4], 2, 1), alpha=16)
    return _iq4(blocks[:, 8:]), _half(blocks, 0) * _less(scales, 32), None


class Format(NamedTuple):
    values: int
    nbytes: int
    decode: Callable[[Tensor], Decoded]

    def source(self, blocks: Source) -> Packed:
        return Packed([blocks], [Plane(torch.int16, self.nbytes // 2)], self._widen, self.values)

    def _widen(self, out: Tensor, blocks: Tensor) -> None:
        codes, scales, offsets = self.decode(blocks.view(torch.uint8))
        groups = out.view(*scales.shape, -1)
        if casts_in_kernels(out.device):  # With an offset the product is exact, so a fused add rounds the same.
            factors = codes.view(torch.int8).view(groups.shape), scales[..., None]
            if offsets is None:
                torch.mul(*factors, out=groups)
            else:
                torch.addcmul(offsets[..., None], *factors, out=groups)
            return
        values = groups if out.dtype == torch.float32 else torch.empty_like(groups, dtype=torch.float32)
        values.view(codes.shape).copy_(codes.view(torch.int8))  # The CPU converts signed bytes many times as fast.
        values.mul_(scales[..., None])
        if offsets is not None:
            values.add_(offsets[..., None])
        if values is not groups:
            groups.copy_(values)


FORMATS = {
    "Q4_0": Format(32, 18, _q4_0),
    "Q4_1": Format(32, 20, _q4_1),
    "Q5_0": Format(32, 22, _q5_0),
    "Q5_1": Format(32, 24, _q5_1),
    "Q8_0": Format(32, 34, _q8_0),
    "Q2_K": Format(256, 84, _q2_k),
    "Q3_K": Format(256, 110, _q3_k),
    "Q4_K": Format(256, 144, _q4_k),
    "Q5_K": Format(256, 176, _q5_k),
    "Q6_K": Format(256, 210, _q6_k),
    "IQ4_NL": Format(32, 18, _iq4_nl),
    "IQ4_XS": Format(256, 136, _iq4_xs),
}
