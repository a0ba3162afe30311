"""Evaluates a format's expression in vectors.

A row is decoded in steps, each a whole number of the format's periods. So the column of every lane is known while the
code is written, and a read becomes a load and a fixed shuffle.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from headrace.quantization.description import OPERATORS, Expr, Format
from headrace.quantization.kernels.algebra import SHORTEST_GROUP, bounds, is_shared, less
from headrace.quantization.kernels.cpu.compiler import Target
from headrace.quantization.kernels.cpu.ir import Code, Value

Columns = tuple[int, ...]


def interleaved(columns: Columns, ways: int) -> Columns:
    """Every `ways`th column from the first, then from the second, and so on."""
    return tuple(column for start in range(ways) for column in columns[start::ways])


def terms(expr: Expr) -> list[Expr]:
    return [term for arg in expr.args for term in terms(arg)] if expr.op == "+" and expr.span else [expr]


def can_evaluate(format: Format) -> bool:
    """Whether every address is a sum of what follows from the column and of what a row shares."""
    reads = [part for part in format.value.walk() if part.op == "read"]
    parts = [term for read in reads for term in terms(read.args[0]) if not term.is_static]
    return not any(part.span for part in parts + [line for read in reads for line in read.args[1:]])


def from_bits(bits: Value, dtype: torch.dtype) -> Value:
    """As fp32, the floats that have these bits."""
    if dtype == torch.float16:
        return bits.bitcast("half").convert("fpext", "float")
    return (bits.resize(32) << 32 - 8 * dtype.itemsize).bitcast("float")


def to_bits(values: Value, dtype: torch.dtype) -> Value:
    """The bits of the nearest floats of `dtype`."""
    if dtype == torch.float16:
        return values.convert("fptrunc", "half").bitcast("i16")
    bits = values.bitcast("i32")
    if dtype == torch.float32:
        return bits
    return values.compare("ord", values).select((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).resize(16)


def _width(expr: Expr) -> tuple[int, bool]:
    """The narrowest lanes that hold an integer, and whether it has a sign."""
    low, high = bounds(expr)
    needed = max(high, ~low).bit_length() + (low < 0)
    return 8 if needed <= 8 else 16 if needed <= 16 else 32, low < 0


class Shared:
    """Floats that each serve many lanes. They go through the stack, since a load spreads one at no cost."""

    def __init__(self, values: Value) -> None:
        self.code, self.values = values.code, values
        self._spread: dict[Columns, Value] = {}
        if values.lanes > 1:
            self.address = self.code.stack(4 * values.lanes)
            self.address.store(values, volatile=True)

    def spread(self, indexes: Sequence[int], width: int) -> Value:
        """A lane for each index. A register has `width` of them."""
        if self.values.lanes == 1:
            return self.values.splat(len(indexes))
        parts = [tuple(indexes[start : start + width]) for start in range(0, len(indexes), width)]
        for part in parts:
            if part not in self._spread:
                count = 1 << (min(part) ^ max(part)).bit_length()
                first = min(part) // count * count
                # Every run of `count` lanes gets them all, so each lane finds its own nearby.
                copies = (self.address + 4 * first).load(*(("double", 1) if count == 2 else ("float", count)), True)
                copies = copies.pick(lane % copies.lanes for lane in range(len(part) * copies.lanes // count))
                chosen = [lane - lane % count + index - first for lane, index in enumerate(part)]
                copies = copies.bitcast("float")
                if count > 1:  # Or LLVM would join the two shuffles into a slower one.
                    copies = self.code.intrinsic(f"llvm.arithmetic.fence.v{len(part)}f32", "float", len(part), copies)
                self._spread[part] = copies.pick(chosen)
        return self.code.join([self._spread[part] for part in parts])


class Step:
    """`size` columns of a row. `cells` has, for each plane, the address of the first of their cells."""

    def __init__(
        self, code: Code, target: Target, size: int, row: Value, cells: Sequence[Value], pitches: Sequence[Value]
    ) -> None:
        self.code, self.target, self.size, self.row, self.cells, self.pitches = code, target, size, row, cells, pitches
        self._known: dict[tuple[Expr, Columns, int], Value] = {}
        self._shared: dict[Expr, Shared] = {}

    def floats(self, expr: Expr, columns: Columns) -> Value:
        expr = expr.to_float()
        if (
            expr.is_static
            or not is_shared(expr)
            or len(columns) == 1
            or np.diff(sorted(columns)).min() >= SHORTEST_GROUP
        ):
            return self._evaluate(expr, columns, 32)
        span = math.gcd(expr.span, self.size)
        if expr not in self._shared:
            self._shared[expr] = Shared(self._evaluate(expr, tuple(range(0, self.size, span)), 32))
        return self._shared[expr].spread([column // span for column in columns], len(columns) // 4)

    def integers(self, expr: Expr, columns: Columns, bits: int) -> Value:
        """The low `bits` of each value."""
        return self._evaluate(expr, columns, bits)

    def _evaluate(self, expr: Expr, columns: Columns, bits: int) -> Value:
        if expr.is_static:
            return self.code.constant(
                "float" if expr.is_float else f"i{bits}", expr.at(np.array(columns)), len(columns)
            )
        starts = [column - column % (expr.span or self.size) for column in columns]
        distinct = tuple(dict.fromkeys(starts))
        if len(distinct) < len(columns) and (expr.op != "read" or len(distinct) == 1):
            return self._evaluate(expr, distinct, bits).pick(map(distinct.index, starts))
        if (key := (expr, tuple(starts), bits)) not in self._known:
            self._known[key] = self._float(expr, columns) if expr.is_float else self._integer(expr, columns, bits)
        return self._known[key]

    def _float(self, expr: Expr, columns: Columns) -> Value:
        first = expr.args[0]
        if expr.op in OPERATORS:
            return OPERATORS[expr.op](*(self.floats(arg, columns) for arg in expr.args))  # type: ignore[no-any-return]
        if expr.op == "lookup":
            return self._lookup(expr, columns)
        if expr.op == "round":
            return from_bits(to_bits(self.floats(first, columns), expr.data), expr.data)
        if expr.op == "float" and columns != (ascending := tuple(sorted(columns))):
            low, high = bounds(first)
            if columns == interleaved(ascending, 4) and high - low < 256:  # Each byte of a word, without a shuffle.
                words = self.integers(less(first, low), ascending, 8).bitcast("i32")
                return (self.code.join([words >> 8 * byte & 255 for byte in range(4)]) + low).convert("sitofp", "float")
        if expr.op == "float":  # Bytes are decoded four times as many at once, but then they have to be widened.
            work = sum(part.op in ("read", "lookup") and not is_shared(part) for part in first.walk())
            bits, signed = _width(first) if work > 1 and len(columns) >= 32 and not is_shared(expr) else (32, True)
            return self.integers(first, columns, bits).resize(32, signed).convert("sitofp", "float")
        if expr.op == "e4m3/256" or expr.data == torch.float8_e4m3fn:
            # In the places of an fp16, the bits give the value over 256. Only those of NaN carry into bit 14.
            moved = self.integers(first, columns, 8).resize(16, signed=True) << 7 & 0xBFFF
            if expr.op == "e4m3/256":
                return from_bits(moved, torch.float16)
            return from_bits(moved | (moved + 0x80) & 0x4000, torch.float16) * 256
        if expr.data == torch.float8_e5m2:
            return from_bits(self.integers(first, columns, 16) << 8, torch.float16)
        return from_bits(self.integers(first, columns, 8 * expr.data.itemsize), expr.data)

    def _integer(self, expr: Expr, columns: Columns, bits: int) -> Value:
        if expr.op == "row":
            return (self.row % expr.data).resize(bits)
        if expr.op == "read":
            return self._read(expr, columns).resize(bits, signed=expr.data[2])
        if expr.op == "lookup":
            return self._lookup(expr, columns).resize(bits, signed=bounds(expr)[0] < 0)
        left, right = expr.args
        if bits == 8 and (field := self._field_of_bytes(expr, columns)) is not None:
            return field
        if bits == 8 and left.op == "*" and expr is left.args[0] * 3 >> 8 and _width(left.args[0]) == (8, False):
            values = self.integers(left.args[0], columns, 8)  # Its first digit in base 3, without wider lanes.
            return values.compare("ugt", 85).resize(8) + values.compare("ugt", 170).resize(8)
        wide = max(bits, _width(left)[0], _width(right)[0]) if expr.op in ("//", "%", ">>") else bits
        if expr.op in ("<<", ">>") and bounds(right)[1] >= wide:
            wide = 32
        result: Value = OPERATORS[expr.op](self.integers(left, columns, wide), self.integers(right, columns, wide))
        return result.resize(bits)

    def _field_of_bytes(self, expr: Expr, columns: Columns) -> Value | None:
        """`bytes >> shifts & mask` where the shifts differ, for which x86 has no instruction."""
        shifted, mask = expr.args
        if expr.op != "&" or shifted.op != ">>" or mask.op != "constant" or len(columns) < 16:
            return None
        source, by = shifted.args
        if not by.is_static or _width(source) != (8, False) or not np.ptp(shifts := by.at(np.array(columns))):
            return None
        values = self.integers(source, columns, 8)
        if mask.data == 1:
            return (values & 1 << shifts).compare("eq", 1 << shifts).resize(8)
        if np.ptp(shifts.reshape(-1, 4), axis=1).any() or mask.data << shifts.max() > 255:
            return None
        return (values.bitcast("i32") >> shifts[::4]).bitcast("i8") & mask.data

    def _read(self, expr: Expr, columns: Columns) -> Value:
        (plane, size, _), where = expr.data, np.array(columns)
        address, offsets = self.cells[plane.number], where // plane.columns * plane.nbytes
        limit = plane.line_bytes(self.size)
        for term in terms(expr.args[0]):
            if term.is_static:
                offsets = offsets + term.at(where)
            else:
                address += self.integers(term, (0,), 32).resize(64, signed=True)
                limit -= bounds(term)[1]
        for line in expr.args[1:]:
            chosen = self.integers(line, (0,), 32).maximum(0).minimum(plane.lines - 1)
            address += chosen.resize(64) * self.pitches[plane.number]
        return self._gather(address, offsets, size, limit)

    def _gather(self, address: Value, offsets: np.ndarray, size: int, limit: int) -> Value:
        """Integers of `size` bytes. Nothing is read before `address`, nor `limit` bytes or more after it."""
        low, high, kind = int(offsets.min()), int(offsets.max()) + size, f"i{8 * size}"
        window = 1 << (high - low - 1).bit_length()
        start = low if low + window <= limit or window == high - low else high - window
        if window <= max(16, len(offsets) * size) and start >= 0 and not ((offsets - start) % size).any():
            return (address + start).load(kind, window // size).pick(((offsets - start) // size).tolist())
        parts = np.split(offsets, 2 if len(offsets) > 8 or high - low <= 32 else len(offsets))
        return self.code.join([self._gather(address, part, size, limit) for part in parts])

    def _lookup(self, expr: Expr, columns: Columns) -> Value:
        index, values, width = expr.args[0], expr.data.values, expr.data.width
        if expr.is_float:
            halves = values.clip(-6e4, 6e4).astype(np.float16)
            if len(values) <= 16 <= len(columns) and (halves == values).all() and not halves.view(np.uint8)[::2].any():
                found = self._in_register(halves.view(np.uint8)[1::2], self.integers(index, columns, 8))
                return from_bits(found.resize(16) << 8, torch.float16)
        elif _width(expr)[0] == 8:
            values = values.astype(np.int8)
            if width == 1 and len(values) <= 16 <= len(columns):
                return self._in_register(values, self.integers(index, columns, 8))
        kind, entry = "float" if expr.is_float else f"i{8 * values.itemsize}", width * values.itemsize
        starts = [column - column % (index.span or self.size) for column in columns]
        distinct, table = list(dict.fromkeys(starts)), self.code.table(values)
        addresses = [table + self.integers(index, (start,), 32).resize(64) * entry for start in distinct]
        as_one = (f"i{8 * entry}", 1) if width > 1 and entry <= 8 else (kind, width)
        entries = self.code.join([address.load(*as_one) for address in addresses]).bitcast(kind)
        return entries.pick(
            distinct.index(at) * width + column % width for at, column in zip(starts, columns, strict=True)
        )

    def _in_register(self, values: np.ndarray, indexes: Value) -> Value:
        """Looks bytes up in a table of at most 16."""
        if self.target.is_arm:
            name, lanes = "llvm.aarch64.neon.tbl1.v16i8", 16
        else:
            lanes = min(indexes.lanes, 64 if "+avx512bw" in self.target.features else 32)
            name = "llvm.x86." + {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[lanes]
        table = self.code.constant("i8", np.tile(np.resize(values, 16), lanes // 16), lanes)
        return self.code.join([self.code.intrinsic(name, "i8", lanes, table, part) for part in indexes.split(lanes)])
