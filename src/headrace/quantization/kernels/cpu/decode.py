"""The kernels that know a format: each runs on one thread, over some rows of a segment.

With 16-bit activations and integer codes, a product is taken in integers. Each group of 16 or 32 activations becomes
int16 with a power of two for its scale, which keeps more bits of them than the plain model keeps of its weights.
Otherwise the weights are decoded to fp32 in registers.
"""

import math
import operator
from collections.abc import Iterator
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np
import torch

from headrace.quantization.description import Expr, Format
from headrace.quantization.kernels.algebra import Affine, affine, is_shared
from headrace.quantization.kernels.cpu.compiler import Target
from headrace.quantization.kernels.cpu.ir import Code, Record, Value, Variable
from headrace.quantization.kernels.cpu.lanes import Columns, Shared, Step, can_evaluate, from_bits, interleaved

STEP = 256
"""The columns that a loop decodes at a time. What is left of a row is decoded a unit at a time."""
MOST_TOKENS = 4
"""The rows of activations that one decoding serves."""
MOST_PLANES = 6
PLAN = (
    *("parallel_for", "dequantize", "prepare", *(f"dot{tokens + 1}" for tokens in range(MOST_TOKENS))),
    *("rows", "columns", "first", "start", "order", "outputs", "token_bytes"),
    *(f"{name}{plane}" for name in ("offset", "pitch") for plane in range(MOST_PLANES)),
)
"""What kernels are told of a segment. `start` rows of the matrix come before it, and `order` is null or its part."""
AHEAD = 2048
"""How many bytes ahead a product prefetches. The CPU's own prefetcher stops at the end of each page."""


Use = Literal["in order", "floats", "integers"]
"""Dequantizing for others to read, or products, for which any order of the columns will do."""


class Shape(NamedTuple):
    """How a row is divided and ordered, which the activations are arranged to match."""

    unit: int
    """Rows must be a multiple of this many columns."""
    lanes: int
    """The codes that are decoded at once."""
    stride: int = 1
    """Their columns are this far apart, where adjacent columns share a byte."""
    ways: int = 1
    """They are decoded as bytes, and used in lanes this many times as wide: first each lane's low byte, and so on."""
    group: int = 0
    """For a product in integers, the columns that share a scale."""

    def vectors(self, size: int) -> list[Columns]:
        span = self.lanes * self.stride
        return [tuple(range(at + n, at + span, self.stride)) for at in range(0, size, span) for n in range(self.stride)]

    @property
    def order(self) -> Columns:
        """That in which the first columns are used. The others follow in the same way."""
        vectors = self.vectors(self.lanes * self.stride)
        return tuple(column for columns in vectors for column in interleaved(columns, self.ways))

    def token_bytes(self, columns: int) -> int:
        """In integers, a step has its int16 activations, then each group's scale, then each group's sum."""
        return 2 * columns + 8 * columns // self.group if self.group else 4 * columns


