"""The text of the Triton kernels. Only numbers and fixed words go into it. Addresses are passed as integers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from headrace.quantization.description import Format
from headrace.quantization.kernels.triton.code import TYPES, WIDEST, Place
from headrace.quantization.kernels.triton.decoder import Decoder
from headrace.quantization.kernels.triton.units import Unit, unit_for

WARP = 32


class Tiling(NamedTuple):
    """What one program takes on. It is fixed, not tuned by timing, so that sums are always made in one order."""

    rows: int
    unit: int
    """The most columns that a thread decodes at a time."""
    warps: int
    """The most that it has."""
    fence: bool = False
    """Whether a barrier follows the loads. Without one, the compiler puts each off until just before its use."""


class KernelSource(NamedTuple):
    text: str
    """It defines `kernel`, whose parameters are all int64."""
    threads: int


class Dequantize(NamedTuple):
    """Writes `count` rows to `out`: a segment's first ones, or those at `indexes` unless that address is 0."""

    format: Format
    columns: int
    dtype: torch.dtype
    alignments: tuple[int, ...]
    """Of each plane's address, and last of `out`."""
    tiling: Tiling

    @property
    def unit(self) -> Unit:
        return unit_for(self.format, self.columns, self.tiling.unit)

    def programs(self, count: int) -> int:
        units = self.columns // self.unit.size
        return -(-count // self.tiling.rows) * -(-units // _threads(units, self.tiling.warps))

    def source(self) -> KernelSource:
        unit, size, units = self.unit, self.dtype.itemsize, self.columns // self.unit.size
        threads = _threads(units, self.tiling.warps)
        code = Decoder(self.format, self.columns, unit, self.alignments)
        alignment = math.gcd(self.alignments[-1], unit.run * size)
        steps = f"(column * {size} // {alignment})", f"(target * {self.columns * size // alignment})"
        weights = [code.weight(position) for position in range(unit.size)]
        for start in range(0, unit.size, count := alignment // size):
            code.store(Place("out", alignment, steps), unit.offsets[start] * size, weights[start:][:count], self.dtype)
        rows, programs = self.tiling.rows, self.programs(1)
        # Threads past the end repeat the last row or unit, and store the same values.
        body = [
            f"target = tl.program_id(0) // {programs} * {rows} + tl.arange(0, {rows})[:, None]",
            "target = tl.minimum(target.to(tl.int64), count - 1)",
            "row = target",
            "if indexes != 0:",
            "    row = tl.load(indexes.to(tl.pointer_type(tl.int64)) + target)",
            *_first_column(f"tl.program_id(0) % {programs} * {threads}", threads, unit, units),
            *code.lines,
        ]
        planes = [f"plane{plane.number}" for plane in self.format.planes]
        return KernelSource(_function(["out", "indexes", "count", "tables", "first", *planes], body), threads)


class Product(NamedTuple):
    """Multiplies `batch` rows of `x` at a time with a segment of `count` rows, for each of `slots` groups.

    A group is the address of its packed bytes, and its `start` and `end` in `x` and `out`. The grid has `batches`
    programs for each of `programs(count)`, by `slots`. Row `r` is row `order[place + r]` of a weight that has
    `height`, or row `place + r` if that address is 0. `bias` may be 0 too.

    The order of a sum depends on neither `batch` nor `slots`, so a row's result does not depend on the other rows.
    """

    format: Format
    columns: int
    dtype: torch.dtype
    alignments: tuple[int, ...]
    transposed: bool
    batch: int
    slots: int
    tiling: Tiling

    @property
    def unit(self) -> Unit:
        return unit_for(self.format, self.columns, self.tiling.unit)

    @property
    def lanes(self) -> int:
        """How many units of a row a program decodes at a time."""
        if self.transposed:
            return self.tiling.warps * WARP // self.tiling.rows
        return _threads(self.columns // self.unit.size, self.tiling.warps)

    def programs(self, count: int) -> int:
        return -(-self.columns // (self.unit.size * self.lanes)) if self.transposed else -(-count // self.tiling.rows)

    def source(self) -> KernelSource:
        code = Decoder(self.format, self.columns, self.unit, self.alignments)
        work = [
            "program = tl.program_id(0) // batches.to(tl.int32)",
            *(f"{name}_at = {name}.to(tl.pointer_type({TYPES[self.dtype]}))" for name in ("out", "bias")),
            *(f"plane{plane.number} = packed + offset{plane.number}" for plane in self.format.planes),
            *(f"at{number} = tl.minimum(start + {number}, end - 1)" for number in range(self.batch)),
            *(self._down_columns if self.transposed else self._along_rows)(code),
        ]
        group = "packed", "start", "end"
        body = [
            "packed, start, end = packed0, start0, end0",
            *(
                f"{name} = tl.where(tl.program_id(1) == {slot}, {name}{slot}, {name})"
                for slot in range(1, self.slots)
                for name in group
            ),
            f"start += tl.program_id(0) % batches.to(tl.int32) * {self.batch}",
            "if start < end:",
            *_indented(work),
        ]
        parameters = ["x", "out", "bias", "batches", "count", "place", "height", "order", "tables", "first"]
        parameters += [f"offset{plane.number}" for plane in self.format.planes]
        parameters += [f"{name}{slot}" for slot in range(self.slots) for name in group]
        threads = self.tiling.warps * WARP if self.transposed else self.lanes
        return KernelSource(_function(parameters, body), threads)

    def _along_rows(self, code: Decoder) -> Iterator[str]:
        """A program sums a few whole rows. Each thread keeps its part of `x` for all of them."""
        unit, size, rows = self.unit, self.dtype.itemsize, self.tiling.rows
        units, alignment = self.columns // unit.size, math.gcd(WIDEST, unit.run * size)
        # The last program moves back to end with the segment. It stores the same values where it overlaps.
        yield f"rows = tl.minimum((program * {rows}).to(tl.int64), count - {rows}) + tl.arange(0, {rows})"
        yield "row = rows[:, None]"
        places = [
            Place(f"x{number}", alignment, (f"(column * {size} // {alignment})",)) for number in range(self.batch)
        ]
        loaded = [[code.load(place, offset * size, size) for offset in unit.offsets] for place in places]
        code.read_all()
        if self.tiling.fence:
            code.lines.append("tl.debug_barrier()")
        for number in range(self.batch):
            yield f"x{number} = x + at{number} * {self.columns * size}"
            yield f"sum{number} = tl.full([{rows}, {self.lanes}], 0.0, tl.float32)"
            x = [code.bitcast(bits, self.dtype) for bits in loaded[number]]
            # Taking the minimums apart cancels a few bits, which only fp32 would show.
            term = code.dot(self.format.value.to_float(), range(unit.size), x, factored=size < 4)
            code.lines.append(f"sum{number} += " + (f"tl.where(inside, {term}, 0.0)" if units % self.lanes else term))
        yield f"for passed in range(0, {units}, {self.lanes}):"
        yield f"    inside = passed + tl.arange(0, {self.lanes})[None, :] < {units}"
        yield from _indented([*_first_column("passed", self.lanes, unit, units), *code.lines])
        yield from _ordered("rows")
        yield from _added("ordered")
        for number in range(self.batch):
            yield f"tl.store(out_at + at{number} * height + ordered, tl.sum(sum{number}, 1) + added)"

    def _down_columns(self, code: Decoder) -> Iterator[str]:
        """A program sums a few whole columns. Each thread has one unit in every so many rows."""
        unit, rows, kind = self.unit, self.tiling.rows, TYPES[self.dtype]
        yield from _first_column(f"program * {self.lanes}", self.lanes, unit, self.columns // unit.size)
        for number in range(self.batch):
            x = code.let(f"tl.load(x.to(tl.pointer_type({kind})) + at{number} * height + ordered).to(tl.float32)")
            for position in range(unit.size):
                total = f"sum{number}_{position}"
                yield f"{total} = tl.full([{rows}, {self.lanes}], 0.0, tl.float32)"
                code.lines.append(f"{total} = tl.where(inside, tl.fma({code.weight(position)}, {x}, {total}), {total})")
        yield "passed = count * 0"
        yield "while passed < count:"
        yield f"    row = tl.arange(0, {rows})[:, None].to(tl.int64) + passed"
        yield f"    passed += {rows}"
        yield from _indented(
            ["inside = row < count", "row = tl.minimum(row, count - 1)", *_ordered("row"), *code.lines]
        )
        for position, offset in enumerate(unit.offsets):
            yield from _added(f"(column + {offset})")
            for number in range(self.batch):
                total = f"tl.sum(sum{number}_{position}, 0)[None, :] + added"
                yield f"tl.store(out_at + at{number} * {self.columns} + column + {offset}, {total})"


def _first_column(start: str, lanes: int, unit: Unit, units: int) -> list[str]:
    """Lanes past the end of the row repeat its last unit."""
    return [
        f"unit = tl.minimum({start} + tl.arange(0, {lanes})[None, :], {units - 1})",
        f"column = {unit.start('unit')}",
    ]


def _ordered(rows: str) -> list[str]:
    return [
        f"ordered = place + {rows}",
        "if order != 0:",
        "    ordered = tl.load(order.to(tl.pointer_type(tl.int64)) + ordered)",
    ]


def _added(places: str) -> list[str]:
    return [
        f"added = tl.full({places}.shape, 0.0, tl.float32)",
        "if bias != 0:",
        f"    added = tl.load(bias_at + {places}).to(tl.float32)",
    ]


def _threads(units: int, warps: int) -> int:
    """The most that leave no more than a tenth of their turns idle."""
    while warps > 1 and -units % (warps * WARP) > units // 10:
        warps //= 2
    return warps * WARP


def _function(parameters: Sequence[str], body: Iterable[str]) -> str:
    preamble = ["zero = (count >> 62).to(tl.int32)", "first = first.to(tl.int32)"]
    return "\n".join([f"def kernel({', '.join(parameters)}):", *_indented([*preamble, *body]), ""])


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
