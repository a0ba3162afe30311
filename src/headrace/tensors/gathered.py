"""Bytes that lie scattered in their file, such as some columns of a matrix, brought together once in a spill file."""

from collections.abc import Iterator
from functools import cached_property

import torch

from headrace.tensors.file import File, Range
from headrace.tensors.layout import CPU
from headrace.tensors.source import Rearranged, Source, Stored
from headrace.tensors.spill import Spill


class Gathered(Stored):
    """It is written when its ranges are first asked for, so making a plan for it costs nothing."""

    def __init__(self, scattered: Rearranged, spill: Spill) -> None:
        self.scattered, self._spill = scattered, spill
        self.nbytes = scattered.nbytes

    @cached_property
    def ranges(self) -> list[Range]:  # type: ignore[override]
        return self._spill.write([self.gather()]).ranges

    @property
    def is_direct(self) -> bool:  # type: ignore[override]
        return "ranges" in vars(self)

    def gather(self, out: torch.Tensor | None = None) -> torch.Tensor:
        """The bytes from where they lie scattered, which is read a little at a time."""
        device = CPU if out is None else out.device
        return self.scattered.in_steps(device, lambda leaf: leaf.from_files().to(device), out)

    def read_into(self, out: torch.Tensor) -> int:
        """What stays in memory needs no copy on disk."""
        self.gather(out)
        return sum(leaf.nbytes for leaf in self.scattered.leaves())

    def files(self) -> Iterator[File]:
        return self.scattered.files()

    def from_files(self) -> torch.Tensor:
        return super().from_files() if self.is_direct else self.gather()


def gathered(source: Source, spill: Spill) -> Source:
    """The same bytes, without a step that drops part of what is read for it. `source` itself if it has none."""
    if isinstance(source, Rearranged):
        read = min(sum(inner.nbytes for inner in parts) for parts in (source.inputs, source.leaves()))
        if read > source.nbytes:
            return Gathered(source, spill)
    if source.packed:
        return source
    inputs = [gathered(inner, spill) for inner in source.inputs]
    return source if inputs == list(source.inputs) else source.over(inputs)
