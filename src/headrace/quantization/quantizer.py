"""Rounds weights to what `storage_dtype` names.

Only operations that round alike on every device are used, so that every tier gets the same bytes.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.errors import OptionError
from headrace.quantization import fp8
from headrace.quantization.description import Format, Plane, column, lookup
from headrace.quantization.ggml import IQ4_LEVELS
from headrace.quantization.packed import ByRows, Packed, aligned, from_halves
from headrace.tensors.source import Cast, Source, values_at_a_time
from headrace.torch_private import outside_inference_mode

BLOCK = 32
"""The values of int8 or int4 that share a scale."""
_BYTES, _NIBBLES = Plane(0, 2 + BLOCK, BLOCK), Plane(0, 2 + BLOCK // 2, BLOCK)
INTEGERS = {
    torch.int8: Format("int8", _BYTES.real(torch.bfloat16) * _BYTES.integer(2 + column(BLOCK), signed=True)),
    torch.int4: Format(  # type: ignore[attr-defined]
        "int4", _NIBBLES.real(torch.bfloat16) * lookup(IQ4_LEVELS, _NIBBLES.fields(2, 4, column(BLOCK), BLOCK // 2))
    ),
}
"""GGUF's Q8_0 and IQ4_NL, but with scales in bf16, which has the range of any weight."""


def row_bytes(columns: int, storage: torch.dtype) -> int:
    if storage in INTEGERS:
        return INTEGERS[storage].pitches(columns)[0]
    return columns + 4 if fp8.is_fp8(storage) else columns * storage.itemsize


class Quantized(ByRows):
    """The packed bytes of rows of `stored` elements, which are rounded to `dtype` and then to `storage`."""

    packed = False  # These are the bytes to hold, also where the elements come from another packed format.

    def __init__(self, source: Source, stored: torch.dtype, dtype: torch.dtype, columns: int, storage: torch.dtype):
        line = columns * stored.itemsize
        super().__init__([source], [(line, 1)], torch.uint8, source.nbytes // line, row_bytes(columns, storage))
        self.dtypes = stored, dtype, storage

    def make_rows(self, out: Tensor, inputs: Sequence[Tensor]) -> None:
        stored, dtype, storage = self.dtypes
        values = aligned(inputs[0], stored).view(len(out), -1)
        step = max(values_at_a_time(out.device) // values.shape[1], 1)
        for target, rows in zip(out.split(step), values.split(step), strict=True):
            if not in_range(rows := rows.to(dtype), storage):
                raise OptionError(
                    f"A weight has infinite or huge values, which storage_dtype={storage} cannot hold. "
                    'Spare its module, as in storage_dtype={"default": ..., "its.name": None}.'
                )
            quantize_rows(target, rows, storage)


def quantized(source: Source, dtype: torch.dtype, columns: int, storage: torch.dtype) -> Source:
    """Elements of `dtype` as they are kept in `storage`."""
    if storage == torch.bfloat16:  # It has the range of fp32.
        return source.cast(dtype, storage)
    if isinstance(source, Cast):  # Cast row by row, so that the whole weight is never there in `dtype`.
        return Quantized(source.inputs[0], source.before, dtype, columns, storage)
    return Quantized(source, dtype, dtype, columns, storage)


def dequantized(packed: Source, dtype: torch.dtype, columns: int, storage: torch.dtype) -> Source:
    """What the bytes of `quantized` stand for."""
    if storage in INTEGERS:
        values = Packed([packed], INTEGERS[storage], columns)
    elif fp8.is_fp8(storage):
        values = Packed([packed], fp8.scaled_rows(storage), columns)
    else:
        values = from_halves(packed, storage)
    return values if dtype == torch.float32 else values.cast(torch.float32, dtype)


def in_range(values: Tensor, storage: torch.dtype) -> bool:
    """Whether quantizing only rounds. Scales let bytes hold any finite value, and the 16-bit types have infinities."""
    ends = torch.stack([values.amin(), values.amax()])
    if storage.itemsize == 1:
        return bool(ends.float().isfinite().all())
    return bool(ends.to(storage).isfinite().all()) or torch.equal(values.to(storage).isinf(), values.isinf())


def quantize_rows(out: Tensor, rows: Tensor, storage: torch.dtype) -> None:
    """Fills `out`, which has `row_bytes` for each row."""
    if storage in INTEGERS:
        _to_integers(out.view(rows.numel() // BLOCK, -1), rows.float().reshape(-1, BLOCK), storage)
    elif fp8.is_fp8(storage):
        _to_fp8(out, rows.float(), storage)
    else:
        out.copy_(rows.to(storage).contiguous().view(torch.uint8))


def _divided(values: Tensor, divisor: float) -> Tensor:
    """By a tensor: for a number, some devices multiply by its reciprocal."""
    return values / torch.full_like(values, divisor)


def _to_fp8(out: Tensor, values: Tensor, storage: torch.dtype) -> None:
    top = torch.finfo(storage).max
    scales = _divided(values.abs().amax(1, keepdim=True), top).clamp_(min=torch.finfo(torch.float32).tiny)
    values = (values / scales).clamp_(-top, top)
    out[:, :-4].copy_((values if values.is_cuda else values.cpu()).to(storage).view(torch.uint8))
    out[:, -4:].copy_(scales.view(torch.uint8))


def _to_integers(out: Tensor, blocks: Tensor, storage: torch.dtype) -> None:
    """A block's largest magnitude becomes -127, which is the level of int4 that lies furthest out."""
    low, high = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    scales = _divided(torch.where(high > -low, high, low), -127).bfloat16()
    scales.masked_fill_(scales.abs() < torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).tiny)
    ratios = (blocks / scales.float()).clamp_(-127, 127)
    out[:, :2].copy_(scales.view(torch.uint8))
    if storage == torch.int8:
        out[:, 2:].copy_(ratios.round_().to(torch.int8).view(torch.uint8))
    else:
        halves = ratios.add_(127).mul_(2).int().flatten()
        codes = _nearest_levels(out.device).index_select(0, halves).view(-1, 2, BLOCK // 2)
        out[:, 2:].copy_(codes[:, 0] | codes[:, 1] << 4)


@functools.cache
def _nearest_levels(device: torch.device) -> Tensor:
    """For each half of a unit from -127 on, the code whose level is nearest."""
    distances = np.abs(np.arange(-126.75, 128, 0.5)[:, None] - IQ4_LEVELS)
    with outside_inference_mode():
        return torch.from_numpy(distances.argmin(1).astype(np.uint8)).to(device)
