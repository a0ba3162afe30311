"""The bytes behind lazy tensors, as a storage is behind ordinary ones."""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch

from headrace import torch_private
from headrace.tensors.layout import CPU, LINE, Layout, empty_bytes
from headrace.tensors.mapping import map_source
from headrace.tensors.source import Source, Stored
from headrace.tensors.spill import Spill


class Keeper(Protocol):
    """Whoever holds a cell's bytes inside a budget."""

    def load(self) -> torch.Tensor:
        """Bring the bytes to the device. They stay there for as long as the returned view lives."""

    def unpack(self) -> torch.Tensor:
        """As `load`, and keep a packed cell's bytes wide from now on, so that they can be written to."""

    def in_use(self) -> torch.Tensor | None:
        """The bytes on the device, if the caller is the model's own code, for which they are held a while."""

    def replace(self, tensor: torch.Tensor, cell: "Cell") -> None:
        """Note that `tensor`, which pointed into the kept cell, now points into `cell`."""


def nobody() -> None:
    return None


class Cell:
    """Its bytes are in at least one of three places: `source` (files), `host` (RAM or a spare GPU), `data` (device)."""

    def __init__(self, source: Source | None, nbytes: int, device: torch.device, spill: Spill) -> None:
        self.source, self.nbytes, self.device, self.spill = source, nbytes, device, spill
        self.skew = source.skew if source else 0
        self.host: torch.Tensor | None = None
        self.data: torch.Tensor | None = None
        self.resident = False
        """Whether `data` is counted in a budget and there to stay."""
        self.borrowed = False
        """Whether `data` is part of someone else's memory, such as a ring."""
        self.keeper: Callable[[], Keeper | None] = nobody
        self.load_part: Callable[[Layout], torch.Tensor | None] | None = None
        """Set for a table of rows: gives a view that lies within one row, without loading the others."""
        self.held: Cell | None = None
        """While the bytes are kept packed: the cell that has them so. This one then has no `data`."""
        self.writes_unseen: bool | None = None
        """Whether the model writes to it in ways that only a placeholder notices. None until its first use."""
        self._version = self._edits = 0
        self._lent = False
        self._mapping: tuple[Callable[[], Source | None], Callable[[], torch.Tensor | None]] = nobody, nobody

    @classmethod
    def holding(cls, data: torch.Tensor, device: torch.device, spill: Spill) -> "Cell":
        cell = cls(None, data.numel(), device, spill)
        cell.take(data)
        return cell

    def take(self, data: torch.Tensor) -> None:
        """Start with these bytes, on whatever device they are."""
        self.skew = data.data_ptr() % LINE
        if data.device == self.device:
            self.hold(data)
        else:
            self.host = data

    def hold(self, data: torch.Tensor, borrowed: bool = False) -> None:
        self._version, self._lent = torch_private.version_of(data), False
        self.borrowed, self.data = borrowed, data

    def let_go(self) -> None:
        self.resident, self.data = False, None

    def disown(self) -> None:
        """Carry on without a keeper, holding no more memory than it must."""
        self.keeper, self.resident = nobody, False
        self.verify()
        if self.source is not None and not (self.data is not None and torch_private.is_shared(self.data)):
            self.data = self.host = None

    def changed(self) -> None:
        """From now on only `data` is right."""
        self.source, self.host, self._lent = None, None, False
        self._edits += 1

    def count_edits(self) -> int:
        if self.data is not None and (version := torch_private.version_of(self.data)) != self._version:
            self.changed()
            self._version = version
        return self._edits

    def verify(self) -> None:
        """Notice writes to `data` that did not go through a lazy tensor."""
        self.count_edits()
        if not self._lent or (data := self.data) is None or (self.source is None and self.host is None):
            return
        if self._matches(data):
            self._lent = torch_private.is_shared(data)
        else:
            self.changed()

    def _matches(self, data: torch.Tensor) -> bool:
        return self.source is not None and all(
            torch.equal(part.evaluate(CPU, Stored.from_files), data[at : at + part.nbytes].cpu())
            for at, part in self.source.parts()
        )

    def load(self) -> torch.Tensor:
        """The bytes on the device, for reading."""
        if keeper := self.keeper():
            return keeper.load()
        if self.data is not None:
            return self.data
        if self.host is not None:
            return self.host.to(self.device)
        assert self.source is not None
        return self.source.read(self.device)

    def _load_own(self, overwrite: bool = False) -> torch.Tensor:
        if keeper := self.keeper():
            return keeper.unpack() if self.held else keeper.load()
        if self.data is None:
            with torch.inference_mode(False):
                data = empty_bytes(self.nbytes, self.device, self.skew)
                self.hold(data if overwrite else data.copy_(self.load()))
        assert self.data is not None
        return self.data

    def edit(self, overwrite: bool) -> torch.Tensor:
        """The bytes on the device, for writing. With `overwrite`, the old ones are not read."""
        data = self._load_own(overwrite)
        self.changed()
        return data

    def lend(self) -> torch.Tensor:
        """The bytes on the device, for someone whose writes torch does not see. They are compared afterwards."""
        data = self._load_own()
        self._lent = True
        return data

    def snapshot(self, may_spill: bool = False) -> Source | None:
        """A source for today's bytes, whatever happens to the cell later. None if they are only in memory."""
        if self._lent and not may_spill:
            return None
        self.verify()
        if self.source is None and may_spill and (self.data is None or not torch_private.is_shared(self.data)):
            self.save()
        source = self.source
        if source is not None and self.keeper():
            cell, wanted = weakref.ref(self), weakref.ref(source)
            source.in_memory = lambda: kept._load_if_still(wanted()) if (kept := cell()) else None
        return source

    def _load_if_still(self, source: Source | None) -> torch.Tensor | None:
        keeper = self.keeper()
        if not keeper or self._lent:
            return None
        self.verify()
        return keeper.load() if self.source is source else None

    def save(self) -> None:
        """Make sure that the bytes are in a file."""
        if self.source is None:
            data = self.data if self.host is None else self.host
            assert data is not None
            self.source = self.spill.write([data], self.skew)
            if self.data is not None:
                self.hold(self.data, self.borrowed)

    def addressable(self) -> torch.Tensor:
        """The bytes at an address, on the device or on the CPU, without taking more memory for them."""
        keeper = self.keeper()
        if self.data is not None and (self.resident or not keeper):
            self._lent = True
            return self.data
        if keeper and (data := keeper.in_use()) is not None:
            return data
        self.verify()
        if self.host is not None and self.host.device == CPU:
            return self.host
        source = self.snapshot(may_spill=True)
        if source is None or not self.nbytes:
            return self.load()
        mapped = self._mapping[1]() if self._mapping[0]() is source else None
        if mapped is None:
            mapped = map_source(source, self.spill)
            self._mapping = weakref.ref(source), weakref.ref(mapped)
        return mapped
