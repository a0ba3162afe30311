"""The language in which a packed format is described once, for every device.

A format is one expression: the fp32 value at a row and a column, in terms of bytes read from planes. Integers have
32 bits, floats are fp32, and every operation rounds on its own, so that all evaluators give the same bits.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

ALL = 1 << 30
"""As a plane's `rows` or `columns`: however many the weight has."""

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
}
"""Both operands are integers or both are floats. `//`, `%` and `>>` take no negative numbers."""
BIT_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


def _operator(symbol: str, swapped: bool = False) -> Callable[["Expr", "Expr | float"], "Expr"]:
    def apply(self: "Expr", other: "Expr | float") -> "Expr":
        operands = [self, constant(other)]
        if symbol == "/" or any(operand.is_float for operand in operands):
            operands = [operand.to_float() for operand in operands]
        return node(symbol, None, *(operands[::-1] if swapped else operands))

    return apply


@dataclass(frozen=True, eq=False)
class Expr:
    """Made only by `node`, so that equal expressions are one object.

    | op        | data                | args               | value                                          |
    |-----------|---------------------|--------------------|------------------------------------------------|
    | constant  | int or float        |                    |                                                |
    | column    | n                   |                    | column % n                                     |
    | row       | n                   |                    | row % n                                        |
    | read      | plane, size, signed | at, and maybe line | a little-endian integer at byte `at` of a cell |
    | lookup    | LookupTable         | index, within      | table.values[index * table.width + within]     |
    | float     |                     | an integer         | the same number                                |
    | bitcast   | one of BIT_FLOATS   | an integer         | the float that has these bits                  |
    | round     | fp16 or bf16        | a float            | the nearest of that dtype                      |
    | OPERATORS |                     | left, right        |                                                |
    """

    op: str
    data: Any
    args: tuple["Expr", ...]

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.data, *self.args)

    def bits(self, shift: "Expr | int", count: int) -> "Expr":
        return (self >> shift) & (1 << count) - 1

    def to_float(self) -> "Expr":
        if self.op == "constant":
            return constant(float(self.data))
        return self if self.is_float else node("float", None, self)

    def bitcast(self, dtype: torch.dtype) -> "Expr":
        if dtype in BIT_FLOATS:
            return node("bitcast", dtype, self)
        return lookup(torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().tolist(), self)

    def round(self, dtype: torch.dtype) -> "Expr":
        return self.to_float() if dtype.itemsize >= 4 else node("round", dtype, self.to_float())

    def walk(self) -> Iterator["Expr"]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    @cached_property
    def is_float(self) -> bool:
        if self.op == "constant":
            return isinstance(self.data, float)
        if self.op == "lookup":
            return bool(self.data.dtype == "float32")
        return self.args[0].is_float if self.op in OPERATORS else self.op not in ("read", "row", "column")

    @cached_property
    def is_static(self) -> bool:
        """Whether it follows from the column alone."""
        return self.op not in ("read", "row", "bitcast", "round") and all(arg.is_static for arg in self.args)

    def at(self, columns: np.ndarray) -> np.ndarray:
        """The values of a static expression."""
        args = [arg.at(columns) for arg in self.args]
        if self.op == "constant":
            return np.full(columns.shape, self.data, np.float32 if self.is_float else np.int64)
        if self.op == "column":
            return np.asarray(columns % self.data)
        if self.op == "lookup":
            found = self.data.values[args[0] * self.data.width + args[1]]
            return np.asarray(found, np.float32 if self.is_float else np.int64)
        return args[0].astype(np.float32) if self.op == "float" else np.asarray(OPERATORS[self.op](*args))

    @cached_property
    def span(self) -> int:
        """Aligned runs of this many columns share a value. 0 if a whole row does."""
        if self.is_static:
            period = math.lcm(*(part.data for part in self.walk() if part.op == "column"))
            return math.gcd(*(np.flatnonzero(np.diff(self.at(np.arange(2 * period)))) + 1).tolist())
        return math.gcd(self.data[0].columns % ALL if self.op == "read" else 0, *(arg.span for arg in self.args))


