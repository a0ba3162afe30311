"""The layouts that pack integer codes into int32 words: compressed-tensors, AWQ and GPTQ."""

from functools import partial

import torch

from headrace.errors import CheckpointError
from headrace.quantization.description import ALL, Expr, column, row
from headrace.quantization.schemes.config import BITS
from headrace.quantization.schemes.found import Found
from headrace.quantization.schemes.transposed import Transposed, Turn, codes_of_awq, zeros_of_awq, zeros_of_gptq
from headrace.tensors.source import Source


def compressed(found: Found) -> torch.Tensor:
    """Codes have half their range added, and so have zero points, whose words run down the columns."""
    rows, words = found.sides("codes")
    found.expect("shape", 2)
    columns = int(found.values("shape")[1])
    if not columns:  # The stand-in for a file that has not been downloaded holds only zeros.
        if len(found.stated.bits) != 1:
            raise CheckpointError("keeps its shape in the file's data. Download the file first.")
        columns = words * 32 // min(found.stated.bits)
    bits, grid = _bits(words * 32 / columns), found.shape("scales")
    block, in_a_word = found.block((rows, columns), grid), 32 // bits
    has_packed_zeros = "zeros" in found.tensors and found.dtype("zeros") == torch.int32
    if has_packed_zeros:
        found.expect("scales", rows, found.sides("scales")[1])
        found.expect("zeros", -(-rows // in_a_word), grid[1])
    elif "zeros" in found.tensors:  # Older releases did not pack them.
        found.expect("zeros", *grid)

    if _has_act_order(found, columns, block[0]):
        found.expect("scales", rows, grid[1])
        if "zeros" in found.tensors and not has_packed_zeros:
            raise ValueError("has act-order with zero points that are not packed")
        codes = Transposed(found.source("codes"), words)
        scales = Transposed(found.source("scales"), grid[1], dtype=found.dtype("scales"))
        zeros = Transposed(found.source("zeros"), grid[1]) if has_packed_zeros else None
        return _act_order(found, (rows, columns), bits, grid[1], codes, scales, zeros)

    code = found.plane("codes", 1, 8 // bits).fields(0, bits, column(8 // bits))
    zero: Expr | int = 1 << bits - 1
    if has_packed_zeros:
        zero = found.plane("zeros", 4, block[0], in_a_word).fields(0, bits, row(in_a_word))
    elif "zeros" in found.tensors:
        zero += found.number("zeros", *block)
    return found.weight((code - zero) * found.number("scales", *block), (rows, columns))


def awq_or_gptq(found: Found) -> torch.Tensor:
    """Both store the transpose. AWQ packs a word with 8 outputs of one input, and GPTQ with inputs of one output."""
    (count, rows), (height, width) = found.sides("scales"), found.sides("codes")
    bits = _bits(found.sides("zeros")[1] * 32 / rows)
    found.expect("zeros", count, rows * bits // 32)
    if width * 8 == rows and bits == 4 and height % 8 == 0 and "groups" not in found.tensors:
        return _by_rows(found, height, bits, codes_of_awq, zeros_of_awq)
    if width != rows:
        raise ValueError(f"has codes of shape {(height, width)} and scales of {(count, rows)}, unlike GPTQ or AWQ GEMM")
    if found.stated.zeros_less_one is None:
        raise CheckpointError(
            "is in GPTQ, whose versions only the config tells apart. Name the checkpoint by its path, with "
            "config.json or quantize_config.json beside it."
        )
    # The ones were taken from whole words, so that a zero point of 0 has borrowed from its neighbour.
    taken = 0xFFFFFFFF // ((1 << bits) - 1) if found.stated.zeros_less_one else 0
    columns = height * 32 // bits
    if _has_act_order(found, columns, found.block((rows, columns), (rows, count))[0]):
        codes, scales, zeros = map(found.source, ("codes", "scales", "zeros"))
        return _act_order(found, (rows, columns), bits, count, codes, scales, zeros, taken)
    return _by_rows(found, columns, bits, None, partial(zeros_of_gptq, bits=bits, taken=taken))


def _by_rows(found: Found, columns: int, bits: int, turn_codes: Turn | None, turn_zeros: Turn) -> torch.Tensor:
    (count, rows), dtype = found.sides("scales"), found.dtype("scales")
    size, _ = found.block((rows, columns), (rows, count))
    codes = found.plane(Transposed(found.source("codes"), rows, turn_codes), 1, 8 // bits)
    scales = found.plane(Transposed(found.source("scales"), rows, dtype=dtype), dtype.itemsize, size)
    zeros = found.plane(Transposed(found.source("zeros"), rows, turn_zeros, width=count), 1, size)
    value = (codes.fields(0, bits, column(8 // bits)) - zeros.integer()) * scales.real(dtype)
    return found.weight(value, (rows, columns))


def _has_act_order(found: Found, columns: int, size: int) -> bool:
    """Whether the columns that share a scale are scattered, so that an index must name each one's group."""
    if "groups" not in found.tensors:
        return False
    found.expect("groups", columns)
    groups, in_order = found.values("groups"), torch.arange(columns, dtype=torch.int32, device="cpu") // size
    if torch.equal(groups, in_order) or groups.max() <= 0:  # The latter was never filled in, or not downloaded.
        return False
    if groups.min() < 0 or groups.max() > in_order[-1]:
        raise ValueError(f"has an index that names groups besides its {int(in_order[-1]) + 1}")
    return True


def _act_order(
    found: Found,
    shape: tuple[int, int],
    bits: int,
    count: int,
    codes: Source,
    scales: Source,
    zeros: Source | None,
    taken: int = 0,
) -> torch.Tensor:
    """The sources lie as GPTQ's do, and stay so: in the transpose, a whole row has one of the `count` groups."""
    in_a_word, dtype = 32 // bits, found.dtype("scales")
    code = found.plane(codes, 4, 1, in_a_word).integer(0, 4).bits(row(in_a_word) * bits, bits)
    group = found.plane("groups", 4, ALL).integer(0, 4)
    scale = found.plane(scales, dtype.itemsize, 1, ALL, count).real(dtype, line=group)
    zero: Expr | int = 1 << bits - 1
    if zeros is not None:
        word = found.plane(zeros, 4, in_a_word, ALL, count).integer(0, 4, line=group)
        zero = (word + taken).bits(column(in_a_word) * bits, bits)
    return found.weight((code - zero) * scale, shape[::-1]).t().contiguous()


def _bits(count: float) -> int:
    if count not in BITS:
        raise ValueError(f"has {count:.3g} bits for a value, where {', '.join(map(str, BITS))} are possible")
    return int(count)
