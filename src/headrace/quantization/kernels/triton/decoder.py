"""Evaluates a format's expression for the columns of one unit, as Triton code.

Whatever follows from the column alone is worked out here for every unit of a row. What is the same in all of them
becomes a constant, and reads that are a constant distance apart share their loads.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from headrace.quantization.description import ALL, Expr, Format, LookupTable, Plane, column
from headrace.quantization.kernels.triton.code import TYPES, WIDEST, Bits, Code, Place, Value
from headrace.quantization.kernels.triton.units import Unit


@functools.cache
def tables_of(format: Format) -> tuple[dict[LookupTable, int], bytes]:
    """Where each of its tables starts, and the bytes of them all."""
    starts, content = {}, b""
    for table in dict.fromkeys(part.data for part in format.value.walk() if part.op == "lookup"):
        starts[table] = len(content)
        content += table.content + bytes(-len(table.content) % WIDEST)
    return starts, content


class Decoder(Code):
    """A value is asked for by its position in the unit. The kernel must define these variables:

    | plane0, plane1, ... | addresses, each a multiple of its entry in `alignments`       |
    | tables              | the address of the format's tables                            |
    | first               | as in `Segment`                                               |
    | row                 | int64 [rows, 1], counted from the segment's start             |
    | column              | [1, threads]: the unit's first                                |
    """

    def __init__(self, format: Format, columns: int, unit: Unit, alignments: Sequence[int]) -> None:
        super().__init__()
        self.format, self.length, self.unit, self.alignments = format, columns, unit, alignments
        self._values: dict[tuple[Expr, int], Value] = {}
        self._numbers = functools.cache(lambda expr: expr.at(unit.columns(columns)))
        self._variations: dict[bytes, str] = {}

    def weight(self, position: int) -> str:
        return self.text(self.value(self.format.value.to_float(), position))

    def read_all(self) -> None:
        """Writes the loads from the planes now, and not where each is first needed."""
        for expr in self.format.value.walk():
            if expr.op == "read":
                for position in range(self.unit.size):
                    self.value(expr, position)

    def dot(self, expr: Expr, positions: Sequence[int], x: Sequence[str], factored: bool) -> str:
        """The sum of `expr` times `x`. If `factored`, a scale or a minimum is applied once to all that share it."""
        if factored and expr.span != 1:
            terms = [(shared, self._sum([x[at] for at in some])) for shared, some in self._by_value(expr, positions)]
        elif factored and expr.op in ("+", "-"):
            return self.let(f" {expr.op} ".join(self.dot(arg, positions, x, True) for arg in expr.args))
        elif factored and expr.op == "*" and any(arg.span != 1 for arg in expr.args):
            scale, rest = sorted(expr.args, key=lambda arg: arg.span == 1)
            terms = [(shared, self.dot(rest, some, x, True)) for shared, some in self._by_value(scale, positions)]
        else:
            terms = [(self.text(self.value(expr, position)), x[position]) for position in positions]
        total = self.let(" * ".join(terms[0]))
        for left, right in terms[1:]:
            total = self.let(f"tl.fma({left}, {right}, {total})")
        return total

    def _by_value(self, expr: Expr, positions: Sequence[int]) -> list[tuple[str, list[int]]]:
        sharing: dict[str, list[int]] = {}
        for position in positions:
            sharing.setdefault(self.text(self.value(expr, position)), []).append(position)
        return list(sharing.items())

    def _sum(self, values: Sequence[str]) -> str:
        return functools.reduce(lambda total, value: self.let(f"{total} + {value}"), values)

    def value(self, expr: Expr, position: int) -> Value:
        if (expr, position) not in self._values:
            self._values[expr, position] = (self._static if expr.is_static else self._evaluate)(expr, position)
        return self._values[expr, position]

    def _static(self, expr: Expr, position: int) -> Value:
        numbers = self._numbers(expr)[:, position]
        if (numbers == numbers[0]).all():
            return numbers[0].item()  # type: ignore[no-any-return]
        if expr.is_float:
            return self._evaluate(expr, position)
        least, variation, _ = self._varying(expr, position)
        return self.let(f"{variation} + {least}")

    def _varying(self, expr: Expr, position: int) -> tuple[int, str | None, int]:
        """Of a static integer: its least value in any unit, this unit's excess over it, and what divides that."""
        numbers = self._numbers(expr)[:, position]
        least = int(numbers.min())
        if not (excess := numbers - least).any():
            return least, None, 0
        if (key := excess.tobytes()) not in self._variations:
            name = self.let(f"{self.text(self._evaluate(expr, position))} - {least}")
            self._variations[key] = name
        return least, self._variations[key], int(np.gcd.reduce(excess))

    def _evaluate(self, expr: Expr, position: int) -> Value:
        if expr.op == "column":
            return self._operate("%", self.let(f"column + {self.unit.offsets[position]}"), expr.data)
        if expr.op == "row":
            return self._operate("%", self.let("first + row.to(tl.int32)"), expr.data)
        if expr.op == "read":
            return self._read(expr, position)
        if expr.op == "lookup":
            return self._lookup(expr, position)
        if expr.op == "&" and (field := self._moving_field(expr, position)):
            return field
        args = [self.value(arg, position) for arg in expr.args]
        if expr.op == "float":
            return self.to_float(args[0])
        if expr.op == "bitcast":
            return self.bitcast(args[0], expr.data)
        if expr.op == "round":
            return self.let(f"{self.text(args[0])}.to({TYPES[expr.data]}).to(tl.float32)")
        return self._operate(expr.op, *args)

    def _moving_field(self, expr: Expr, position: int) -> Bits | None:
        """`Expr.bits` with a shift that differs between units. The whole word is shifted by that difference."""
        inner, mask = expr.args
        if inner.op != ">>" or not inner.args[1].is_static or not (width := _mask_width(self.value(mask, position))):
            return None
        field, (least, variation, _) = self.value(inner.args[0], position), self._varying(inner.args[1], position)
        most = self._numbers(inner.args[1])[:, position].max()
        if variation is None or not _is_bare(field) or most + width > field.width:  # type: ignore[union-attr]
            return None
        return Bits(self.let(f"{field.word} >> {variation}"), field.shift + least, width)  # type: ignore[union-attr]

    def _operate(self, op: str, left: Value, right: Value) -> Value:
        if isinstance(left, Bits) and isinstance(right, int):
            if op in ("+", "-"):
                return left._replace(bias=left.bias + (right if op == "+" else -right))
            if _is_bare(left) and op == ">>" and right < left.width:
                return left._replace(shift=left.shift + right, width=left.width - right)
            if _is_bare(left) and op == "<<":
                return left._replace(place=right)
            if _is_bare(left) and op == "&" and (width := _mask_width(right)):
                return left._replace(width=min(width, left.width))
        if op == "|" and all(_fits_a_byte(operand) for operand in (left, right)):
            return self.merged(left, right)  # type: ignore[arg-type]
        if op == "&" and (width := _mask_width(right)):
            return self.field(left, width)
        if op in ("//", "%") and isinstance(right, int) and (width := _mask_width(right - 1)):
            op, right = (">>", width) if op == "//" else ("&", right - 1)
        if isinstance(left, int):
            left = self.let(f"tl.full([1, 1], {left}, tl.int32)")
        if op == "/":  # Triton's own operator is approximate.
            return self.let(f"tl.div_rn({self.text(left)}, {self.text(right)})")
        return self.let(f"{self.text(left)} {op} {self.text(right)}")

    def _read(self, expr: Expr, position: int) -> Value:
        (plane, size, signed), pitch = expr.data, self.format.pitches(self.length)[expr.data[0].number]
        at = (
            expr.args[0] if plane.columns >= self.length else column(ALL) // plane.columns * plane.nbytes + expr.args[0]
        )
        # Lines start and end on multiples of the alignment, so a wide load stays inside its line.
        alignment = math.gcd(self.alignments[plane.number], pitch, plane.line_bytes(self.length))
        line = self._line(plane, [self.text(self.value(arg, position)) for arg in expr.args[1:]])
        value = self._load_at(f"plane{plane.number}", alignment, line, pitch, at, position, size)
        if not signed or size == 4:
            return value
        word, shift, width, *_ = self.field(value, 8 * size)
        if size == 1:  # With its top bit flipped, a signed byte is an unsigned one less 128.
            return Bits(self.let(f"{word} ^ {0x80808080 - 2**32}"), shift, width, bias=-128)
        return self.let(f"{self.shifted(word, shift - 16)} >> 16")

    def _line(self, plane: Plane, chosen: Sequence[str]) -> str | None:
        if chosen:
            return self.let(f"tl.minimum(tl.maximum({chosen[0]}, 0), {plane.lines - 1}).to(tl.int64)")
        if plane.rows in (1, ALL):
            return "row" if plane.rows == 1 else None
        return self.let(f"(first % {plane.rows} + row) // {plane.rows}")

    def _lookup(self, expr: Expr, position: int) -> Value:
        table, (index, within) = expr.data, expr.args
        base, pitch = self.let(f"tables + {tables_of(self.format)[0][table]}"), 4 * table.width
        line = self.text(self.value(index, position))
        word = self.text(self._load_at(base, math.gcd(WIDEST, pitch), line, pitch, within * 4, position, 4))
        return self.as_float(word) if expr.is_float else word

    def _load_at(
        self, base: str, alignment: int, line: str | None, pitch: int, at: Expr, position: int, size: int
    ) -> Value:
        """The integer at `base + line * pitch + at`."""
        if at.is_static:
            offset, variation, divisor = self._varying(at, position)
        else:
            offset, variation, divisor = 0, self.text(self.value(at, position)), _divisor(at)
        alignment = math.gcd(alignment, divisor)
        steps = [self.let(f"{variation} >> {alignment.bit_length() - 1}")] if variation else []
        steps += [self.let(f"{line} * {pitch // alignment}")] if line else []
        return self.load(Place(base, alignment, tuple(steps)), offset, size)


def _divisor(expr: Expr) -> int:
    """A number that divides every value of an integer expression."""
    if expr.op in ("+", "-", "*"):
        left, right = map(_divisor, expr.args)
        return left * right if expr.op == "*" else math.gcd(left, right)
    return abs(expr.data) if expr.op == "constant" else 1


def _mask_width(value: Value) -> int:
    """How many low bits a constant has set, if it has no others. Otherwise 0."""
    return value.bit_length() if isinstance(value, int) and value > 0 and value & (value + 1) == 0 else 0


def _is_bare(value: Value) -> bool:
    return isinstance(value, Bits) and not (value.place or value.bias)


def _fits_a_byte(value: Value) -> bool:
    return isinstance(value, Bits) and not value.bias and value.width + value.place <= 8
