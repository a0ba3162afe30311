"""The block formats of GGUF files. Their values equal the `gguf` package's to the bit."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from headrace.quantization.description import Expr, Format, Plane, column, lookup
from headrace.quantization.packed import Packed
from headrace.tensors.source import Source

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

Describe = Callable[[Plane, Expr], Expr]
"""Given a block and a position in it, the value there."""


class BlockType(NamedTuple):
    values: int
    nbytes: int
    describe: Describe

    @property
    def format(self) -> Format:
        return _format(self)

    def source(self, blocks: Source) -> Packed:
        return Packed([blocks], self.format, self.values)


FORMATS: dict[str, BlockType] = {}


@functools.cache
def _format(kind: BlockType) -> Format:
    value = kind.describe(Plane(0, kind.nbytes, kind.values), column(kind.values))
    return Format(kind.describe.__name__.upper(), value)


def _block(values: int, nbytes: int) -> Callable[[Describe], Describe]:
    def register(describe: Describe) -> Describe:
        FORMATS[describe.__name__.upper()] = BlockType(values, nbytes, describe)
        return describe

    return register


def _half(block: Plane, at: int) -> Expr:
    return block.real(torch.float16, at)


@_block(32, 18)
def q4_0(block: Plane, i: Expr) -> Expr:
    return _half(block, 0) * (block.fields(2, 4, i, 16) - 8)


@_block(32, 20)
def q4_1(block: Plane, i: Expr) -> Expr:
    return _half(block, 0) * block.fields(4, 4, i, 16) + _half(block, 2)


@_block(32, 22)
def q5_0(block: Plane, i: Expr) -> Expr:
    return _half(block, 0) * ((block.fields(6, 4, i, 16) | block.fields(2, 1, i) << 4) - 16)


@_block(32, 24)
def q5_1(block: Plane, i: Expr) -> Expr:
    return _half(block, 0) * (block.fields(8, 4, i, 16) | block.fields(4, 1, i) << 4) + _half(block, 2)


@_block(32, 34)
def q8_0(block: Plane, i: Expr) -> Expr:
    return _half(block, 0) * block.integer(2 + i, signed=True)


@_block(256, 84)
def q2_k(block: Plane, i: Expr) -> Expr:
    both = block.integer(i // 16)
    return _half(block, 80) * (both & 15) * block.fields(16, 2, i, 32) - _half(block, 82) * (both >> 4)


@_block(256, 110)
def q3_k(block: Plane, i: Expr) -> Expr:
    scale = (block.fields(96, 4, i // 16, 8) | block.fields(104, 2, i // 16, 4) << 4) - 32
    return _half(block, 108) * scale * ((block.fields(32, 2, i, 32) | block.fields(0, 1, i, 32) << 2) - 4)


def _scaled_less_minimum(block: Plane, i: Expr, code: Expr) -> Expr:
    """Eight 6-bit scales and minimums in twelve bytes. The last four of each borrow the top bits of the first four."""
    group, late = i // 32, i // 128
    scale = block.integer(4 + group + 4 * late) & 15 | block.integer(4 + group % 4).bits(4 + 2 * late, 2) << 4
    minimum = block.integer(8 + group).bits(4 * late, 4) | block.integer(8 + group % 4).bits(4 + 2 * late, 2) << 4
    return _half(block, 0) * scale * code - _half(block, 2) * minimum


@_block(256, 144)
def q4_k(block: Plane, i: Expr) -> Expr:
    return _scaled_less_minimum(block, i, block.fields(16, 4, i, 32))


@_block(256, 176)
def q5_k(block: Plane, i: Expr) -> Expr:
    return _scaled_less_minimum(block, i, block.fields(48, 4, i, 32) | block.fields(16, 1, i, 32) << 4)


@_block(256, 210)
def q6_k(block: Plane, i: Expr) -> Expr:
    code = (block.fields(0, 4, i, 64) | block.fields(128, 2, i, 32) << 4) - 32
    return _half(block, 208) * block.integer(192 + i // 16, signed=True) * code


@_block(32, 18)
def iq4_nl(block: Plane, i: Expr) -> Expr:
    return _half(block, 0) * lookup(IQ4_LEVELS, block.fields(2, 4, i, 16))


@_block(256, 136)
def iq4_xs(block: Plane, i: Expr) -> Expr:
    scale = (block.fields(4, 4, i // 32) | block.fields(2, 2, i // 32) << 4) - 32
    return _half(block, 0) * scale * lookup(IQ4_LEVELS, block.fields(8, 4, i, 16))


@_block(256, 54)
def tq1_0(block: Plane, i: Expr) -> Expr:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    runs = (range(32), 5), (range(32, 48), 5), (range(48, 52), 4)
    places, powers = zip(*((at, 3**n) for run, digits in runs for n in range(digits) for at in run), strict=True)
    fraction = block.integer(lookup(places, i)) * lookup(powers, i) & 255
    return _half(block, 52) * ((fraction * 3 >> 8) - 1)


@_block(256, 66)
def tq2_0(block: Plane, i: Expr) -> Expr:
    return _half(block, 64) * (block.fields(0, 2, i, 32) - 1)


@_block(32, 17)
def mxfp4(block: Plane, i: Expr) -> Expr:
    scale = lookup([2.0 ** (exponent - 128) for exponent in range(256)], block.integer(0))
    return scale * lookup(TWICE_E2M1, block.fields(1, 4, i, 16))


@_block(64, 36)
def nvfp4(block: Plane, i: Expr) -> Expr:
    """Scales are e4m3 with no sign and no NaN: ggml reads 0x7F as 0, and 0xFF as the next number after 0x7E."""
    sizes = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 11) for code in range(128)]
    scale = lookup([*sizes[:-1], 0.0, *sizes], block.integer(i // 16))
    return scale * lookup(TWICE_E2M1, block.fields(4, 4, i, 8))


def _grid(name: str) -> np.ndarray:
    """The points that a type's codes choose from, each of 4 or 8 values."""
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    return np.asarray(kind.grid[0, 0], np.int32)


