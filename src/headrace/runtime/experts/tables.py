"""Weights of which a pass needs only some rows: embeddings, and stacks of experts.

Nothing here knows a model. The operators that pick rows are answered from those rows alone. A table that a pass uses
in any other way is loaded whole, and is an ordinary weight from then on.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from headrace.quantization import products
from headrace.quantization.matrix import Matrix
from headrace.runtime.memory.store import Store
from headrace.runtime.model.weights import Weight
from headrace.tensors.layout import CPU, Layout, empty_bytes, runs_of
from headrace.tensors.lazy import Lazy
from headrace.tensors.source import Source
from headrace.tensors.storage import LazyStorage

Adapt = Callable[[int, torch.Tensor], torch.Tensor]
"""Given a row's number and bytes, gives those bytes with an adapter's delta added."""


class Table:
    """An embedding."""

    def __init__(self, weight: Weight, source: Source, count: int, dtype: torch.dtype) -> None:
        self.name, self.storage, self.source = weight.name, weight.storage, source
        self.count, self.row_bytes, self.dtype = count, source.nbytes // count, dtype
        self.rows: list[Weight] = []

    @property
    def is_current(self) -> bool:
        return self.storage.source is self.source and self.storage.owner() is not None

    @property
    def store(self) -> Store:
        store = self.storage.owner()
        assert isinstance(store, Store)
        return store

    def install(self) -> None:
        self.storage.table = Link(self)

    def piece(self, row: int, count: int = 1) -> Source:
        piece = self.source.slice(row * self.row_bytes, count * self.row_bytes)
        assert piece is not None
        return piece

    def locate(self, layout: Layout) -> tuple[int, Layout] | None:
        """The row that a view lies in, if rows are weights of their own, and the view within it."""
        return None

    def gather(self, rows: list[int], adapt: Adapt | None) -> torch.Tensor:
        """The bytes of these rows, which are in ascending order, on the device."""
        storage, store = self.storage, self.store
        with store.lock:
            held, packed = storage.host if storage.data is None else storage.data, storage.packed
            if held is not None and packed is None:
                return held.view(self.count, -1)[rows].flatten().to(storage.device)
            whole = Layout.row_major(self.dtype, (self.count, self.row_bytes // self.dtype.itemsize))
            if held is not None and packed is not None and (matrix := packed.matrix(whole)):
                found = products.rows(matrix, held, torch.tensor(rows, device=held.device))
                return found.view(torch.uint8).flatten().to(storage.device)
            runs = runs_of(rows)
            pieces = [self.piece(row, count) for row, count in runs]
            read = {leaf: empty_bytes(leaf.nbytes, CPU) for piece in pieces for leaf in piece.leaves()}
            store.experts.cancel()
            store.tiers.routed.fill(list(read.items()))
        out = empty_bytes(len(rows) * self.row_bytes, CPU)
        for piece, part in zip(pieces, out.split([count * self.row_bytes for _, count in runs]), strict=True):
            piece.with_leaves(read.__getitem__).read_into(part)
        return out.to(storage.device)


class Link:
    """From a storage to its table, without keeping that alive. With `adapt`, the storage is the table plus a delta."""

    def __init__(self, table: Table, adapt: Adapt | None = None) -> None:
        self._table, self.adapt = weakref.ref(table), adapt

    def table(self) -> Table | None:
        """None while the weight is on the device as it is used."""
        if (table := self._table()) is None or table.storage.snapshot() is not table.source or not table.is_current:
            return None
        return table if table.storage.data is None or table.storage.packed else None

    def locate(self, layout: Layout) -> tuple[LazyStorage, Layout] | None:
        """The expert that a view lies in, and the view within it."""
        table = None if self.adapt else self.table()
        found = table.locate(layout) if table else None
        return (table.rows[found[0]].storage, found[1]) if table and found else None

    def read(self, layout: Layout) -> torch.Tensor | None:
        """The values of a view that lies within one expert, without loading the others."""
        table = self.table()
        if table is None or (found := table.locate(layout)) is None:
            return None
        data = table.rows[found[0]].storage.read()
        return found[1].view(self.adapt(found[0], data) if self.adapt else data)


def table_of(tensor: Any) -> tuple[Table, Adapt | None] | None:
    """The table that `tensor` is, with all its rows in their order."""
    link = tensor._storage.table if isinstance(tensor, Lazy) else None
    if link is None or (table := link.table()) is None:
        return None
    dtype, shape, stride, offset = tensor._layout
    if len(shape) < 2 or dtype != table.dtype or offset:
        return None
    return (table, link.adapt) if (shape[0], stride[0] * dtype.itemsize) == (table.count, table.row_bytes) else None


def multiply_packed(
    tokens: torch.Tensor, experts: Iterable[tuple[Matrix, torch.Tensor, int, int]], out: torch.Tensor
) -> None:
    """Each expert's packed bytes on its range of the tokens, in one kernel call for all that have one layout."""
    calls: dict[int, tuple[Matrix, list[tuple[torch.Tensor, int, int]]]] = {}
    for matrix, packed, start, end in experts:
        calls.setdefault(id(matrix), (matrix, []))[1].append((packed, start, end))
    for matrix, groups in calls.values():
        products.grouped_linear(tokens, matrix, groups, out)
