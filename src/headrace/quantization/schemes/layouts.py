"""The layouts of 8-bit and fp4 codes. Each takes the tensors that were found, and gives the weight, still packed."""

import math

import torch

from headrace.quantization.description import ALL, Expr, column, lookup, row
from headrace.quantization.ggml import TWICE_E2M1
from headrace.quantization.schemes.found import Found

_MX_GROUP, _NV_GROUP = 32, 16


def one_in_a_byte(found: Found) -> torch.Tensor:
    """fp8 or int8 of any shape, with a scale for the tensor, for each row or for each block, or with none."""
    shape = found.shape("codes")
    if "scales" not in found.tensors:
        return found.weight(found.number("codes"), shape, (shape or (1,))[-1])
    block = found.block(shape, found.shape("scales"))
    code, scale = found.number("codes"), found.number("scales", *block)
    if "zeros" in found.tensors:
        found.expect("zeros", *found.shape("scales"))
        code -= found.number("zeros", *block)
    return found.weight(code * scale, shape, math.prod(shape[1:]) if block == (ALL, 1) else (shape or (1,))[-1])


def tiled_mxfp8(found: Found) -> torch.Tensor:
    shape = found.sides("codes")
    code = found.number("codes")
    return found.weight(code * _group_scale(found, shape, _MX_GROUP, torch.float8_e8m0fnu, tiled=True), shape)


def mxfp4(found: Found) -> torch.Tensor:
    rows, width = found.sides("codes")
    shape, code = (rows, 2 * width), _twice_fp4(found)
    return found.weight(code * (_group_scale(found, shape, _MX_GROUP, torch.float8_e8m0fnu) * 0.5), shape)


def gpt_oss(found: Found) -> torch.Tensor:
    """A stack of experts, with each group's 16 bytes as a last dimension. The model has each matrix transposed."""
    *stack, groups = found.shape("scales")
    if len(stack) != 2:
        raise ValueError(f"has scales of shape {found.shape('scales')}, which are not those of a stack of experts")
    found.expect("codes", *stack, groups, _MX_GROUP // 2)
    value = _twice_fp4(found) * (found.number("scales", _MX_GROUP) * 0.5)
    return found.weight(value, (*stack, groups * _MX_GROUP)).transpose(1, 2).contiguous()


def nvfp4(found: Found, comfy: bool = False, divide: bool = False) -> torch.Tensor:
    """fp4 with an fp8 scale for each group, and one more for the whole matrix."""
    rows, width = found.sides("codes")
    if found.tensors["second_scale"].numel() != 1:
        raise ValueError(f"has a second scale of shape {found.shape('second_scale')} where one number is needed")
    shape, code = (rows, 2 * width), _twice_fp4(found, high_first=comfy)
    # ModelOpt doubles the groups where activations are fp8.
    doubled = not comfy and found.shape("scales") == (rows, shape[1] / (2 * _NV_GROUP))
    scale = _group_scale(found, shape, _NV_GROUP * (2 if doubled else 1), torch.float8_e4m3fn, tiled=comfy)
    second = found.number("second_scale", ALL, ALL)
    value = code * ((scale / second if divide else scale * second) * 0.5)
    if "input_scales" in found.tensors:  # They are meant for the layer's input, which is the same as for its columns.
        found.expect("input_scales", shape[1])
        value *= found.number("input_scales", 1, ALL)
    return found.weight(value, shape)


def _twice_fp4(found: Found, high_first: bool = False) -> Expr:
    """Twice an e2m1 number is an integer, with which kernels are quicker."""
    return lookup(TWICE_E2M1, found.plane("codes", 1, 2).fields(0, 4, 1 - column(2) if high_first else column(2)))


def _group_scale(found: Found, shape: tuple[int, int], size: int, dtype: torch.dtype, tiled: bool = False) -> Expr:
    """A scale of one byte for every `size` values of a row."""
    rows, count = shape[0], shape[1] // size
    if shape[1] % size:
        raise ValueError(f"has rows of {shape[1]} values, which are no whole groups of {size}")
    if not tiled:
        found.expect("scales", rows, count)
        return found.plane("scales", 1, size).real(dtype)
    # cuBLAS has them in tiles of 128 rows by 4 groups, in which rows that are 32 apart lie together.
    found.expect("scales", -(-rows // 128) * 128, -(-count // 4) * 4)
    at = row(32) * 16 + row(128) // 32 * 4 + column(4 * size) // size
    return found.plane("scales", 512, 4 * size, 128).real(dtype, at)
