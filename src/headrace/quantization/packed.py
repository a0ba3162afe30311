"""Packed weights: sources that are kept and moved as they are stored, and how to read their bytes."""

import functools
import itertools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from headrace.quantization import kernels
from headrace.quantization.description import Format, Plane
from headrace.quantization.matrix import Matrix, Segment
from headrace.quantization.views import Vectors, before_copy, merge_segments
from headrace.tensors.layout import Layout, empty_bytes
from headrace.tensors.source import Fetch, Joined, Rearranged, Source, joined

MOST_SEGMENTS = 64
"""A view that is cut into more pieces than this is dequantized instead."""


class ByRows(Source):
    """Rows that each follow from their own lines of the inputs, so that a slice needs only some of those."""

    def __init__(
        self, inputs: Sequence[Source], lines: Sequence[tuple[int, int]], dtype: torch.dtype, rows: int, columns: int
    ) -> None:
        """`lines` has, for each input, the bytes of a line and the number of rows that share it."""
        self.inputs, self.lines, self.dtype, self.columns = inputs, lines, dtype, columns
        self.nbytes = rows * columns * dtype.itemsize
        self.start = 0
        """Of a slice: where it begins in the whole, in bytes. Its inputs cover the rows that it touches."""

    def touched_rows(self) -> tuple[int, int]:
        row = self.columns * self.dtype.itemsize
        return self.start // row, -(-(self.start + self.nbytes) // row)

    def slice(self, start: int, nbytes: int) -> Source | None:
        part = self.over([])
        part.start, part.nbytes = self.start + start, nbytes
        (origin, _), (first, last) = self.touched_rows(), part.touched_rows()
        inputs = []
        for source, (size, group) in zip(self.inputs, self.lines, strict=True):
            low, high = first // group, -(-last // group)
            if (inner := source.slice((low - origin // group) * size, (high - low) * size)) is None:
                return None
            inputs.append(inner)
        part.inputs = inputs
        return part

    def make(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        if not self.nbytes:
            return
        (first, last), row = self.touched_rows(), self.columns * self.dtype.itemsize
        whole = out if self.nbytes == (last - first) * row else empty_bytes((last - first) * row, out.device)
        self.make_rows(whole.view(self.dtype).view(-1, self.columns), inputs)
        if whole is not out:
            out.copy_(whole[self.start - first * row :][: self.nbytes])

    def make_rows(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        raise NotImplementedError


class Packed(ByRows):
    """Values in a format, with an input for each plane. They are fp32 until a cast gives them another dtype."""

    packed = True

    def __init__(self, inputs: Sequence[Source], format: Format, columns: int, rows: int | None = None) -> None:
        """Without `rows`, there are as many as the first plane has."""
        lines = [
            (pitch * plane.lines, plane.rows)
            for plane, pitch in zip(format.planes, format.pitches(columns), strict=True)
        ][: 1 if format.interleaved else None]
        rows = inputs[0].nbytes // lines[0][0] * lines[0][1] if rows is None else rows
        for source, (size, group) in zip(inputs, lines, strict=True):
            if source.nbytes != (needed := -(-rows // group) * size):
                raise ValueError(f"has a part of {source.nbytes:,} bytes, where {format.name} needs {needed:,}")
        super().__init__(inputs, lines, torch.float32, rows, columns)
        self.format = format

    def cast(self, before: torch.dtype, after: torch.dtype) -> Source:
        if before != self.dtype or not after.is_floating_point or after.itemsize == 1:
            return super().cast(before, after)
        if self.format.rotation and before.itemsize < 4:  # The rounding comes after the rotation.
            return super().cast(before, after)
        stored = _HALVES.get(self.format)
        if stored and before.itemsize >= 4 and after.itemsize <= stored.itemsize:
            return self.inputs[0] if after == stored else self.inputs[0].cast(stored, after)
        new = self.over(self.inputs)
        new.dtype = after
        new.start, new.nbytes = (count // before.itemsize * after.itemsize for count in (self.start, self.nbytes))
        if before.itemsize < 4 and before != after:  # As with a plain tensor, a cast does not undo rounding.
            new.format = _rounded(self.format, before)
        return new

    def segment(self, starts: Sequence[int]) -> Segment:
        """The rows that it touches, given where each input starts."""
        if self.format.interleaved:
            sizes = [plane.line_bytes(self.columns) for plane in self.format.planes[:-1]]
            starts = list(itertools.accumulate(sizes, initial=starts[0]))
        first, last = self.touched_rows()
        return Segment(self.format, last - first, self.columns, first % self.format.period[0], tuple(starts))

    def make_rows(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        if (stored := _HALVES.get(self.format)) is not None:
            out.view(-1).copy_(aligned(inputs[0], stored))
            return
        segment = self.segment([0] * len(inputs))
        planes = [inputs[0][start:] for start in segment.offsets] if self.format.interleaved else inputs
        kernels.dequantize(segment, planes, out)


def aligned(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bytes as elements of `dtype`, copied if they do not start where one can."""
    fits = (data.data_ptr() | int(data.storage_offset())) % dtype.itemsize == 0
    return (data if fits else data.clone()).view(dtype)


@functools.cache
def _rounded(format: Format, dtype: torch.dtype) -> Format:
    return replace(format, value=format.value.round(dtype))


_HALVES = {
    Format(name, Plane(0, 2).real(dtype)): dtype for name, dtype in (("F16", torch.half), ("BF16", torch.bfloat16))
}


def halves_format(dtype: torch.dtype) -> Format:
    return next(format for format, stored in _HALVES.items() if stored == dtype)


def from_halves(source: Source, dtype: torch.dtype) -> Packed:
    """16-bit values, which stay so however wide the model computes."""
    return Packed([source], halves_format(dtype), 1)


class _Part(Source):
    """Stands for some of the packed bytes."""

    def __init__(self, start: int, nbytes: int) -> None:
        self.start, self.nbytes = start, nbytes

    def slice(self, start: int, nbytes: int) -> "_Part":
        return _Part(self.start + start, nbytes)

    def evaluate(self, device: torch.device, fetch: Fetch, out: torch.Tensor | None = None) -> torch.Tensor:
        data = fetch(self)  # type: ignore[arg-type]
        return data if out is None else out.copy_(data)


@dataclass(frozen=True)
class Packing:
    """How to read the packed bytes of a source."""

    steps: Source
    """The source, with parts of the packed bytes for its leaves."""

    def dequantize(self, packed: torch.Tensor, out: torch.Tensor, start: int = 0) -> None:
        """Given all the packed bytes, fills `out`, on the same device, with the source's bytes from `start` on."""
        part = self.steps if len(out) == self.steps.nbytes else self.steps.slice(start, len(out))
        assert part is not None
        part.evaluate(out.device, lambda leaf: packed[leaf.start : leaf.start + leaf.nbytes], out)  # type: ignore[attr-defined]

    def matrix(self, layout: Layout) -> Matrix | None:
        """For a 2-D view of the dequantized bytes. None unless its rows, or its columns, are whole packed rows."""
        key = _structure(self.steps), layout
        if (matrix := _matrices.get(key)) is None and (matrix := self._find_matrix(layout)) is not None:
            _matrices[key] = matrix
        return matrix

    def _find_matrix(self, layout: Layout) -> Matrix | None:
        if len(layout.shape) != 2 or not layout.nbytes:
            return None
        for along in (1, 0):
            count = layout.shape[1 - along]
            places = np.arange(count, dtype=np.int32)
            starts = layout.offset + places.astype(np.int64) * layout.stride[1 - along]
            vectors = Vectors(places, starts, layout.stride[along], layout.shape[along], layout.dtype)
            if found := _locate(self.steps, vectors):
                order = np.concatenate([some for _, some in found])
                segments = merge_segments([segment for segment, _ in found])
                rotations = {segment.format.rotation for segment in segments}
                if len(order) == count and len(segments) <= MOST_SEGMENTS and len(rotations) == 1:
                    return Matrix(
                        segments, layout.dtype, None if (order == places).all() else order.tobytes(), not along
                    )
        return self._with_columns_moved(layout)

    def _with_columns_moved(self, layout: Layout) -> Matrix | None:
        """For all of a matrix, or its transpose, whose rows are packed rows with their values in another order."""
        if not isinstance(self.steps, Rearranged) or len(self.steps.pieces) != 1:
            return None
        ((place, before),) = self.steps.pieces
        transposed = layout.stride[1] != 1
        rows, columns = layout.shape[:: -1 if transposed else 1]
        whole = Layout.row_major(place.dtype, (rows, columns))
        is_whole = layout == (whole._replace(shape=(columns, rows), stride=(1, columns)) if transposed else whole)
        rows_stay = all(side.shape[0] == rows and side.stride[0] == columns for side in (place, before))
        if not (is_whole and rows_stay and place.extent == before.extent == whole.extent):
            return None
        indexes = np.indices(place.shape[1:]).reshape(len(place.shape) - 1, -1)
        moved, stored = (np.dot(side.stride[1:], indexes) for side in (place, before))
        found = Packing(self.steps.inputs[0]).matrix(whole)
        if found is None or found.transposed or found.column_order or len(set(stored.tolist())) != columns:
            return None
        return replace(found, transposed=transposed, column_order=moved[stored.argsort()].astype(np.int32).tobytes())


_matrices: "weakref.WeakValueDictionary[Hashable, Matrix]" = weakref.WeakValueDictionary()
"""Those in use. A model may have thousands of weights that are laid out alike."""


def _structure(step: Source) -> Hashable:
    """All that a matrix follows from."""
    if isinstance(step, _Part):
        return step.start
    details: Hashable = None
    if isinstance(step, Packed):
        period = step.format.period[0] * step.columns * step.dtype.itemsize
        details = step.format, step.columns, step.dtype, step.start % period
    elif isinstance(step, Rearranged):
        details = tuple(step.pieces)
    sizes = tuple(inner.nbytes for inner in step.inputs)
    return type(step).__name__, step.nbytes, details, sizes, *map(_structure, step.inputs)


def packed_form(source: Source) -> tuple[Source, Packing | None]:
    """The bytes to keep and move for a source, and how to read them. None if it is not packed."""
    if not source.packed:
        return source, None
    leaves: list[Source] = []
    ends = [0]

    def over_parts(step: Source) -> Source:
        if step.packed:
            return step.over([over_parts(inner) for inner in step.inputs])
        leaves.append(step)
        ends.append(ends[-1] + step.nbytes)
        return _Part(ends[-2], step.nbytes)

    steps = over_parts(source)
    return joined(leaves), Packing(steps)


def _locate(source: Source, vectors: Vectors) -> list[tuple[Segment, np.ndarray]]:
    """Those of the vectors that are packed rows: segments, each with the places of its rows."""
    places, starts, step, length, dtype = vectors
    if not len(places):
        return []
    if isinstance(source, Packed):
        return _locate_rows(source, vectors)
    found = []
    if isinstance(source, Joined):
        low = 0
        for inner in source.inputs:
            high = low + inner.nbytes // dtype.itemsize
            inside = (starts >= low) & (starts + (length - 1) * step < high)
            found += _locate(inner, Vectors(places[inside], starts[inside] - low, step, length, dtype))
            low = high
    elif isinstance(source, Rearranged):
        for (place, layout), inner in zip(source.pieces, source.inputs, strict=True):
            if place.dtype == layout.dtype == dtype:
                found += _locate(inner, before_copy(vectors, place, layout))
    return found


def _locate_rows(source: Packed, vectors: Vectors) -> list[tuple[Segment, np.ndarray]]:
    places, starts, step, length, dtype = vectors
    parts = [part.start for part in source.inputs if isinstance(part, _Part)]
    if step != 1 or dtype != source.dtype or len(parts) < len(source.inputs):
        return []
    whole, columns = source.segment(parts), source.columns
    starts = starts + source.start // dtype.itemsize % columns
    block = source.format.period[1]
    if length != columns and not (source.format.is_flat and length % block == columns % block == 0):
        return []
    rows, within = np.divmod(starts, length)
    if within.any():
        return []
    whole = whole._replace(columns=length)
    by_row = rows.argsort(kind="stable")
    rows, places = rows[by_row], places[by_row]
    edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    if len(edges) > MOST_SEGMENTS + 1:
        return []
    return [(whole.narrow(int(rows[low]), high - low), places[low:high]) for low, high in itertools.pairwise(edges)]
