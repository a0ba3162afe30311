"""How the bytes of each scheme lie: from the tensors that were found for a weight to the weight, still packed."""

import math
from functools import partial

import torch

from headrace.quantization.description import ALL, Expr, Plane, column, lookup, row
from headrace.quantization.ggml import TWICE_E2M1
from headrace.quantization.schemes import transposed
from headrace.quantization.schemes.config import BITS
from headrace.quantization.schemes.found import Found
from headrace.quantization.schemes.rotated import Rotated

_MX_GROUP, _NV_GROUP = 32, 16


def one_in_a_byte(found: Found) -> torch.Tensor:
    """fp8 or int8 of any shape, with a scale for the tensor, for each row or for each block, or with none."""
    shape = found.shape("codes")
    if "scales" not in found.tensors:
        return found.weight(found.number("codes"), shape, (shape or (1,))[-1])
    block = found.block(shape, found.shape("scales"))
    if found.rotation:
        return found.lazy(Rotated.of(found, block), shape)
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


def compressed_integers(found: Found) -> torch.Tensor:
    """Codes have half their range added, and so have zero points, whose words run down the columns."""
    rows, words = found.sides("codes")
    found.expect("shape", 2)
    columns = int(found.values("shape")[1])
    if not columns:  # The stand-in for a file that has not been downloaded holds only zeros.
        if len(found.stated.bits) != 1:
            raise ValueError("keeps its shape in the file's data, which has not been downloaded")
        columns = words * 32 // min(found.stated.bits)
    bits, grid = _bits(words * 32 / columns), found.shape("scales")
    block, in_a_word = found.block((rows, columns), grid), 32 // bits
    code = found.plane("codes", 1, 8 // bits).fields(0, bits, column(8 // bits))
    span, group = _groups(found, columns, block[0])
    count = 1 if group is None else grid[-1]
    at = 0 if group is None else group
    scale = found.plane("scales", count * found.dtype("scales").itemsize, span, block[1])
    zero: Expr | int = 1 << bits - 1
    if "zeros" in found.tensors and found.dtype("zeros") == torch.int8:  # Older releases did not pack them.
        found.expect("zeros", *grid)
        zero += found.plane("zeros", count, span, block[1]).integer(at, signed=True)
    elif "zeros" in found.tensors:
        found.expect("zeros", -(-rows // in_a_word), found.sides("scales")[1])
        found.expect("scales", rows, grid[1])
        zero = found.plane("zeros", 4 * count, span, in_a_word).integer(at * 4, 4).bits(row(in_a_word) * bits, bits)
    return found.weight((code - zero) * _element(scale, found.dtype("scales"), at), (rows, columns))


def awq_or_gptq(found: Found) -> torch.Tensor:
    """Both store the transpose. AWQ packs a word with 8 outputs of one input, and GPTQ with inputs of one output."""
    (count, rows), (height, width) = found.sides("scales"), found.sides("codes")
    bits, dtype = _bits(found.sides("zeros")[1] * 32 / rows), found.dtype("scales")
    found.expect("zeros", count, rows * bits // 32)
    if width == rows:
        if found.stated.zeros_less_one is None:
            raise ValueError(
                "is in GPTQ, whose versions only the config tells apart, and there is none. Name the checkpoint "
                "by its path, with config.json or quantize_config.json beside it"
            )
        columns, turn_codes = height * 32 // bits, partial(transposed.elements, dtype=torch.int32)
        turn_zeros = partial(transposed.zeros_of_gptq, bits=bits, less_one=found.stated.zeros_less_one)
    elif width * 8 == rows and bits == 4 and height % 8 == 0:
        columns, turn_codes, turn_zeros = height, partial(transposed.codes_of_awq), partial(transposed.zeros_of_awq)
    else:
        raise ValueError(f"has codes of shape {(height, width)} and scales of {(count, rows)}, unlike GPTQ or AWQ GEMM")
    codes = transposed.Transposed(found.source("codes"), turn_codes, rows, columns * bits // 8)
    turn_scales = partial(transposed.elements, dtype=dtype)
    scales = transposed.Transposed(found.source("scales"), turn_scales, rows, count * dtype.itemsize)
    zeros = transposed.Transposed(found.source("zeros"), turn_zeros, rows, count)

    code = found.plane(codes, 1, 8 // bits).fields(0, bits, column(8 // bits))
    span, group = _groups(found, columns, found.block((rows, columns), (rows, count))[0])
    count, at = (1, 0) if group is None else (count, group)
    scale = _element(found.plane(scales, count * dtype.itemsize, span), dtype, at)
    return found.weight((code - found.plane(zeros, count, span).integer(at)) * scale, (rows, columns))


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


def _bits(count: float) -> int:
    if count not in BITS:
        raise ValueError(f"has {count:.3g} bits for a value, where {', '.join(map(str, BITS))} are possible")
    return int(count)


def _groups(found: Found, columns: int, size: int) -> tuple[int, Expr | None]:
    """The columns that a cell of scales spans. With act-order that is all, and an index names each column's group."""
    if "groups" not in found.tensors:
        return size, None
    found.expect("groups", columns)
    groups, in_order = found.values("groups"), torch.arange(columns, dtype=torch.int32, device="cpu") // size
    if torch.equal(groups, in_order) or groups.max() <= 0:  # The latter was never filled in, or not downloaded.
        return size, None
    count = -(-columns // size)
    if groups.min() < 0 or groups.max() >= count:
        raise ValueError(f"has an index that names groups besides its {count}")
    return ALL, found.plane("groups", 4, 1, ALL).integer(0, 2) % count


def _element(plane: Plane, dtype: torch.dtype, index: Expr | int) -> Expr:
    return plane.real(dtype, index * dtype.itemsize)
