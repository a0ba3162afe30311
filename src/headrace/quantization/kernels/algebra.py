"""What can be known of a format's expression without any bytes."""

import functools
import operator
from typing import NamedTuple

import numpy as np
import torch

from headrace.quantization.description import OPERATORS, Expr, constant, lookup, node

SHORTEST_GROUP = 16
"""What this many columns share is worth computing once for them all."""


def is_shared(expr: Expr) -> bool:
    return expr.span % SHORTEST_GROUP == 0


@functools.cache
def bounds(expr: Expr) -> tuple[int, int]:
    """No value of an integer expression lies outside these."""
    if expr.op == "constant":
        return expr.data, expr.data
    if expr.op in ("row", "column"):
        return 0, expr.data - 1
    if expr.op == "read":
        count = 256 ** expr.data[1]
        return (-count // 2, count // 2 - 1) if expr.data[2] else (0, count - 1)
    if expr.op == "lookup":
        return int(expr.data.values.min()), int(expr.data.values.max())
    left, right = map(bounds, expr.args)
    if expr.op == "%":
        return 0, right[1] - 1
    if expr.op == "&" and (highs := [high for low, high in (left, right) if low >= 0]):
        return 0, min(highs)
    if expr.op in "&|^":
        size = 1 << max(max(high, ~low) for low, high in (left, right)).bit_length()
        return -size if min(left[0], right[0]) < 0 else 0, size - 1
    corners = [OPERATORS[expr.op](a, b) for a in left for b in right]
    return min(corners), max(corners)


def less(integer: Expr, amount: int) -> Expr:
    """`integer - amount`, at no cost if it comes from a table."""
    if integer.op == "lookup" and integer.data.width == 1:
        return lookup(integer.data.values - amount, integer.args[0])
    return integer - amount


class Affine(NamedTuple):
    """`code * scale + offset`, in which groups of columns share a scale and an offset. It may round differently.

    An e4m3 code becomes the operation "e4m3/256", which takes NaN for a number: a product has to look out for it.
    """

    code: Expr
    scale: Expr
    offset: Expr | None

    def in_bytes(self) -> "Affine | None":
        """The same, with codes that are integers from 0 to 255."""
        if self.code.is_float:
            return None
        low, high = bounds(self.code)
        if high - low > 255:
            return None
        if low >= 0 and high <= 255:
            return self
        shift = self.scale * low
        return Affine(less(self.code, low), self.scale, shift if self.offset is None else self.offset + shift)


@functools.cache
def affine(value: Expr) -> Affine:
    offset = None
    if value.is_float and value.op in ("+", "-") and is_shared(value.args[1]):
        value, offset = value.args[0], value.args[1] if value.op == "+" else value.args[1] * -1.0
    factors = _factors(value)
    codes, scales = ([factor for factor in factors if is_shared(factor) == shared] for shared in (False, True))
    if len(codes) != 1:
        return Affine(value, constant(1.0), offset)
    code = codes[0].args[0] if codes[0].op == "float" else codes[0]
    return Affine(code, functools.reduce(operator.mul, scales) if scales else constant(1.0), offset)


def _factors(value: Expr) -> list[Expr]:
    if value.is_float and value.op == "*":
        return [*_factors(value.args[0]), *_factors(value.args[1])]
    if value.op == "/" and is_shared(value.args[1]) and not is_shared(value):
        return [*_factors(value.args[0]), 1.0 / value.args[1]]
    if value.op == "bitcast" and value.data == torch.float8_e4m3fn:
        return [node("e4m3/256", None, *value.args), constant(256.0)]
    if value.op == "lookup" and value.is_float and not is_shared(value) and value.data.width == 1:
        doubled = value.data.values * 2
        if np.array_equal(doubled, doubled.round()) and np.abs(doubled).max() < 128:  # As e2m1's values are.
            return [lookup(doubled.astype(np.int32), value.args[0]).to_float(), constant(0.5)]
    return [value.to_float()]
