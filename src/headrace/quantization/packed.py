"""Packed weights: held and moved as they are stored, and widened on the device for the moment of use."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from headrace.tensors.layout import empty_bytes
from headrace.tensors.source import Fetch, Source, joined, values_at_a_time


class Widen(Protocol):
    def __call__(self, held: torch.Tensor, out: torch.Tensor, start: int = 0) -> None:
        """Given all the held bytes, fills `out`, on the same device, with the source's bytes from `start` on."""


Convert = Callable[..., object]
"""Writes some rows to its first argument, given those rows of each plane, or one row that stands for them all."""


class Plane(NamedTuple):
    """How an input lies: `width` elements for every `group` rows."""

    dtype: torch.dtype
    width: int
    group: int = 1


class ByRows(Source):
    """Rows that each follow from their own part of the inputs. They are made a few at a time, to stay in cache."""

    def __init__(
        self, inputs: Sequence[Source], planes: Sequence[Plane], convert: Convert, dtype: torch.dtype, columns: int
    ) -> None:
        self.inputs, self.planes, self.convert, self.dtype, self.columns = inputs, planes, convert, dtype, columns
        rows = inputs[0].nbytes // (planes[0].width * planes[0].dtype.itemsize)
        self.nbytes = rows * columns * dtype.itemsize
        self.start = 0
        """Of a slice: where it begins in the whole, in bytes. Its inputs cover the rows that it touches."""

    def _rows(self) -> tuple[int, int]:
        row = self.columns * self.dtype.itemsize
        return self.start // row, -(-(self.start + self.nbytes) // row)

    def slice(self, start: int, nbytes: int) -> Source | None:
        part = self.over([])
        part.start, part.nbytes = self.start + start, nbytes
        (origin, _), (first, last) = self._rows(), part._rows()
        inputs = []
        for source, (dtype, width, group) in zip(self.inputs, self.planes, strict=True):
            size, low, high = width * dtype.itemsize, first // group, -(-last // group)
            if (inner := source.slice((low - origin // group) * size, (high - low) * size)) is None:
                return None
            inputs.append(inner)
        part.inputs = inputs
        return part

    def make(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        if not self.nbytes:
            return
        (first, last), row = self._rows(), self.columns * self.dtype.itemsize
        whole = out if self.nbytes == (last - first) * row else empty_bytes((last - first) * row, out.device)
        rows = whole.view(self.dtype).view(-1, self.columns)
        tables = [
            _aligned(data, plane.dtype).view(-1, plane.width) for data, plane in zip(inputs, self.planes, strict=True)
        ]
        step = max(values_at_a_time(out.device, isinstance(self, Packed)) // self.columns, 1)
        for low in range(first, last, step):
            high = min(low + step, last)
            parts = [
                _for_rows(table, plane.group, first, low, high)
                for table, plane in zip(tables, self.planes, strict=True)
            ]
            self.convert(rows[low - first : high - first], *parts)
        if whole is not out:
            out.copy_(whole[self.start - first * row :][: self.nbytes])


def _aligned(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    fits = (data.data_ptr() | int(data.storage_offset())) % dtype.itemsize == 0
    return (data if fits else data.clone()).view(dtype)


def _for_rows(table: torch.Tensor, group: int, first: int, low: int, high: int) -> torch.Tensor:
    part = table[low // group - first // group : (high - 1) // group - first // group + 1]
    if group == 1 or len(part) == 1:
        return part
    return part[:, None].expand(-1, group, -1).flatten(0, 1)[low % group :][: high - low]


class Packed(ByRows):
    """Values that are stored narrower than they are used. They are fp32 until a cast gives them another dtype."""

    packed = True

    def __init__(self, inputs: Sequence[Source], planes: Sequence[Plane], convert: Convert, columns: int) -> None:
        super().__init__(inputs, planes, convert, torch.float32, columns)

    def cast(self, before: torch.dtype, after: torch.dtype) -> Source:
        if before != self.dtype or not after.is_floating_point or after.itemsize == 1:
            return super().cast(before, after)
        stored = self.planes[0].dtype
        if self.convert is _copy and before.itemsize >= 4 and after.itemsize <= stored.itemsize:
            return self.inputs[0] if after == stored else self.inputs[0].cast(stored, after)
        new = self.over(self.inputs)
        new.dtype = after
        new.start, new.nbytes = (count // before.itemsize * after.itemsize for count in (self.start, self.nbytes))
        if before.itemsize < 4 or after.itemsize > 4:  # As with a plain tensor, a cast does not undo rounding.
            new.convert = _through(self.convert, before)
        return new


def _copy(out: torch.Tensor, values: torch.Tensor) -> None:
    out.copy_(values)


def _through(convert: Convert, dtype: torch.dtype) -> Convert:
    def rounded(out: torch.Tensor, *planes: torch.Tensor) -> None:
        between = torch.empty_like(out, dtype=dtype)
        convert(between, *planes)
        out.copy_(between)

    return rounded


def from_halves(source: Source, dtype: torch.dtype) -> Packed:
    """16-bit values, which stay so however wide the model computes."""
    return Packed([source], [Plane(dtype, 1)], _copy, 1)


class _Held(Source):
    """Stands for some of the held bytes."""

    def __init__(self, start: int, nbytes: int) -> None:
        self.start, self.nbytes = start, nbytes

    def slice(self, start: int, nbytes: int) -> "_Held":
        return _Held(self.start + start, nbytes)

    def evaluate(self, device: torch.device, fetch: Fetch, out: torch.Tensor | None = None) -> torch.Tensor:
        data = fetch(self)  # type: ignore[arg-type]
        return data if out is None else out.copy_(data)


def held_form(source: Source) -> tuple[Source, Widen | None]:
    """What to hold and move for a source, and how to widen that. None if it is not packed."""
    if not source.packed:
        return source, None
    leaves: list[Source] = []
    ends = [0]

    def over_held(each: Source) -> Source:
        if each.packed:
            return each.over([over_held(inner) for inner in each.inputs])
        leaves.append(each)
        ends.append(ends[-1] + each.nbytes)
        return _Held(ends[-2], each.nbytes)

    steps = over_held(source)

    def widen(held: torch.Tensor, out: torch.Tensor, start: int = 0) -> None:
        part = steps if len(out) == steps.nbytes else steps.slice(start, len(out))
        assert part is not None
        part.evaluate(out.device, lambda leaf: held[leaf.start : leaf.start + leaf.nbytes], out)  # type: ignore[attr-defined]

    return joined(leaves), widen