@functools.lru_cache(maxsize=None, typed=True)
def node(op: str, data: Any, *args: Expr) -> Expr:
    return Expr(op, data, args)


def constant(value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else node("constant", value)


def column(period: int) -> Expr:
    return node("column", period) if period > 1 else constant(0)


def row(period: int) -> Expr:
    return node("row", period) if period > 1 else constant(0)


class LookupTable(NamedTuple):
    content: bytes
    dtype: str
    """int32 or float32."""
    width: int

    @property
    def values(self) -> np.ndarray:
        return np.frombuffer(self.content, self.dtype)


def lookup(values: Sequence[Any] | np.ndarray, index: Expr) -> Expr:
    """`values[index]`, which must exist whatever bytes are read. A row of a 2-D table spreads over adjacent columns."""
    array = np.asarray(values)
    dtype, width = "float32" if array.dtype.kind == "f" else "int32", array.shape[1] if array.ndim > 1 else 1
    return node("lookup", LookupTable(array.astype(dtype).tobytes(), dtype, width), index, column(width))


class Plane(NamedTuple):
    """One of a format's inputs: a row-major grid of cells of `nbytes`, each for `rows` by `columns` values.

    A row of cells is a line. The last cell of a line, and the last line, are whole even if the weight ends in them.
    """

    number: int
    """Which of the inputs it is."""
    nbytes: int
    columns: int = 1
    rows: int = 1
    lines: int = 1
    """With `rows=ALL`: how many lines there are, for reads that choose theirs."""

    def integer(self, at: Expr | int = 0, size: int = 1, signed: bool = False, line: Expr | None = None) -> Expr:
        """From byte `at` of the value's cell. `line` chooses among `lines`, and evaluators clamp it to them."""
        return node("read", (self, size, signed), constant(at), *([] if line is None else [line]))

    def real(self, dtype: torch.dtype, at: Expr | int = 0, line: Expr | None = None) -> Expr:
        return self.integer(at, dtype.itemsize, line=line).bitcast(dtype)

    def fields(self, at: int, bits: int, index: Expr, run: int = 1) -> Expr:
        """Field number `index` of those from byte `at` on. The lowest fields of `run` bytes come first, and so on."""
        per_byte = 8 // bits
        return self.integer(at + index // (run * per_byte) * run + index % run).bits(
            index // run % per_byte * bits, bits
        )

    def line_bytes(self, columns: int) -> int:
        return -(-columns // self.columns) * self.nbytes


@dataclass(frozen=True)
class Format:
    name: str
    value: Expr
    interleaved: bool = False
    """The planes share one input, in which each row has its line of the first plane, then of the second."""
    rotation: int = 0
    """If not 0, `value` is yet to be rotated in groups of this many columns. Kernels never see such a format."""

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        return tuple(sorted({part.data[0] for part in self.value.walk() if part.op == "read"}))

    @cached_property
    def period(self) -> tuple[int, int]:
        """The rows and the columns after which the layout repeats."""
        parts = list(self.value.walk())
        rows = [part.data for part in parts if part.op == "row"] + [plane.rows for plane in self.planes]
        columns = [part.data for part in parts if part.op == "column"] + [plane.columns for plane in self.planes]
        return math.lcm(*(n for n in rows if n != ALL)), math.lcm(*(n for n in columns if n != ALL))

    @cached_property
    def is_flat(self) -> bool:
        """Whether it is only a run of blocks, which rows of any whole number of blocks divide equally well."""
        flat = all(
            plane.rows == plane.columns == ALL or (plane.rows == 1 and plane.columns != ALL) for plane in self.planes
        )
        return flat and not (self.interleaved or self.rotation) and self.period[0] == 1

    def pitches(self, columns: int) -> tuple[int, ...]:
        """For each plane, the bytes from one line to the next."""
        sizes = tuple(plane.line_bytes(columns) for plane in self.planes)
        return (sum(sizes),) * len(sizes) if self.interleaved else sizes
