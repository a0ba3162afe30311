"""A packed weight as products see it: where the bytes of each row are."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from headrace.quantization.description import Format
from headrace.torch_private import outside_inference_mode


class Segment(NamedTuple):
    """Consecutive rows of one format. For plane `p`, the cell of row `r` and column `c` starts at byte

    offsets[p] + ((first + r) // plane.rows - first // plane.rows) * pitches[p] + c // plane.columns * plane.nbytes
    """

    format: Format
    rows: int
    columns: int
    first: int
    """The first row's number within the format's period. Expressions see `first + r` as the row."""
    offsets: tuple[int, ...]

    @property
    def pitches(self) -> tuple[int, ...]:
        return self.format.pitches(self.columns)

    def as_stored(self) -> "Segment":
        """Without its rotation."""
        return self._replace(format=replace(self.format, rotation=0))

    def narrow(self, start: int, rows: int) -> "Segment":
        first = self.first + start
        offsets = tuple(
            offset + (first // plane.rows - self.first // plane.rows) * pitch
            for plane, offset, pitch in zip(self.format.planes, self.offsets, self.pitches, strict=True)
        )
        return Segment(self.format, rows, self.columns, first % self.format.period[0], offsets)

    def ends(self) -> list[int]:
        """For each plane, the byte after the last that may be read."""
        last = self.narrow(self.rows - 1, 1)
        return [
            offset + plane.lines * plane.line_bytes(self.columns)
            for plane, offset in zip(self.format.planes, last.offsets, strict=True)
        ]

    def planes(self, packed: torch.Tensor) -> list[torch.Tensor]:
        if len(packed) < max(ends := self.ends()):
            raise ValueError(f"{max(ends):,} bytes of {self.format.name} are needed, not {len(packed):,}.")
        return [packed[start:end] for start, end in zip(self.offsets, ends, strict=True)]


@dataclass(frozen=True)
class Matrix:
    """The segments' rows, one after the other and then put in `order`, are W; or W.T if `transposed`."""

    segments: tuple[Segment, ...]
    dtype: torch.dtype
    """That of the dequantized weight."""
    order: bytes | None = None
    """For each row of the segments, as int32, the row that it is of the weight."""
    transposed: bool = False
    column_order: bytes | None = None
    """For each stored column, as int32, the column that it is of the weight. Kernels never see such a matrix."""
    prepared: dict[Any, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """What kernels have worked out for this matrix, under keys of their own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Matrix, (self.segments, self.dtype, self.order, self.transposed, self.column_order)

    @cached_property
    def rows(self) -> int:
        """As stored, and so are `columns`."""
        return sum(segment.rows for segment in self.segments)

    @cached_property
    def columns(self) -> int:
        return self.segments[0].columns

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Out features and in features."""
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @cached_property
    def nbytes(self) -> int:
        """How long the packed bytes must be."""
        return max(end for segment in self.segments for end in segment.ends())

    @cached_property
    def T(self) -> "Matrix":
        return replace(self, transposed=not self.transposed)

    @cached_property
    def rotation(self) -> int:
        """That of all its segments."""
        return self.segments[0].format.rotation

    @cached_property
    def has_transform(self) -> bool:
        return bool(self.rotation or self.column_order)

    @cached_property
    def as_stored(self) -> "Matrix":
        return replace(self, segments=tuple(segment.as_stored() for segment in self.segments))

    def columns_on(self, device: torch.device) -> tuple["Matrix", torch.Tensor, torch.Tensor]:
        """The same matrix with its columns as they are stored; `column_order` as int64; and its inverse."""
        if (key := ("columns", device)) not in self.prepared:
            order = np.frombuffer(self.column_order or b"", np.int32).astype(np.int64)
            with outside_inference_mode():
                indexes = [torch.from_numpy(array).to(device) for array in (order, order.argsort())]
            self.prepared[key] = replace(self, column_order=None), *indexes
        return self.prepared[key]  # type: ignore[no-any-return]

    def placed(self) -> Iterator[tuple[int, Segment]]:
        """Each segment, after the number of rows that come before it."""
        start = 0
        for segment in self.segments:
            yield start, segment
            start += segment.rows

    def order_on(self, device: torch.device, inverse: bool = False) -> torch.Tensor | None:
        """`order` as int64. Its inverse gives, for each row of the weight, its row in the segments."""
        if self.order is None:
            return None
        if (key := ("order", device, inverse)) not in self.prepared:
            order = np.frombuffer(self.order, np.int32).astype(np.int64)
            with outside_inference_mode():
                self.prepared[key] = torch.from_numpy(order.argsort() if inverse else order).to(device)
        return self.prepared[key]  # type: ignore[no-any-return]