def _signed(magnitude: Expr, signs: Expr, parity: bool = False) -> Expr:
    """`signs` has a bit for each of eight values. With `parity` it has seven, and an even number are negative."""
    patterns = [bits | bits.bit_count() % 2 << 7 for bits in range(128)] if parity else range(256)
    negative = lookup([[-(bits >> at & 1) for at in range(8)] for bits in patterns], signs)
    return (magnitude ^ negative) - negative


def _with_word(block: Plane, i: Expr, at: Expr, magnitude: Expr, unit: float) -> Expr:
    """A word has the signs of 32 values, and then their scale."""
    code = _signed(magnitude, block.integer(at, 4).bits(i // 8 % 4 * 7, 7), parity=True)
    return _half(block, 0) * (0.5 + (block.integer(at + 3) >> 4)) * unit * code


@_block(256, 66)
def iq2_xxs(block: Plane, i: Expr) -> Expr:
    at = 2 + i // 32 * 8
    return _with_word(block, i, at + 4, lookup(_grid("IQ2_XXS"), block.integer(at + i // 8 % 4)), 0.25)


@_block(256, 74)
def iq2_xs(block: Plane, i: Expr) -> Expr:
    both = block.integer(2 + i // 8 * 2, 2)
    code = _signed(lookup(_grid("IQ2_XS"), both & 511), both >> 9, parity=True)
    return _half(block, 0) * (0.5 + block.fields(66, 4, i // 16)) * 0.25 * code


@_block(256, 82)
def iq2_s(block: Plane, i: Expr) -> Expr:
    point = lookup(_grid("IQ2_S"), block.integer(2 + i // 8) | block.fields(66, 2, i // 8) << 8)
    return _half(block, 0) * (0.5 + block.fields(74, 4, i // 16)) * 0.25 * _signed(point, block.integer(34 + i // 8))


@_block(256, 98)
def iq3_xxs(block: Plane, i: Expr) -> Expr:
    return _with_word(block, i, 66 + i // 32 * 4, lookup(_grid("IQ3_XXS"), block.integer(2 + i // 4)), 0.5)


@_block(256, 110)
def iq3_s(block: Plane, i: Expr) -> Expr:
    point = lookup(_grid("IQ3_S"), block.integer(2 + i // 4) | block.fields(66, 1, i // 4) << 8)
    return _half(block, 0) * (1 + 2 * block.fields(106, 4, i // 32)) * _signed(point, block.integer(74 + i // 8))


def _ternary(scale: Expr, point: Expr, lowered: Expr) -> Expr:
    """Values of -1, 0 and 1, all raised or lowered by an eighth. They are counted in eighths here."""
    return scale * 0.125 * (lookup(8 * _grid("IQ1_S") + 1, point) - 2 * lowered)


@_block(256, 50)
def iq1_s(block: Plane, i: Expr) -> Expr:
    word = block.integer(34 + i // 32 * 2, 2)
    point = block.integer(2 + i // 8) | word.bits(i // 8 % 4 * 3, 3) << 8
    return _ternary(_half(block, 0) * (2 * word.bits(12, 3) + 1), point, word >> 15)


@_block(256, 56)
def iq1_m(block: Plane, i: Expr) -> Expr:
    """The block's scale is spread over the top four bits of the words that hold the groups' scales."""
    a, b, c, d = (block.integer(49 + 2 * word) >> 4 << 4 * word for word in range(4))
    scale = 2 * block.integer(48 + i // 64 * 2, 2).bits(i // 16 % 4 * 3, 3) + 1
    high = block.fields(32, 4, i // 8)
    point = block.integer(i // 8) | (high & 7) << 8
    return _ternary((a | b | c | d).bitcast(torch.float16) * scale, point, high >> 3)