def shape_for(format: Format, columns: int, target: Target, use: Use) -> Shape | None:
    """The quickest for a use, or None if these kernels cannot decode such rows."""
    if len(format.planes) > MOST_PLANES or not can_evaluate(format):
        return None
    choices = [(1, 1, 0)]
    if use != "in order" and (form := affine(format.value).in_bytes()):
        group = math.gcd(32, form.scale.span, form.offset.span if form.offset else 0)
        spans = [part.span for part in form.code.walk() if part.op == "read" and not is_shared(part)]
        has_grid = any(part.op == "lookup" and part.data.width > 1 for part in form.code.walk())
        stride = 1 if has_grid else math.gcd(group // 4, *spans)
        if use == "integers":
            choices.insert(0, (stride, 2, group))
        elif affine(format.value).code.op != "read":  # A load widens plain bytes at no cost.
            choices.insert(0, (stride, 4, 0))
    for stride, ways, group in choices:
        for lanes in (target.lanes, 32):
            unit = math.lcm(lanes * stride, format.period[1])
            if STEP % unit == 0 and columns % unit == 0:
                return Shape(unit, lanes, stride, ways, group)
    return None


def _pieces(code: Code, unit: int, start: Value, end: Value) -> Iterator[tuple[int, Value]]:
    """Writes loops over whole steps and then over units. Gives the size of each, and its place in units."""
    low, high, units = start // unit, end // unit, STEP // unit
    middle = high - (high - low) % units
    with code.loop(low, middle, units) as index:
        yield STEP, index
    if units > 1:
        with code.loop(middle, high) as index:
            yield unit, index


class _Segment:
    def __init__(self, code: Code, target: Target, format: Format, unit: int, plan: Value, packed: Value) -> None:
        self.code, self.target, self.planes, self.unit = code, target, format.planes, unit
        record = Record(plan, PLAN)
        self.first, self.columns = record.first, record.columns
        self.pitches = [record.at(f"pitch{plane.number}").load() for plane in self.planes]
        self.starts = [packed + record.at(f"offset{plane.number}").load() for plane in self.planes]

    def steps(self, row: Value, start: Value, end: Value, ahead: Value | int) -> Iterator[tuple[Step, Value]]:
        row += self.first
        lines = [
            origin + (row // plane.rows - self.first // plane.rows) * pitch
            for plane, origin, pitch in zip(self.planes, self.starts, self.pitches, strict=True)
        ]
        for size, index in _pieces(self.code, self.unit, start, end):
            cells = []
            for plane, line in zip(self.planes, lines, strict=True):
                cells.append(line + index * (self.unit // plane.columns * plane.nbytes))
                nbytes = size // plane.columns * plane.nbytes
                for offset in range(0, nbytes if nbytes >= 16 and size == STEP else 0, 64):
                    (cells[-1] + ahead + offset).prefetch()
            yield Step(self.code, self.target, size, row, cells, self.pitches), index


def _scaled(step: Step, form: Affine, columns: Columns) -> Value:
    codes, scales = step.floats(form.code, columns), step.floats(form.scale, columns)
    return codes * scales if form.offset is None else codes.fma(scales, step.floats(form.offset, columns))


def write_dequantize(code: Code, target: Target, format: Format, shape: Shape, as_bf16: bool = False) -> None:
    """Writes the fp32 values of a rectangle, with `pitch` bytes from row to row. It prefetches `ahead` bytes.

    In order, they are exact. For a product, an offset is added without rounding first. `as_bf16` rounds them, and is
    for a target with `has_quick_bf16`.
    """
    size = 2 if as_bf16 else 4
    with code.function("main", 9) as (plan, packed, low, high, start, end, out, pitch, ahead):
        segment = _Segment(code, target, format, shape.unit, plan, packed)
        with code.loop(low, high) as row:
            line = out + (row - low) * pitch - size * start
            for step, index in segment.steps(row, start, end, ahead):
                for number, columns in enumerate(shape.vectors(step.size)):
                    columns = interleaved(columns, shape.ways)
                    if shape.ways > 1 and (form := affine(format.value)).offset is not None:
                        values = _scaled(step, form, columns)
                    else:
                        values = step.floats(format.value, columns)
                    address = line + index * (size * shape.unit) + size * number * shape.lanes
                    address.store(_rounded_to_bf16(values) if as_bf16 else values)


def _rounded_to_bf16(values: Value) -> Value:
    code, name = values.code, "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
    return code.join([code.intrinsic(name, "bfloat", 32, *part.split(16)[::-1]) for part in values.split(32)])


def write_prepare(code: Code, target: Target, dtype: torch.dtype, shape: Shape) -> None:
    """Arranges one row of activations for `write_dot`."""
    with code.function("main", 3) as (x, count, out):

        def load(column: Value, lanes: int) -> Value:
            return from_bits((x + column * dtype.itemsize).load(f"i{8 * dtype.itemsize}", lanes), dtype)

        span = len(shape.order)
        if not shape.group:
            with code.loop(0, count, span) as column:
                (out + 4 * column).store(load(column, span).pick(shape.order))
            return
        for size, index in _pieces(code, shape.unit, count.like(0), count):
            record = out + index * shape.token_bytes(shape.unit)
            with code.loop(0, size, span) as column:
                parts = []
                for number, values in enumerate(load(index * shape.unit + column, span).split(shape.group)):
                    exponent = (values.bitcast("i32") & 0x7F800000).fold(Value.maximum).maximum(15 << 23)
                    scale = exponent.bitcast("float") * 2.0**-14
                    inverse = (exponent.like(268 << 23) - exponent).bitcast("float")
                    # Adding 1.5 * 2**23 rounds a float to an integer, and leaves that in its low bits.
                    integers = values.fma(inverse, values.like(1.5 * 2**23)).bitcast("i32") - 0x4B400000
                    at = record + 2 * size + (column // shape.group + number) * 4
                    at.store(scale)
                    (at + 4 * size // shape.group).store(integers.fold(operator.add).convert("sitofp", "float") * scale)
                    parts.append(integers.resize(16))
                (record + 2 * column).store(code.join(parts).pick(shape.order))


def write_dot(code: Code, target: Target, format: Format, shape: Shape, tokens: int) -> None:
    """For each row from `low` to `high`, writes MOST_TOKENS floats: its products with `tokens` prepared rows."""
    with code.function("main", 6) as (plan, packed, low, high, prepared, out):
        segment = _Segment(code, target, format, shape.unit, plan, packed)
        token_bytes = Record(plan, PLAN).token_bytes
        zero = code.constant("float", 0, shape.lanes // 4)
        with code.loop(low, high) as row:
            # Several sums for each token, so that an addition need not wait for the one before.
            sums = [[Variable(zero) for _ in range(4 if tokens == 1 else 2)] for _ in range(tokens)]
            for step, index in segment.steps(row, row.like(0), segment.columns, AHEAD):
                records = [prepared + token_bytes * n + index * shape.token_bytes(shape.unit) for n in range(tokens)]
                for token, left, right in (_in_integers if shape.group else _in_floats)(step, format, shape, records):
                    sums[token].append(total := sums[token].pop(0))
                    total.set(left.fma(right, total.get()))
            for token, totals in enumerate(sums):
                result = reduce(operator.add, [total.get() for total in totals]).fold(operator.add)
                (out + (row - low) * (4 * MOST_TOKENS) + 4 * token).store(result)


Terms = Iterator[tuple[int, Value, Value]]
"""Tokens, each with two vectors whose product is to be added to its sum."""


def _in_floats(step: Step, format: Format, shape: Shape, records: list[Value]) -> Terms:
    form, width = affine(format.value), shape.lanes // 4
    # A scale that many columns share is applied to their sum. An offset is not: it would cancel much of that sum.
    run = math.gcd(form.scale.span, step.size)
    late = form.offset is None and run >= (32 if len(records) == 1 else 128) and run >= len(shape.order)
    sums: dict[tuple[int, int], Value] = {}
    for number, columns in enumerate(shape.vectors(step.size)):
        columns = interleaved(columns, shape.ways)
        values = step.floats(form.code, columns) if late else _scaled(step, form, columns)
        for at, part in enumerate(values.split(width)):
            for token, record in enumerate(records):
                x = (record + 4 * (number * shape.lanes + at * width)).load("float", width)
                key = token, at % 2 if run > 64 and len(records) == 1 else 0
                if late:
                    sums[key] = part.fma(x, sums[key]) if key in sums else part * x
                else:
                    yield token, part, x
        if late and (number + 1) * shape.lanes % run == 0:
            scale = step.floats(form.scale, columns).split(width)[0]
            yield from ((token, total, scale) for (token, _), total in sums.items())
            sums.clear()
    if form.code.op == "e4m3/256":
        codes = [step.integers(form.code.args[0], columns, 8) & 0x7F for columns in shape.vectors(step.size)]
        found = reduce(Value.maximum, codes).compare("eq", 0x7F).resize(8).bitcast("i32")
        nan = found.compare("ne", 0).resize(32, signed=True).bitcast("float")
        yield from ((token, nan, nan) for token in range(len(records)))


def _in_integers(step: Step, format: Format, shape: Shape, records: list[Value]) -> Terms:
    form, width = affine(format.value).in_bytes(), shape.lanes // 4
    assert form is not None
    groups = tuple(range(0, step.size, shape.group))

    def for_groups(expr: Expr, place: int) -> list[tuple[Value, Value]]:
        values = step.floats(expr, groups)
        return [(values, (record + place).load("float", len(groups))) for record in records]

    scales = [Shared(left * right) for left, right in for_groups(form.scale, 2 * step.size)]
    if form.offset is not None:
        for token, pair in enumerate(for_groups(form.offset, 2 * step.size + 4 * len(groups))):
            left, right = (_padded(values, width).split(width) for values in pair)
            yield from ((token, *parts) for parts in zip(left, right, strict=True))
    vectors = shape.vectors(step.size)
    for first in range(0, len(vectors), shape.stride):
        halves = []
        for columns in vectors[first : first + shape.stride]:
            pairs = step.integers(form.code, columns, 8).bitcast("i16")
            halves += [pairs & 255, pairs >> 8]
        for token, record in enumerate(records):
            loaded = [(record + (2 * first + n) * shape.lanes).load("i16", 2 * width) for n in range(len(halves))]
            products = reduce(
                operator.add, [_add_pairs(step.target, *pair) for pair in zip(halves, loaded, strict=True)]
            )
            scale = scales[token].spread([column // shape.group for column in vectors[first][::4]], width)
            yield token, products.convert("sitofp", "float"), scale


def _padded(values: Value, lanes: int) -> Value:
    return values.code.join([values] + [values.like(0)] * (lanes // values.lanes - 1))


def _add_pairs(target: Target, left: Value, right: Value) -> Value:
    """The products of int16 lanes, added two by two."""
    code, lanes = left.code, 32 if "+avx512bw" in target.features and left.lanes == 32 else 16
    if target.is_arm:
        products = left.resize(32, signed=True) * right.resize(32, signed=True)
        return products.pick(np.arange(0, left.lanes, 2)) + products.pick(np.arange(1, left.lanes, 2))
    name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 32 else "llvm.x86.avx2.pmadd.wd"
    pairs = zip(left.split(lanes), right.split(lanes), strict=True)
    return code.join([code.intrinsic(name, "i32", lanes // 2, *pair) for pair in pairs])
