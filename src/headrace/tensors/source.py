"""Sources: unchanging descriptions of how to get a run of bytes from files."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch

from headrace.backends import casts_in_kernels
from headrace.errors import CheckpointError
from headrace.tensors.file import File, Range
from headrace.tensors.layout import CPU, LINE, Layout, as_memory, empty_bytes

PART = 8 << 20
"""Work that can be done piece by piece is done in pieces of this many bytes."""

Fetch = Callable[["Stored"], torch.Tensor]


def values_at_a_time(device: torch.device, dequantizing: bool = False) -> int:
    """Few enough for the CPU's cache, and on a GPU enough to be worth the launches."""
    if dequantizing and casts_in_kernels(device):  # No fp32 copy is made there.
        return 1 << 25
    return 1 << 20 if device.type == "cpu" else 1 << 22


class Source:
    nbytes: int
    misalignment = 0
    """How far into a line the plain model would have these bytes."""
    inputs: Sequence["Source"] = ()
    is_direct = False
    """Whether the bytes lie in files as they are, so that the reader can put them in place."""

    @cached_property
    def packed(self) -> bool:
        """Whether the bytes are dequantized from fewer."""
        return any(source.packed for source in self.inputs)

    def with_leaves(self, fetch: Fetch) -> "Source":
        """The same steps over bytes in memory. `fetch` is asked for each stored leaf, and for nothing else."""
        return self.over([source.with_leaves(fetch) for source in self.inputs])

    def over(self, inputs: Sequence["Source"]) -> Self:
        """The same step on other inputs."""
        new = object.__new__(type(self))  # Several times as fast as `copy.copy`, and there is one for each expert.
        vars(new).update(vars(self), inputs=inputs)
        return new

    def cast(self, before: torch.dtype, after: torch.dtype) -> "Source":
        return Cast(self, before, after)

    def make(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        """Write the bytes to `out`, given the bytes of `self.inputs`."""
        raise NotImplementedError

    def slice(self, start: int, nbytes: int) -> "Source | None":
        """A source for some of the bytes, if they can be had without the others."""
        return None

    def leaves(self) -> Iterator["Stored"]:
        for source in self.inputs:
            yield from source.leaves()

    def files(self) -> Iterator[File]:
        for source in self.inputs:
            yield from source.files()

    def parts(self) -> Iterator[tuple[int, "Source"]]:
        """The source in small pieces, each with its offset; or whole, if it cannot be cut."""
        starts = range(0, self.nbytes, PART)
        parts = [self.slice(start, min(PART, self.nbytes - start)) for start in starts]
        return zip(starts, filter(None, parts), strict=True) if all(parts) else iter([(0, self)])

    def evaluate(self, device: torch.device, fetch: Fetch, out: torch.Tensor | None = None) -> torch.Tensor:
        """The bytes on `device`. `fetch` gives those of each stored leaf."""
        inputs = [source.evaluate(device, fetch) for source in self.inputs]
        out = empty_bytes(self.nbytes, device) if out is None else out
        self.make(out, inputs)
        return out

    def read(self, device: torch.device = CPU) -> torch.Tensor:
        """The bytes on `device`, from their files."""
        return self.evaluate(device, lambda leaf: leaf.from_files().to(device))

    def read_into(self, out: torch.Tensor) -> int:
        """Fill `out` a little at a time. Returns the number of bytes that were read for it."""
        may_cut = all(leaf.is_direct for leaf in self.leaves())
        for start, part in self.parts() if may_cut else [(0, self)]:
            part.evaluate(out.device, lambda leaf: leaf.from_files().to(out.device), out[start : start + part.nbytes])
        return sum(leaf.nbytes for leaf in self.leaves())


class InMemory(Source):
    """Bytes that have been read already."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data, self.nbytes = data, len(data)

    def slice(self, start: int, nbytes: int) -> "InMemory":
        return InMemory(self.data[start : start + nbytes])

    def evaluate(self, device: torch.device, fetch: Fetch, out: torch.Tensor | None = None) -> torch.Tensor:
        return self.data if out is None else out.copy_(self.data)


class Stored(Source):
    """File ranges, one after the other."""

    is_direct = True
    companions: Sequence[str] = ()
    """Of fp8 codes: the names of the scales that lie beside them in their file."""

    def __init__(self, ranges: Iterable[Range], misalignment: int = 0) -> None:
        self.ranges = join(ranges)
        self.nbytes = sum(piece.nbytes for piece in self.ranges)
        self.misalignment = misalignment

    @classmethod
    def of(cls, ranges: Sequence[Range], dtype: torch.dtype, mapped: bool = False) -> "Stored":
        """Elements of `dtype`. `mapped` says that the plain model would use them in a mapping of the file.

        Direct reads land at the alignment that they have in the file. Narrow dtypes give the same results there.
        """
        offset = ranges[0].offset if ranges else 0
        stays = (mapped or dtype.itemsize < 4) and offset % dtype.itemsize == 0
        return cls(ranges, offset % LINE if stays else 0)

    @cached_property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(piece.nbytes for piece in self.ranges)]

    def cut(self, start: int, nbytes: int) -> Iterator[Range]:
        for at, skip, count in _covered(self.starts, start, nbytes):
            yield Range(self.ranges[at].file, self.ranges[at].offset + skip, count)

    def slice(self, start: int, nbytes: int) -> "Stored":
        return Stored(self.cut(start, nbytes), (self.misalignment + start) % LINE)

    def leaves(self) -> Iterator["Stored"]:
        yield self

    def files(self) -> Iterator[File]:
        return (piece.file for piece in self.ranges)

    def evaluate(self, device: torch.device, fetch: Fetch, out: torch.Tensor | None = None) -> torch.Tensor:
        return fetch(self) if out is None else out.copy_(fetch(self))

    def with_leaves(self, fetch: Fetch) -> Source:
        return InMemory(fetch(self))

    def from_files(self) -> torch.Tensor:
        out = empty_bytes(self.nbytes, CPU, self.misalignment)
        memory = as_memory(out)
        for start, (file, offset, nbytes) in zip(self.starts, self.ranges, strict=False):
            file.read_into(memory[start : start + nbytes], offset)
            file.check_unchanged()
        return out


class Cast(Source):
    """Another source's elements in another dtype."""

    def __init__(self, inner: Source, before: torch.dtype, after: torch.dtype) -> None:
        self.inputs = (inner,)
        self.before, self.after = before, after
        self.nbytes = inner.nbytes // before.itemsize * after.itemsize

    def cast(self, before: torch.dtype, after: torch.dtype) -> Source:
        exact = before == self.after and before.is_floating_point and before.itemsize > self.before.itemsize
        if not (exact and self.before.is_floating_point and after.is_floating_point):
            return super().cast(before, after)
        return self.inputs[0] if after == self.before else Cast(self.inputs[0], self.before, after)

    def slice(self, start: int, nbytes: int) -> "Cast | None":
        before, after = self.before.itemsize, self.after.itemsize
        inner = self.inputs[0].slice(start // after * before, nbytes // after * before)
        return Cast(inner, self.before, self.after) if inner else None

    def make(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        if self.nbytes:
            out.view(self.after).copy_(inputs[0].view(self.before))


class Joined(Source):
    """Sources, one after the other."""

    def __init__(self, inputs: Sequence[Source]) -> None:
        self.inputs = inputs
        self._starts = [0, *itertools.accumulate(source.nbytes for source in inputs)]
        self.nbytes = self._starts[-1]

    def cast(self, before: torch.dtype, after: torch.dtype) -> Source:
        return joined([source.cast(before, after) for source in self.inputs])

    def slice(self, start: int, nbytes: int) -> Source | None:
        parts = []
        for at, skip, count in _covered(self._starts, start, nbytes):
            if (part := self.inputs[at].slice(skip, count)) is None:
                return None
            parts.append(part)
        return joined(parts)

    def evaluate(self, device: torch.device, fetch: Fetch, out: torch.Tensor | None = None) -> torch.Tensor:
        out = empty_bytes(self.nbytes, device) if out is None else out
        for start, source in zip(self._starts, self.inputs, strict=False):
            source.evaluate(device, fetch, out[start : start + source.nbytes])
        return out


def joined(sources: Sequence[Source]) -> Source:
    """The simplest source for these, one after the other."""
    flat = [part for source in sources for part in (source.inputs if isinstance(source, Joined) else [source])]
    if len(flat) == 1:
        return flat[0]
    stored = [source for source in flat if isinstance(source, Stored)]
    if len(stored) < len(flat):
        return Joined(flat)
    return Stored([piece for source in stored for piece in source.ranges], stored[0].misalignment if stored else 0)


def _covered(starts: Sequence[int], start: int, nbytes: int) -> Iterator[tuple[int, int, int]]:
    """Of runs that begin at `starts`, those that some bytes touch: the index, the bytes to skip and to take."""
    at = bisect.bisect_right(starts, start) - 1
    while nbytes:
        count = min(starts[at + 1] - start, nbytes)
        yield at, start - starts[at], count
        start, nbytes, at = start + count, nbytes - count, at + 1


class Recipe(NamedTuple):
    """A tensor in a source."""

    source: Source
    layout: Layout


class Rearranged(Source):
    """Tensors copied into places of a new run of bytes: a transpose, or a fusion too fine for file ranges."""

    def __init__(self, pieces: Sequence[tuple[Layout, Recipe]], nbytes: int) -> None:
        self.pieces = [(place, recipe.layout) for place, recipe in pieces]
        self.inputs = [recipe.source for _, recipe in pieces]
        self.nbytes = nbytes

    def slice(self, start: int, nbytes: int) -> "Rearranged | None":
        """Only whole entries of the first dimension, such as the experts of a stack."""
        pieces = []
        for (place, layout), source in zip(self.pieces, self.inputs, strict=True):
            entry = place.stride[0] * place.dtype.itemsize if place.shape else 0
            if not nbytes or not entry or entry * place.shape[0] != self.nbytes or start % entry or nbytes % entry:
                return None
            some = layout.narrow(0, start // entry, nbytes // entry)
            low, high = some.extent
            if (high - low) * self.nbytes > source.nbytes * nbytes or not (part := source.slice(low, high - low)):
                return None  # Its entries are interleaved, so that each would read the others' bytes.
            pieces.append((place.narrow(0, 0, nbytes // entry), Recipe(part, some._replace(offset=0))))
        return Rearranged(pieces, nbytes)

    def make(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        for (place, layout), data in zip(self.pieces, inputs, strict=True):
            place.view(out).copy_(layout.view(data))

    def cast(self, before: torch.dtype, after: torch.dtype) -> Source:
        if not self.packed or any(place.dtype != before for place, _ in self.pieces):
            return super().cast(before, after)
        pieces = [
            (place._replace(dtype=after), Recipe(source.cast(before, after), layout._replace(dtype=after)))
            for (place, layout), source in zip(self.pieces, self.inputs, strict=True)
        ]
        return Rearranged(pieces, self.nbytes // before.itemsize * after.itemsize)

    def evaluate(self, device: torch.device, fetch: Fetch, out: torch.Tensor | None = None) -> torch.Tensor:
        return super().evaluate(device, fetch, out) if not self.packed else self.in_steps(device, fetch, out)

    def in_steps(self, device: torch.device, fetch: Fetch, out: torch.Tensor | None) -> torch.Tensor:
        """Dequantizes a little at a time, so that the whole is never there twice."""
        out = empty_bytes(self.nbytes, device) if out is None else out
        for (place, layout), source in zip(self.pieces, self.inputs, strict=True):
            dim = max(range(len(layout.shape)), key=lambda dim: layout.stride[dim] * (layout.shape[dim] > 1))
            step = max(values_at_a_time(device, self.packed) // max(layout.stride[dim], 1), 1)
            for at in range(0, layout.shape[dim], step):
                some = layout.narrow(dim, at, step)
                start, end = some.extent
                if (part := source.slice(start, end - start)) is None:
                    place.view(out).copy_(layout.view(source.evaluate(device, fetch)))
                    break
                place.narrow(dim, at, step).view(out).copy_(some._replace(offset=0).view(part.evaluate(device, fetch)))
        return out


class Missing(Source):
    """Stands for a weight that no checkpoint filled, so that using it is an error and never noise."""

    def __init__(self, name: str, nbytes: int) -> None:
        self.name, self.nbytes = name, nbytes

    def make(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        raise CheckpointError(
            f"{self.name!r} has no value: the checkpoint lacks it. Fill it first, with load_state_dict or nn.init."
        )


def join(ranges: Iterable[Range]) -> list[Range]:
    """The same bytes, with neighbours merged."""
    joined: list[Range] = []
    for piece in ranges:
        if joined and (last := joined[-1]).file is piece.file and last.offset + last.nbytes == piece.offset:
            joined[-1] = last._replace(nbytes=last.nbytes + piece.nbytes)
        elif piece.nbytes:
            joined.append(piece)
    return joined
