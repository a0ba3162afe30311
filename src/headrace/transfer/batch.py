"""Weights that are brought to the device together, and where each part lands on the way."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import cached_property

import torch

from headrace.tensors.file import Range
from headrace.tensors.layout import LINE, PAGE, whole_pages, window
from headrace.tensors.source import Source, Stored, join

DEVICE_ALIGNMENT = 512

Origin = Source | torch.Tensor
"""Where a weight comes from: files, or its bytes in RAM or on a second GPU."""


class Route(Enum):
    """How bytes get from a file to the device."""

    RAM = auto()
    """RAM is the device."""
    STAGED = auto()
    """To RAM, and from there over the bus."""
    STRAIGHT = auto()
    """To the GPU by GPUDirect Storage."""


class Batch:
    def __init__(self, origins: Sequence[Origin], route: Route, name: str = "") -> None:
        self.origins, over_bus = origins, route is not Route.RAM
        self.name = name
        """The block's. Empty for bytes that are read to stay, and for rows of an embedding."""
        self.reads: list[tuple[Range, int]] = []
        """File ranges, each with its offset in the staging span, or where nothing is staged in the device's."""
        self.staged = 0
        self.copies: list[tuple[torch.Tensor | int, int, int]] = []
        """Bytes in RAM or an offset in the staging span; the offset in the device's span; the size."""
        self.nbytes = 0
        """The size of the device's span. On the CPU that is the staging span."""
        self.places: dict[int, int] = {}
        """The offset in the device's span of each stored leaf and each tensor, by identity."""

        leaves = {leaf for origin in origins if isinstance(origin, Source) for leaf in origin.leaves() if leaf.nbytes}
        for leaf in sorted(leaves, key=lambda leaf: (id(leaf.ranges[0].file), leaf.ranges[0].offset)):
            if route is Route.STRAIGHT:
                self._read(leaf, at := self._land(leaf.nbytes))
            else:
                at = self._stage(leaf, exact=not over_bus and any(leaf is origin for origin in origins))
            self.places[id(leaf)] = self._send(at, leaf.nbytes) if route is Route.STAGED else at
        for origin in origins:
            if isinstance(origin, torch.Tensor):
                self.places[id(origin)] = self._send(origin, origin.numel())
        self.nbytes = self.nbytes if over_bus else self.staged

    def _stage(self, leaf: Stored, exact: bool) -> int:
        start = self.staged + (offset_in_page(leaf, exact) - self.staged) % PAGE
        self._read(leaf, start)
        self.staged = start + leaf.nbytes
        return start

    def _read(self, leaf: Stored, at: int) -> None:
        for piece in leaf.ranges:
            last, last_at = self.reads[-1] if self.reads else (piece, -1 - piece.nbytes)
            if last_at + last.nbytes == at and len(joined := join([last, piece])) == 1:
                self.reads[-1] = joined[0], last_at
            else:
                self.reads.append((piece, at))
            at += piece.nbytes

    def _send(self, origin: torch.Tensor | int, nbytes: int) -> int:
        self.copies.append((origin, at := self._land(nbytes), nbytes))
        return at

    def _land(self, nbytes: int) -> int:
        at = -(-self.nbytes // DEVICE_ALIGNMENT) * DEVICE_ALIGNMENT
        self.nbytes = at + nbytes
        return at

    def part(self, span: torch.Tensor, origin: Origin) -> torch.Tensor:
        """Where a tensor or a stored leaf has landed, as a storage of its own."""
        start = self.places[id(origin)] if origin.nbytes else 0
        return window(span, int(span.storage_offset()) + start, origin.nbytes)

    def views(self, span: torch.Tensor, origins: Sequence[Origin]) -> list[torch.Tensor]:
        """Like `part` for each of these, but in one operator, and all of the span's own storage."""
        starts = [self.places[id(origin)] for origin in origins]
        edges = sorted(
            {edge for start, origin in zip(starts, origins, strict=True) for edge in (start, start + origin.nbytes)}
        )
        pieces = dict(zip(edges, span.tensor_split(edges)[1:], strict=True))
        return [pieces[start] for start in starts]

    @cached_property
    def origin_ids(self) -> set[int]:
        return set(map(id, self.origins))

    def is_for(self, origins: Sequence[Origin]) -> bool:
        return len(origins) == len(self.origins) and all(a is b for a, b in zip(origins, self.origins, strict=True))


def offset_in_page(leaf: Stored, exact: bool) -> int:
    """How far into a page a leaf lands: as in its file, which is quickest, unless that would change results."""
    offset = leaf.ranges[0].offset
    widest_element = 8
    usable = offset % LINE == leaf.misalignment or (not exact and offset % widest_element == 0)
    return offset % PAGE if usable else leaf.misalignment


def room_for(sizes: Iterable[int]) -> int:
    """An upper bound for the part of a span that runs of these sizes take."""
    return sum(whole_pages(size) + PAGE for size in sizes)
