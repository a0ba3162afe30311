"""How a row is divided among a GPU's threads. Each thread decodes one unit of columns at a time."""

import functools
import math
from typing import NamedTuple

import numpy as np

from headrace.quantization.description import Format

SHORTEST_RUN = 8
"""Activations and dequantized values are moved 16 bytes at a time."""


class Unit(NamedTuple):
    """`runs` runs of `run` adjacent columns, which start `gap` apart. The units that follow fill the gaps."""

    run: int
    gap: int
    runs: int

    @property
    def size(self) -> int:
        return self.run * self.runs

    @property
    def offsets(self) -> list[int]:
        """Of its columns, from the first."""
        return [run * self.gap + within for run in range(self.runs) for within in range(self.run)]

    def columns(self, length: int) -> np.ndarray:
        """Those of a row of this length, with a line for each unit."""
        outer, inner = np.divmod(np.arange(length // self.size), self.gap // self.run)
        return np.add.outer(outer * self.gap * self.runs + inner * self.run, self.offsets)

    def start(self, number: str) -> str:
        """Code for the first column of the unit with this number."""
        between = self.gap // self.run
        return f"({number} // {between} * {between * self.runs} + {number} % {between}) * {self.run}"


@functools.cache
def unit_for(format: Format, columns: int, size: int) -> Unit:
    """The unit of at most `size` columns that reads the fewest bytes, as when it takes both halves of each."""
    size = math.gcd(size, columns)
    candidates = [Unit(size, size, 1)] + [
        Unit(size // runs, gap, runs)
        for runs in (2, 4)
        for gap in (16, 32, 64)
        if SHORTEST_RUN <= size // runs < gap and columns % (gap * runs) == 0
    ]
    return min(candidates, key=lambda unit: _bytes_read(format, np.array(unit.offsets)))


def _bytes_read(format: Format, columns: np.ndarray) -> int:
    touched = set()
    for read in set(format.value.walk()):
        if read.op == "read" and read.args[0].is_static:
            plane, size, _ = read.data
            starts = columns // plane.columns * plane.nbytes + read.args[0].at(columns)
            touched |= {(plane, start + byte) for start in starts.tolist() for byte in range(size)}
    return len(touched)
